"""The public `Circuit`: a Bristol file, with the checks of its inputs."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from inspan.core.out_of_memory import reports_out_of_memory, require_host_memory
from inspan.fhe.circuits import bristol, export
from inspan.fhe.circuits.compiler import Bit, plan_of
from inspan.fhe.circuits.operands import Encrypted, EncryptedInput, Operand, Plain, elements_of
from inspan.fhe.circuits.plan import Cost, Plan
from inspan.fhe.io.atomic import Destination, write_to_path, write_to_stream
from inspan.fhe.io.saving import check_destination
from inspan.fhe.parameters import DEFAULT, Parameters
from inspan.fhe.scheme.capacity import USE_FEWER
from inspan.fhe.scheme.lwe_list import chunks
from inspan.fhe.scheme.plaintext import (
    as_integers_or_booleans,
    bits_of,
    common_shape,
    integers_of,
    width_of,
)

_PLAIN_BYTES = 1 << 24  # bounds the wires that `evaluate` holds at a time

_Input = EncryptedInput | np.ndarray


class Circuit:
    r"""A boolean circuit from `Circuit.load` or `jit`, which `Evaluator.run` computes.

    An input or output is an array of integers, or of bits on the last axis with the lowest first.
    Its other axes are a batch. Outputs of 8, 16, 32 or 64 bits are unsigned integers, and others
    are bits.

    >>> from inspan import fhe
    >>> half_adder = fhe.Circuit.load(b"2 4\n2 1 1\n1 2\n2 1 0 1 2 XOR\n2 1 0 1 3 AND")
    >>> half_adder.input_widths, half_adder.output_widths
    ((1, 1), (2,))
    >>> half_adder.evaluate(1, 1)
    (array([False,  True]),)
    >>> half_adder.cost()
    Cost(bootstraps=2, depth=1)
    """

    def __init__(self, netlist: bristol.BristolNetlist) -> None:
        if not isinstance(netlist, bristol.BristolNetlist):
            raise TypeError("Circuits come from Circuit.load, or from a function under fhe.jit.")
        self._netlist = netlist

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of release 0.1.0 call the netlist `_listing`.
        vars(self).update({"_netlist" if k == "_listing" else k: v for k, v in state.items()})

    @classmethod
    @reports_out_of_memory
    def load(cls, file: str | os.PathLike[str] | bytes | IO[Any]) -> Self:
        """Reads a circuit in Bristol Fashion or in the old Bristol format.

        Args:
            file: A path, the bytes themselves, or an open file.

        Raises:
            FileFormatError: The circuit is malformed or too large. The message gives the line.
        """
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

    @reports_out_of_memory
    def save(self, file: Destination) -> None:
        """Writes the circuit in Bristol Fashion.

        Args:
            file: A path, which is written atomically, or an open binary file.
        """
        if isinstance(file, str | os.PathLike):
            check_destination(file)
            write_to_path(Path(file), export.as_text(self._netlist), private=False, overwrite=True)
        else:
            write_to_stream(file, export.as_text(self._netlist), private=False)

    @property
    def input_widths(self) -> tuple[int, ...]:
        """The number of bits in each input."""
        return self._netlist.input_widths

    @property
    def output_widths(self) -> tuple[int, ...]:
        """The number of bits in each output."""
        return self._netlist.output_widths

    def __repr__(self) -> str:
        return f"<Circuit from {list(self.input_widths)} to {list(self.output_widths)} bits>"

    @reports_out_of_memory
    def cost(self, parameters: Parameters = DEFAULT) -> Cost:
        """Returns the `bootstraps` and the `depth` for one element, with all inputs encrypted.

        Args:
            parameters: The parameter set, whose noise decides how many gates fuse into one
                bootstrap.
        """
        return self._plan(parameters).cost

    @reports_out_of_memory
    def evaluate(self, *values: ArrayLike) -> tuple[np.ndarray, ...]:
        """Computes the circuit with no encryption, and returns what `run` would decrypt to.

        Args:
            *values: One plain value for each input.
        """
        if any(isinstance(value, EncryptedInput) for value in values):
            raise TypeError("Circuit.evaluate takes plain values. Use Evaluator.run for others.")
        checked, shape = self._inputs(values)
        count = math.prod(shape)
        require_host_memory(
            count * sum(self.output_widths), f"The outputs of {count:,} elements", USE_FEWER
        )
        operands, plan = self._operands(checked), self._plan(DEFAULT)
        bits = np.empty((count, sum(self.output_widths)), bool)
        for elements in chunks(count, max(_PLAIN_BYTES // (plan.wires + len(plan.inputs)), 1)):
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
        return plan_of(self._netlist, signature, parameters, False)

    def _inputs(self, values: Sequence[Any]) -> tuple[list[_Input], tuple[int, ...]]:
        """Returns the checked values and the shape of their batch. None is expanded to bits."""
        if len(values) != len(self.input_widths):
            raise TypeError(
                f"The circuit takes {len(self.input_widths)} inputs, of "
                f"{list(self.input_widths)} bits, but got {len(values)}."
            )
        pairs = enumerate(zip(values, self.input_widths, strict=True), 1)
        checked = [_checked(value, width, f"Input {number}") for number, (value, width) in pairs]
        shapes = [each.shape[:-1] if each.dtype == bool else each.shape for each in checked]
        return checked, common_shape(shapes, "the circuit")

    def _operands(self, checked: Sequence[_Input]) -> list[Operand]:
        return list(map(_operand, checked, self.input_widths))


def output_type(width: int) -> np.dtype:
    return np.dtype(f"u{width // 8}" if width in (8, 16, 32, 64) else bool)


def _checked(value: Any, width: int, name: str) -> _Input:
    array = value if isinstance(value, EncryptedInput) else as_integers_or_booleans(value)
    if array.dtype == bool:
        if (array.shape[-1] if array.shape else 1) != width:
            raise ValueError(
                f"{name} has {width} bits, which must be on the last axis, but got bits of shape "
                f"{array.shape}."
            )
    elif isinstance(array, EncryptedInput):
        if width_of(array.dtype) != width:
            other_way = ", or convert it with astype" * (output_type(width).kind == "u")
            raise ValueError(
                f"{name} has {width} bits, but got encrypted {array.dtype}. Encrypt it as {width} "
                f"bits{other_way}."
            )
    elif array.size and not -(1 << width - 1) <= int(array.min()) <= int(array.max()) < 1 << width:
        raise OverflowError(f"{name} has {width} bits, but got a value too wide for that.")
    return array


def _operand(value: _Input, width: int) -> Operand:
    if isinstance(value, EncryptedInput):
        if value.dtype == bool:  # its last axis already counts the bits
            return Encrypted(value._lwe_list, np.atleast_1d(value._indices))
        return value._as_operand()
    return Plain(np.atleast_1d(value) if value.dtype == bool else bits_of(value, width))
