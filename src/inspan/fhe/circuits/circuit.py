"""Circuits from files, as users hold them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from inspan.fhe.arrays import EncryptedArray
from inspan.fhe.circuits import bristol
from inspan.fhe.circuits.operands import (
    Operand,
    Plain,
    Secret,
    batch_shape,
    elements_of,
)
from inspan.fhe.circuits.plan import Cost, Plan
from inspan.fhe.circuits.planning import Bit, plan_of
from inspan.fhe.parameters import DEFAULT, Parameters
from inspan.fhe.plaintext import as_integers_or_booleans, bits_of, integers_of
from inspan.fhe.rows import pieces, require_host_memory

_PLAIN_BYTES = 1 << 24  # of wires at a time


class Circuit:
    """A boolean circuit, which `Evaluator.run` computes on encrypted values.

    A value is an array of integers, or of bits on the last axis with the lowest first. Its other
    axes are a batch. Outputs of 8, 16, 32 or 64 bits are unsigned integers, and others are bits.
    """

    def __init__(self, listing: bristol.Listing) -> None:
        if not isinstance(listing, bristol.Listing):
            raise TypeError("Circuits come from Circuit.load.")
        self._listing = listing

    @classmethod
    def load(cls, file: str | os.PathLike[str] | bytes | IO[Any]) -> Self:
        """Reads Bristol Fashion or the old Bristol format, from a path, bytes or an open file."""
        if isinstance(file, bytes):
            return cls(bristol.parse(file, "The circuit"))
        if isinstance(file, str | os.PathLike):
            name = repr(os.fspath(file))
            with Path(file).open("rb") as opened:
                bristol.check_size(os.fstat(opened.fileno()).st_size, name)
                return cls(bristol.read(opened, name))
        if not hasattr(file, "read"):
            raise TypeError(f"Expected a path, bytes or a file, but got {type(file).__name__}.")
        label = getattr(file, "name", None)
        return cls(bristol.read(file, repr(label) if isinstance(label, str) else "The circuit"))

    @property
    def input_widths(self) -> tuple[int, ...]:
        return self._listing.input_widths

    @property
    def output_widths(self) -> tuple[int, ...]:
        return self._listing.output_widths

    def __repr__(self) -> str:
        return f"<Circuit from {list(self.input_widths)} to {list(self.output_widths)} bits>"

    def cost(self, parameters: Parameters = DEFAULT) -> Cost:
        """Its `bootstraps` and `depth` for one element, with all inputs encrypted."""
        return self._plan(parameters).cost

    def evaluate(self, *values: ArrayLike) -> tuple[np.ndarray, ...]:
        """Computes it on plain values. The outputs are what those of `run` would decrypt to."""
        if any(isinstance(value, EncryptedArray) for value in values):
            raise TypeError("Circuit.evaluate takes plain values. Use Evaluator.run for others.")
        operands = self._operands(values)
        shape = batch_shape(operands, "the circuit")
        plan, count = self._plan(DEFAULT), int(np.prod(shape))
        require_host_memory(count * sum(self.output_widths), f"The outputs of {count:,} elements")
        bits = np.empty((count, sum(self.output_widths)), bool)
        for elements in pieces(count, max(_PLAIN_BYTES // (plan.wires + len(plan.inputs)), 1)):
            inputs = [elements_of(operand, shape, elements) for operand in operands]
            bits[elements] = plan.evaluate(np.vstack(inputs)).T
        outputs = np.split(
            bits.reshape(*shape, bits.shape[1]), np.cumsum(self.output_widths)[:-1], -1
        )
        return tuple(
            each if (dtype := output_type(each.shape[-1])).kind == "b" else integers_of(each, dtype)
            for each in outputs
        )

    def _plan(self, parameters: Parameters) -> Plan:
        signature = tuple(bytes([Bit.SECRET]) * width for width in self.input_widths)
        return plan_of(self._listing, signature, parameters, False)

    def _operands(self, values: Sequence[Any]) -> list[Operand]:
        if len(values) != len(self.input_widths):
            raise TypeError(
                f"The circuit takes {len(self.input_widths)} inputs, of "
                f"{list(self.input_widths)} bits, but got {len(values)}."
            )
        pairs = enumerate(zip(values, self.input_widths, strict=True), 1)
        return [_operand(value, width, f"Input {number}") for number, (value, width) in pairs]


def output_type(width: int) -> np.dtype:
    return np.dtype(f"u{width // 8}" if width in (8, 16, 32, 64) else bool)


def _operand(value: Any, width: int, name: str) -> Operand:
    if isinstance(value, EncryptedArray):
        numbers = value._bit_numbers()
        if value.dtype != bool and numbers.shape[-1] != width:
            other_way = ", or convert it with astype" * (output_type(width).kind == "u")
            raise ValueError(
                f"{name} has {width} bits, but got encrypted {value.dtype}. Encrypt it as {width} "
                f"bits{other_way}."
            )
        return Secret(
            value._rows, _bits(numbers[..., 0], width, name) if value.dtype == bool else numbers
        )
    array = as_integers_or_booleans(value)
    if array.dtype == bool:
        return Plain(_bits(array, width, name))
    if array.size and not -(1 << width - 1) <= int(array.min()) <= int(array.max()) < 1 << width:
        raise OverflowError(f"{name} has {width} bits, but got a value too wide for that.")
    return Plain(bits_of(array, width))


def _bits(array: np.ndarray, width: int, name: str) -> np.ndarray:
    if array.shape[-1:] == (width,):
        return array
    if width == 1 and not array.ndim:
        return array[None]
    raise ValueError(
        f"{name} has {width} bits, which must be on the last axis, but got bits of shape "
        f"{array.shape}."
    )
