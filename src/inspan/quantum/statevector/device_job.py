"""A job as functions of flat tensors, which use only a back end's primitives and so can replay."""

from collections.abc import Hashable, Sequence
from typing import Any, cast

import numpy as np
import torch

from inspan.quantum.backends import Backend
from inspan.quantum.compiler.lowering import program_of
from inspan.quantum.compiler.mixed.channels import ChannelStep
from inspan.quantum.compiler.program import Program
from inspan.quantum.compiler.sparse import COPY, SparseMap, map_of, value_sums
from inspan.quantum.compiler.sweep import Sweep
from inspan.quantum.ir.channels import strength_rows
from inspan.quantum.ir.circuit import Job
from inspan.quantum.ir.gather import AngleGather
from inspan.quantum.ir.measurements import Density, Expectation, Square, sums_in
from inspan.quantum.statevector.adjoint import FinalStates
from inspan.quantum.statevector.inputs import DeviceInputs, varying_rows
from inspan.quantum.statevector.readout import result_starts
from inspan.quantum.statevector.worker import Worker


def needs_host(job: Job, gather: AngleGather | None = None) -> bool:
    """Whether a step or a measurement is more than the back end's primitives.

    The host makes the matrices of channels, so their strengths must not come from the values.
    """
    if job.branches or not job.measurements:
        return True
    if any(isinstance(m, Square if job.circuit.mixed else Density) for m in job.measurements):
        return True
    if gather and (gather.sources[strength_rows(job.circuit)] < gather.size).any():
        return True
    if not all(each.only_words and len(each.words) for each in sums_in(job.measurements)):
        return True
    return not _is_primitive(program_of(job))


def _is_primitive(program: Program) -> bool:
    prepared = program.initial.prepared
    return (
        not (prepared and prepared.trainable)
        and all(map(_is_primitive, program.halves))
        and all(
            isinstance(step, Sweep) or (isinstance(step, ChannelStep) and not step.trainable)
            for step in program.steps
        )
    )


def _varying_angles(gather: AngleGather) -> np.ndarray:
    """For each angle, whether it may differ between batch elements."""
    tables = gather.sources, gather.scales, gather.offsets
    return np.asarray(np.any([varying_rows(table) for table in tables], axis=0))


class DeviceJob:
    """With `by_angles` or without a gather, the values are the angles [angle, batch] themselves.

    They must then have the strengths that the gather, or else the job, has. They must also be the
    same over the batch wherever its angles are.
    """

    def __init__(
        self, job: Job, gather: AngleGather | None, spare_bytes: int = 0, by_angles: bool = False
    ) -> None:
        """`spare_bytes` is the memory for checkpoints, beyond those that the job requires."""
        self._spare_bytes = spare_bytes
        self._on_host = (gather.offsets if gather else job.inputs.angles).copy()
        self._varying = _varying_angles(gather) if gather else varying_rows(job.inputs.angles)
        gather = None if by_angles else gather
        self._program, self._measurements = program_of(job), job.measurements
        self._shape, self._arrays = job.inputs.angles.shape, job.inputs.arrays
        self._constants: dict[Hashable, Any] = {}
        self._gather: SparseMap | None = None
        if gather:
            if gather.sources.shape != self._shape:
                raise ValueError(
                    f"The job has angles of shape {self._shape}, but the gather makes "
                    f"{gather.sources.shape}."
                )
            self._gather = map_of(gather)
            self._value_sums = value_sums(gather, self._program.undone_rotations.thetas)
        self.value_count = gather.size if gather else job.inputs.angles.size
        self.result_count = result_starts(job.measurements)[-1] * job.inputs.batch_size
        self.rows = len(job.measurements)  # of the Jacobian, if all are expectations
        self.has_jacobian = gather is None and job.only_expectations
        # Hψ gives a lone expectation its value, and starts its gradient too.
        self.is_energy = self.rows == 1 and job.only_expectations

    def forward(
        self, backend: Backend, values: torch.Tensor, results: torch.Tensor, reversible: bool
    ) -> FinalStates:
        states = self._run(backend, values, reversible)
        if reversible and self.is_energy:
            self._seed_rows(states, results)
        else:
            states.readout.measure_flat(self._measurements, results)
        return states

    def backward(
        self, states: FinalStates, cotangents: torch.Tensor, gradient: torch.Tensor
    ) -> None:
        """Uses up the states of a reversible `forward`."""
        if not self.is_energy:
            states.seed_flat(self._measurements, cotangents)
        self._pull_back(states, cotangents if self.is_energy else None, gradient)

    def jacobian(
        self, backend: Backend, values: torch.Tensor, results: torch.Tensor, gradient: torch.Tensor
    ) -> None:
        """For expectations. With a gather there is one row, and else it is [angle, row, batch]."""
        states = self._run(backend, values, reversible=True)
        self._seed_rows(states, results)
        self._pull_back(states, None, gradient)

    def _run(self, backend: Backend, values: torch.Tensor, reversible: bool) -> FinalStates:
        angles = backend.numbers(self._shape)
        if self._gather is None:
            copy(backend, values, angles)
        else:
            backend.combine(self._gather, values[:, None], angles.view(angles.numel(), 1))
        inputs = DeviceInputs(angles, self._varying, self._arrays, self._on_host)
        worker = Worker(backend, None, self._constants)
        return FinalStates(worker, self._program, inputs, reversible, self._spare_bytes)

    def _seed_rows(self, states: FinalStates, results: torch.Tensor) -> None:
        observables = cast(Sequence[Expectation], self._measurements)
        states.seed_rows(observables, results.view(self.rows, -1))

    def _pull_back(
        self, states: FinalStates, weights: torch.Tensor | None, gradient: torch.Tensor
    ) -> None:
        derivatives, _ = states.pull_back(weights)
        if self._gather is None:
            sums, source = self._program.angle_sums, derivatives.flatten(1)
        else:
            sums, source = self._value_sums, derivatives.view(derivatives.numel(), 1)
        states.worker.backend.combine(sums, source, gradient.view(len(sums), source.shape[1]))


def copy(backend: Backend, source: torch.Tensor, target: torch.Tensor) -> None:
    """A copy that can be recorded."""
    backend.combine(COPY, source.view(1, source.numel()), target.view(1, target.numel()))
