"""Circuits as one function from a vector of reals to a vector of reals.

Each framework's binding flattens its operands into the first, and reads its results from the
second. So what is to be computed, and how, is decided here once for all of them.
"""

import copy
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from inspan.core.lazy import cached_property
from inspan.quantum.ir.circuit import MATRIX, Job
from inspan.quantum.ir.gather import AngleGather
from inspan.quantum.plugin.convert.parameter_slots import ParameterSlot
from inspan.quantum.plugin.gradients.habit import Habit
from inspan.quantum.plugin.gradients.wiring import Layout, Wiring, laid_out
from inspan.quantum.scheduling.cone_split import Derivative
from inspan.quantum.scheduling.resident import ResidentJob
from inspan.quantum.scheduling.team_job import TeamJob
from inspan.quantum.simulator import Simulator

_MAX_PATTERNS = 64


class Tracker(Protocol):
    """What is needed of `qml.Tracker`."""

    @property
    def active(self) -> bool: ...

    def update(self, **counts: int) -> None: ...

    def record(self) -> None: ...


class Operand(NamedTuple):
    shape: tuple[int, ...]
    is_complex: bool
    needs_gradient: bool


class CircuitFunction:
    """A job whose numbers come from operands: those that `gather` reads, and one for each slot."""

    inputs: Sequence[Layout] = ()  # of the operands, which only `narrowed` knows
    is_reused = True  # whether it is called often enough to gain from a resident job
    jacobian_at_once = False  # whether a forward pass computes the whole Jacobian too
    known_results: np.ndarray | None = None  # what PennyLane's cache has answered, for one call

    def __init__(
        self,
        simulator: Simulator,
        job: Job,
        gather: AngleGather,
        array_slots: Sequence[ParameterSlot],
        batched: bool,
        tracker: Tracker,
    ) -> None:
        self.simulator, self.tracker = simulator, tracker
        self.dtype = np.dtype(f"f{simulator.dtype.itemsize // 2}")  # of the results
        self._wire([Wiring(job, gather, array_slots, batched)])

    def joined(self, others: Sequence["CircuitFunction"]) -> "CircuitFunction":
        """Takes the operands of each function in turn, and runs all their jobs as one request."""
        return self._with([wiring for each in (self, *others) for wiring in each.wirings])

    def narrowed(self, operands: tuple[Operand, ...]) -> "CircuitFunction":
        """The function of such operands. Only gates that need a gradient stay trainable."""
        if (function := self._narrowed.get(operands)) is None:
            inputs = laid_out([operand[:2] for operand in operands])
            flags = np.array([operand[2] for operand in operands], bool)
            wanted = np.repeat(flags, [layout.size for layout in inputs])
            if len(wanted) != self.value_count:
                raise ValueError(
                    f"Expected operands with {self.value_count} reals, but got {len(wanted)}."
                )
            function = self._with([w.narrowed(own) for w, own in self.by_values(wanted)])
            function.inputs = inputs
            if len(self._narrowed) == _MAX_PATTERNS:
                self._narrowed.clear()
            self._narrowed[operands] = function
        return function

    def by_values(self, vectors: np.ndarray) -> Iterator[tuple[Wiring, np.ndarray]]:
        """Each wiring, with its own part of some values or tangents."""
        return _parts(self.wirings, vectors, [wiring.value_count for wiring in self.wirings])

    def by_results(self, vectors: np.ndarray) -> Iterator[tuple[Wiring, np.ndarray]]:
        return _parts(self.wirings, vectors, [wiring.result_count for wiring in self.wirings])

    @property
    def has_one_gradient(self) -> bool:
        """Whether it is one expectation, and sure to have an adjoint pass."""
        counts = self.wirings[0].job.circuit.counts
        return self.result_count == 1 and self.only_expectations and MATRIX not in counts

    @property
    def resident(self) -> ResidentJob | None:
        return self._resident if self.is_reused else None

    @cached_property
    def _resident(self) -> ResidentJob | None:
        wiring, *others = self.wirings
        if others or wiring.array_slots:
            return None
        return self.simulator.resident(wiring.job, wiring.gather)

    def team_job(self, values: Any, by_rows: bool = False) -> TeamJob | None:
        """What computes it at these values [copy, real], if several members keep a part each."""
        if not (self.is_reused and isinstance(values, np.ndarray) and len(values) == 1):
            return None
        if by_rows not in self._team_jobs:
            (wiring, *others), job = self.wirings, None
            if not (others or wiring.array_slots):
                derivative = Derivative.VJP if self.is_trainable else Derivative.NONE
                derivative = Derivative.JACOBIAN if by_rows else derivative
                job = self.simulator.team_job(wiring.job, wiring.gather, derivative)
            self._team_jobs[by_rows] = job
        job = self._team_jobs[by_rows]
        return job if job and np.isfinite(values).all() else None

    @cached_property
    def has_cones(self) -> bool:
        return self.simulator.cuts_cones(self.wirings[0].job, self.is_trainable)

    def takes_tensors_on(self, device: torch.device) -> bool:
        """Whether values on this accelerator can stay there."""
        return self.resident is not None and self.resident.device == device

    def track(self, **counts: int) -> None:
        if self.tracker.active:
            self.tracker.update(**counts)
            self.tracker.record()

    def _with(self, wirings: Sequence[Wiring]) -> "CircuitFunction":
        function = copy.copy(self)
        for name in ("_resident", "has_cones"):
            vars(function).pop(name, None)
        function._wire(wirings)
        return function

    def _wire(self, wirings: Sequence[Wiring]) -> None:
        self.wirings = wirings
        self.outputs = laid_out([layout[1:] for wiring in wirings for layout in wiring.outputs])
        self.value_count = sum(wiring.value_count for wiring in wirings)
        self.result_count = sum(wiring.result_count for wiring in wirings)
        self.is_trainable = any(wiring.is_trainable for wiring in wirings)
        self.only_expectations = all(wiring.job.only_expectations for wiring in wirings)
        self.habit = Habit()
        self._team_jobs: dict[bool, TeamJob | None] = {}
        self._narrowed: dict[tuple[Operand, ...], CircuitFunction] = {}


def _parts(wirings: Sequence[Wiring], vectors: Any, sizes: list[int]) -> Iterator[Any]:
    for wiring, (start, stop) in zip(wirings, pairwise([0, *accumulate(sizes)]), strict=True):
        yield wiring, vectors[..., start:stop]
