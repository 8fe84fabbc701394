"""A circuit's operands: bits on a last axis, encrypted or plain, broadcast over a batch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inspan.fhe.circuits.compiler import Bit, Signature
from inspan.fhe.scheme.lwe_list import LweList
from inspan.fhe.scheme.plaintext import common_shape


class Encrypted(NamedTuple):
    lwe_list: LweList
    array: np.ndarray  # [..., bit] of indices into the list


class Plain(NamedTuple):
    array: np.ndarray  # [..., bit] of booleans


Operand = Encrypted | Plain


class EncryptedInput(ABC):
    """What a circuit needs of an `EncryptedArray`, which is built on this folder."""

    _lwe_list: LweList
    _indices: np.ndarray

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def dtype(self) -> np.dtype: ...

    @abstractmethod
    def _as_operand(self) -> Encrypted:
        """Returns the array with a new last axis for the bits of each element."""


def batch_shape(operands: Sequence[Operand], what: str) -> tuple[int, ...]:
    return common_shape([operand.array.shape[:-1] for operand in operands], what)


def signature_of(operands: Sequence[Operand]) -> Signature:
    return tuple(_known_bits(operand).tobytes() for operand in operands)


def elements_of(operand: Operand, shape: tuple[int, ...], elements: slice) -> np.ndarray:
    """Broadcasts an operand to `shape`, and returns these flat elements as [bit, element]."""
    places = np.arange(elements.start, elements.stop)
    spread = np.broadcast_to(operand.array, (*shape, operand.array.shape[-1]))
    return np.asarray((spread[np.unravel_index(places, shape)] if shape else spread[None]).T)


def _known_bits(operand: Operand) -> np.ndarray:
    if isinstance(operand, Encrypted):
        return np.full(operand.array.shape[-1], Bit.SECRET, np.uint8)
    flat = operand.array.reshape(-1, operand.array.shape[-1])
    return np.where(flat.any(axis=0) == flat.all(axis=0), flat.any(axis=0), Bit.PUBLIC).astype(
        np.uint8
    )
