"""How a job's inputs and results lie in flat vectors of reals, with a first axis of copies.

A complex number is two reals, so every derivative is that of a real function, and the frameworks'
conventions for complex gradients play no part. The engine runs the copies as one batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from inspan.core.lazy import cached_property
from inspan.quantum.ir.circuit import (
    KRAUS,
    MATRIX,
    PREPARE,
    PREPARE_DENSITY,
    Circuit,
    Gate,
    Gradients,
    Inputs,
    Job,
)
from inspan.quantum.ir.gather import AngleGather
from inspan.quantum.ir.interning import interned
from inspan.quantum.ir.measurements import is_complex, shape_of
from inspan.quantum.plugin.convert.channel_checks import check_strengths, check_trace
from inspan.quantum.plugin.convert.parameter_slots import ParameterSlot, with_values
from inspan.quantum.scheduling.merging import Results


class Layout(NamedTuple):
    """An array's place in a flat vector."""

    span: slice
    shape: tuple[int, ...]
    is_complex: bool

    @property
    def size(self) -> int:
        return int(self.span.stop - self.span.start)

    def read(self, vectors: np.ndarray) -> np.ndarray:
        """[..., real] → [..., *shape], as a view where that is possible."""
        part = vectors[..., self.span]
        if self.is_complex:
            # Torch needs complex numbers to be aligned.
            part = part.copy() if self.span.start % 2 else np.ascontiguousarray(part)
            part = part.view(np.result_type(part, 1j))
        return part.reshape(vectors.shape[:-1] + self.shape)


def laid_out(arrays: Sequence[tuple[tuple[int, ...], bool]], start: int = 0) -> list[Layout]:
    """Places arrays one after another, given each one's shape and whether it is complex."""
    layouts = []
    for shape, has_pairs in arrays:
        stop = start + (prod(shape) << has_pairs)
        layouts.append(Layout(slice(start, stop), shape, has_pairs))
        start = stop
    return layouts


def flattened(arrays: Sequence[np.ndarray], copies: int, dtype: DTypeLike = float) -> np.ndarray:
    """The reverse of `Layout.read`. It may be a view of a single array."""
    if len(arrays) == 1 and arrays[0].dtype.kind != "c":
        return arrays[0].reshape(copies, -1).astype(dtype, copy=False)
    parts = [array.reshape(copies, -1) for array in arrays]
    parts = [
        np.ascontiguousarray(p).view(p.real.dtype) if p.dtype.kind == "c" else p for p in parts
    ]
    if len(parts) == 1:
        return parts[0].astype(dtype, copy=False)
    return np.concatenate(parts or [np.zeros((copies, 0))], axis=1, dtype=dtype)


class Wiring:
    """The values are those that the gather reads, and then the entries of each array."""

    def __init__(
        self, job: Job, gather: AngleGather, array_slots: Sequence[ParameterSlot], batched: bool
    ) -> None:
        self.job, self.gather, self.array_slots, self.batched = job, gather, array_slots, batched
        batch = (job.inputs.batch_size,)
        self._arrays = laid_out(
            [(batch * slot.batched + slot.shape, slot.is_complex) for slot in array_slots],
            gather.size,
        )
        self.outputs = laid_out(
            [(batch * batched + shape_of(m), is_complex(m)) for m in job.measurements]
        )
        self.value_count = self._arrays[-1].span.stop if array_slots else gather.size
        self.result_count = self.outputs[-1].span.stop if self.outputs else 0

    @cached_property
    def is_trainable(self) -> bool:
        return any(gate.trainable for gate in self.job.circuit.gates)

    def narrowed(self, wanted: np.ndarray) -> "Wiring":
        """The wiring in which only gates that the `wanted` values feed are trainable."""
        if wanted.all():
            return self
        rows = np.append(wanted[: self.gather.size], False)[self.gather.sources].any(axis=1)
        arrays = {slot.at for slot, layout in self._slots() if wanted[layout.span].any()}
        circuit = _narrowed(self.job.circuit, rows.tobytes(), frozenset(arrays))
        job = self.job._replace(circuit=circuit)
        return Wiring(job, self.gather, self.array_slots, self.batched)

    def job_at(self, values: np.ndarray) -> Job:
        angles = self.gather.angles(values[:, : self.gather.size])
        inputs = self._inputs(angles, self.job.inputs.arrays, values)
        # No job whose channels vary is resident, so all their numbers pass through here.
        check_strengths(self.job.circuit, angles)
        for position in self._kraus_arrays:
            check_trace(inputs.arrays[position])
        return self.job._replace(inputs=inputs)

    def tangents(self, vectors: np.ndarray) -> Inputs:
        zeros = tuple(np.zeros_like(array[:1]) for array in self.job.inputs.arrays)
        return self._inputs(self.gather.tangents(vectors[:, : self.gather.size]), zeros, vectors)

    def cotangents(self, vectors: np.ndarray) -> Results:
        """The engine weighs a complex result by Re(cotangent × result), hence the conjugate."""
        return [
            layout.read(vectors).conj().reshape(-1, *shape_of(measurement))
            for layout, measurement in zip(self.outputs, self.job.measurements, strict=True)
        ]

    def pull_back(self, gradients: Gradients) -> np.ndarray:
        """The gradient [copy, value], from one Jacobian row of the job's inputs."""
        parts = [self.gather.pull_back(gradients.angles[:, 0])]
        grid = len(parts[0]), self.job.inputs.batch_size
        for slot, layout in self._slots():
            if slot.at in gradients.arrays:
                by_element = slot.gradient(gradients).conj().reshape(*grid, *slot.shape)
                parts.append(by_element if slot.batched else by_element.sum(axis=1))
            else:
                parts.append(np.zeros((grid[0], layout.size)))
        return flattened(parts, grid[0])

    @cached_property
    def _kraus_arrays(self) -> list[int]:
        gates = self.job.circuit.gates if self.array_slots else ()
        positions = {gate.inputs[0] for gate in gates if gate.name == KRAUS}
        return [slot.at for slot in self.array_slots if slot.at in positions]

    def _slots(self) -> Iterator[tuple[ParameterSlot, Layout]]:
        return zip(self.array_slots, self._arrays, strict=True)

    def _inputs(
        self, angles: np.ndarray, arrays: tuple[np.ndarray, ...], vectors: np.ndarray
    ) -> Inputs:
        one_copy = Inputs(self.job.inputs.angles[:0], arrays)
        if self.array_slots:
            values = [layout.read(vectors) for layout in self._arrays]
            arrays = with_values(one_copy, self.array_slots, values).arrays
        elif arrays:
            arrays = one_copy.select(np.tile(np.arange(one_copy.batch_size), len(vectors))).arrays
        return Inputs(angles, arrays)


@interned()
def _narrowed(circuit: Circuit, rows: bytes, arrays: frozenset[int]) -> Circuit:
    def is_fed(gate: Gate) -> bool:
        if gate.name in (MATRIX, PREPARE, KRAUS, PREPARE_DENSITY):
            return gate.inputs[0] in arrays
        return any(rows[row] for row in gate.inputs)

    gates = tuple(
        gate._replace(trainable=gate.trainable and is_fed(gate)) for gate in circuit.gates
    )
    if gates == circuit.gates:
        return circuit
    return replace(circuit, gates=gates)
