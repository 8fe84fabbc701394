"""Folding the calls that lead to angles into one affine map of a few operands.

Most angles are an entry of an argument, perhaps times a constant. Replaying the indexing of each
would cost the framework more than the simulation does.
"""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from autograd.tracer import getval

from inspan.quantum.plugin.tracing import calls
from inspan.quantum.plugin.tracing.graph import Node, Origin, Variable, mapped, variables_in
from inspan.quantum.plugin.tracing.trace import Trace

NO_SOURCE = -1
# Every call hands over whole operands, so a small part of a large array is cut out first.
_MAX_FOLDED_SIZE, _MAX_WASTE = 1 << 16, 64
# A larger offset, as of a time stamp, would lose digits if it were scaled apart from its value.
_MAX_OFFSET = 1e3
_MAX_DEPTH = 64


class AffineForm(NamedTuple):
    """Each entry is scale × (the operands' entry number `source`) + offset."""

    sources: np.ndarray
    scales: np.ndarray
    offsets: np.ndarray

    @classmethod
    def constant(cls, value: Any) -> "AffineForm":
        offsets = np.array(value, float)
        return cls(np.full(offsets.shape, NO_SOURCE), np.zeros_like(offsets), offsets)


class AffineFolder:
    """Use it while the trace is suspended."""

    def __init__(self, trace: Trace) -> None:
        self.operands: list[Variable] = []
        self.size = 0  # of all operands together
        self._trace = trace
        self._forms: dict[Variable, AffineForm] = {}

    def form_of(self, variable: Variable, depth: int = 0) -> AffineForm:
        if variable not in self._forms:
            folded = self._folded(variable, depth + 1) if depth < _MAX_DEPTH else None
            self._forms[variable] = folded or self._new_operand(variable)
        return self._forms[variable]

    def _new_operand(self, variable: Variable) -> AffineForm:
        shape = calls.shape_of(variable.sample)
        sources = self.size + np.arange(prod(shape)).reshape(shape)
        self.operands.append(variable)
        self.size += sources.size
        return AffineForm(np.asarray(sources), np.ones(shape), np.zeros(shape))

    def _folded(self, variable: Variable, depth: int) -> AffineForm | None:
        if self._is_constant(variable):
            return AffineForm.constant(_array(variable.sample))
        if (node := variable.node) is None or self._trace.writes.may_reach(variable):
            return None
        if node.name == "getitem" and _is_sequence(node.args[0]):
            whole, index = node.args
            return self._rearranged(variable, whole.node, lambda parts: parts[index], depth)
        if node.name in calls.CONVERSIONS:
            data: Any = node.args[0] if node.args else None
            is_kept = self._may_fold(data, variable) and _is_widening(data, variable)
            return self.form_of(data, depth) if is_kept else None
        if node.name in calls.ARITHMETIC:
            return self._combined(variable, node, depth)
        return self._rearranged(variable, node, lambda result: result, depth)

    def _rearranged(
        self, variable: Variable, node: Node, pick: Callable[[Any], Any], depth: int
    ) -> AffineForm | None:
        """Makes the same call on each array of its data's form."""
        if node.name not in calls.REARRANGEMENTS or not node.args:
            return None
        data, *options = node.args
        parts = data if isinstance(data, list | tuple) else [data]
        if variables_in((options, node.kwargs)) or not all(
            self._may_fold(part, variable) and _dtype(part) == _dtype(variable) for part in parts
        ):
            return None
        size = prod(calls.shape_of(variable.sample))
        limit = max(_MAX_FOLDED_SIZE, _MAX_WASTE * size)
        if any(prod(calls.shape_of(part.sample)) > limit for part in parts):
            return None
        wrap = torch.from_numpy if isinstance(variable.sample, torch.Tensor) else np.asarray

        def rearranged(field: int) -> np.ndarray:
            arrays = mapped(lambda part: wrap(_dense(self.form_of(part, depth)[field])), data)
            return np.asarray(pick(node.function(arrays, *options, **node.kwargs)))

        return AffineForm(*map(rearranged, range(3)))

    def _combined(self, variable: Variable, node: Node, depth: int) -> AffineForm | None:
        """Only double precision is folded, since other types round differently."""
        traced = [each for each in node.args if not self._is_constant(each)]
        if node.kwargs or len(traced) != 1 or _dtype(variable) != "float64":
            return None
        constants = [
            _array(getattr(each, "sample", each)) for each in node.args if each is not traced[0]
        ]
        if not self._may_fold(traced[0], variable) or any(
            c.dtype.kind not in "biuf" for c in constants
        ):
            return None
        comes_first = (node.args[0] is traced[0]) != (node.name == "rsub")
        factor: Any
        shift: Any
        match node.name, constants:
            case "neg" | "negative", []:
                factor, shift = -1.0, 0.0
            case "add" | "radd", [other]:
                factor, shift = 1.0, other
            case "sub" | "subtract" | "rsub", [other]:
                factor, shift = (1.0, -1.0 * other) if comes_first else (-1.0, other)
            case "mul" | "multiply" | "rmul", [other]:
                factor, shift = other, 0.0
            case "div" | "divide" | "truediv" | "true_divide", [other] if (
                comes_first and other.all()
            ):
                factor, shift = 1 / other.astype(float), 0.0
            case _:
                return None
        sources, scales, offsets = self.form_of(traced[0], depth)
        form = np.broadcast_arrays(sources, scales * factor, offsets * factor + shift)
        return AffineForm(*form) if np.abs(form[2]).max(initial=0) < _MAX_OFFSET else None

    def _is_constant(self, value: Any) -> bool:
        return not variables_in(value) or (
            type(value) is Variable and self._trace.origin_of(value) is Origin.CONSTANT
        )

    def _may_fold(self, data: Any, result: Variable) -> bool:
        """Results take their framework and device from the operands, so those must not change."""
        return (
            type(data) is Variable
            and _device(data) == _device(result)
            and not _dtype(data).startswith("complex")
        )


def _array(value: Any) -> np.ndarray:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(getval(value))


def _dense(array: np.ndarray) -> np.ndarray:
    return np.require(array, requirements=["C", "W"])


def _device(variable: Variable) -> torch.device | None:
    return variable.sample.device if isinstance(variable.sample, torch.Tensor) else None


def _dtype(variable: Variable) -> str:
    sample = variable.sample
    dtype = sample.dtype if isinstance(sample, torch.Tensor) else _array(sample).dtype
    return str(dtype).removeprefix("torch.")


def _is_widening(before: Variable, after: Variable) -> bool:
    return _dtype(after) in (_dtype(before), "float64")


def _is_sequence(value: Any) -> bool:
    return type(value) is Variable and isinstance(getval(value.sample), tuple | list)
