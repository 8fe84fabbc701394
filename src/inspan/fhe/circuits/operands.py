"""A circuit's operands: bits on a last axis, encrypted or plain, broadcast over a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inspan.fhe.circuits.compiler import Bit, Signature
from inspan.fhe.scheme.lwe_list import Rows
from inspan.fhe.scheme.plaintext import common_shape


class Secret(NamedTuple):
    rows: Rows
    array: np.ndarray  # [..., bit] of row numbers


class Plain(NamedTuple):
    array: np.ndarray  # [..., bit] of booleans


Operand = Secret | Plain


def batch_shape(operands: Sequence[Operand], what: str) -> tuple[int, ...]:
    return common_shape([operand.array.shape[:-1] for operand in operands], what)


def signature_of(operands: Sequence[Operand]) -> Signature:
    return tuple(_known_bits(operand).tobytes() for operand in operands)


def elements_of(operand: Operand, shape: tuple[int, ...], elements: slice) -> np.ndarray:
    """[bit, element] of its array, once that is broadcast to `shape` and flattened."""
    places = np.arange(elements.start, elements.stop)
    spread = np.broadcast_to(operand.array, (*shape, operand.array.shape[-1]))
    return np.asarray((spread[np.unravel_index(places, shape)] if shape else spread[None]).T)


def _known_bits(operand: Operand) -> np.ndarray:
    if isinstance(operand, Secret):
        return np.full(operand.array.shape[-1], Bit.SECRET, np.uint8)
    flat = operand.array.reshape(-1, operand.array.shape[-1])
    return np.where(flat.any(axis=0) == flat.all(axis=0), flat.any(axis=0), Bit.PUBLIC).astype(
        np.uint8
    )
