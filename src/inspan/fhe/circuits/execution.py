"""Running a plan on encrypted bits.

One device holds the live wires, for as many elements of the batch as fit. Each step of the plan is
one batch of gates, which the scheduler partitions over the team.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from inspan.core.devices import HOST
from inspan.core.out_of_memory import SMALL_BYTES, require_host_memory
from inspan.core.progress import counting
from inspan.fhe.circuits.compiler import Bit, CircuitGenerator, quickest_plan
from inspan.fhe.circuits.operands import Encrypted, Operand, elements_of, signature_of
from inspan.fhe.circuits.plan import Action, Plan, Step
from inspan.fhe.parameters import EIGHTH, Parameters
from inspan.fhe.runtime.scheduler import Scheduler
from inspan.fhe.scheme.capacity import USE_FEWER, check_count, size_in_bytes
from inspan.fhe.scheme.encryption import trivial_bits
from inspan.fhe.scheme.identity import Identity
from inspan.fhe.scheme.lwe_list import LweList, allocate, chunks

# With this many elements, a level of one gate still fills a large GPU several times.
_MAX_ELEMENTS = 1 << 13
_INDEX_BYTES = 24  # for each input bit, whether or not it is read


def execute(
    generator: CircuitGenerator,
    operands: Sequence[Operand],
    shape: tuple[int, ...],
    widths: Sequence[int],
    identity: Identity,
    scheduler: Scheduler,
    activity: str,
) -> list[LweList]:
    """Runs a circuit on a batch. Returns an LWE list, ordered [element, bit], for each output."""
    parameters, count = identity.parameters, math.prod(shape)
    check_count(count * sum(widths))
    if not count:
        return [LweList(identity, []) for _ in widths]
    wire_device = scheduler.wire_device()
    results = [
        LweList(identity, [allocate(parameters, count * width, wire_device)]) for width in widths
    ]
    # The host counts memory as free until it is written to, so all results are checked together.
    promised = sum(lwe_list.shards[0].nbytes for lwe_list in results if lwe_list.shards[0].is_cpu)
    require_host_memory(promised, f"{count * sum(widths):,} encrypted bits", USE_FEWER)

    def seconds(gates: int) -> float:
        return scheduler.seconds(gates * count, parameters)

    signature = signature_of(operands)
    plan = quickest_plan(generator, signature, parameters, seconds)
    are_inputs = [np.frombuffer(bits, np.uint8) >= Bit.PUBLIC for bits in signature]
    size = _chunk_size(plan, count, parameters, scheduler, promised if wire_device == HOST else 0)
    wires = _Wires(identity, plan.wires, size, wire_device)
    with counting(activity, count * (plan.cost.bootstraps or sum(widths))) as advance:
        for elements in chunks(count, size):
            pairs = zip(operands, are_inputs, strict=True)
            wires.load(
                plan, [(each, elements_of(each, shape, elements)[bits]) for each, bits in pairs]
            )
            for step in plan.steps:
                counted = step.action is Action.BOOTSTRAP
                wires.store(
                    step.targets, wires.compute(step, scheduler, advance if counted else _ignore)
                )
            outputs = wires.compute(
                plan.outputs, scheduler, _ignore if plan.batch_sizes else advance
            )
            _deliver(outputs, results, widths, elements)
    return results


def _chunk_size(
    plan: Plan, count: int, parameters: Parameters, scheduler: Scheduler, promised: int
) -> int:
    """Returns the number of elements to run at a time, so that the chunks are about equal.

    A chunk's wires and the results of its widest step take at most half of the free memory.
    """
    widest = max(len(step.targets) for step in (*plan.steps, plan.outputs))
    each = size_in_bytes(parameters, plan.wires + widest) + _INDEX_BYTES * len(plan.inputs)
    most = min(count, _MAX_ELEMENTS)
    if each * most > SMALL_BYTES:
        most = min(most, (scheduler.free_wire_memory() - promised) // 2 // each)
        if most < 1:  # one element at a time, and on the host if it must be
            require_host_memory(
                promised + each, "The results and the live wires of one element", USE_FEWER
            )
            most = 1
    return -(-count // -(-count // most))


def _deliver(
    outputs: LweList, results: Sequence[LweList], widths: Sequence[int], elements: slice
) -> None:
    """Copies a chunk's outputs from [output bit, element] to each result's [element, bit]."""
    sources = np.arange(len(outputs)).reshape(sum(widths), -1)
    for lwe_list, own in zip(results, np.split(sources, np.cumsum(widths)[:-1]), strict=True):
        targets = np.arange(elements.start * len(own), elements.stop * len(own))
        lwe_list.write(targets, outputs, own.T.ravel())


def _ignore(steps: int) -> None:
    pass


class _Wires:
    """The live wires of a chunk. Wire w of element e is at index w × elements + e."""

    def __init__(self, identity: Identity, wires: int, size: int, device: torch.device) -> None:
        self._identity = identity
        self._lwe_list = LweList(identity, [allocate(identity.parameters, wires * size, device)])
        self._elements = size

    def load(self, plan: Plan, inputs: Sequence[tuple[Operand, np.ndarray]]) -> None:
        """Fills the input wires. Each operand comes with its input bits, as [bit, element]."""
        self._elements = inputs[0][1].shape[1]
        self._store_plain(np.zeros(1, int), np.zeros((1, self._elements), bool))
        ends = np.cumsum([len(array) for _, array in inputs])
        for (operand, array), wires in zip(inputs, np.split(plan.inputs, ends[:-1]), strict=True):
            read = wires > 0
            if isinstance(operand, Encrypted):
                self._lwe_list.write(
                    self._indices(wires[read]), operand.lwe_list, array[read].ravel()
                )
            else:
                self._store_plain(wires[read], array[read])

    def compute(self, step: Step, scheduler: Scheduler, advance: Callable[[int], None]) -> LweList:
        batch = _Level(self._identity.parameters, step, self._lwe_list, self._elements)
        return LweList(self._identity, scheduler.run(batch, advance))

    def store(self, wires: np.ndarray, results: LweList) -> None:
        self._lwe_list.write(self._indices(wires), results, np.arange(len(results)))

    def _store_plain(self, wires: np.ndarray, bits: np.ndarray) -> None:
        self._lwe_list.write(
            self._indices(wires), trivial_bits(self._identity.parameters), bits.ravel().astype(int)
        )

    def _indices(self, wires: np.ndarray) -> np.ndarray:
        return np.ravel(wires[:, None] * self._elements + np.arange(self._elements))


class _Level(NamedTuple):
    """One step of a plan as a `Batch`, in which gate g of element e is g × elements + e."""

    parameters: Parameters
    step: Step
    wires: LweList
    elements: int

    @property
    def gates(self) -> int:
        return len(self.step.targets) * self.elements

    @property
    def terms(self) -> int:
        return 1

    @property
    def bootstrapped(self) -> bool:
        return self.step.action is Action.BOOTSTRAP

    @property
    def ciphertexts_per_gate(self) -> int:
        return 7 if self.step.action is Action.SELECT else 3

    def sums(self, chunk: slice, device: torch.device) -> Tensor:
        gates, elements = np.divmod(np.arange(chunk.start, chunk.stop), self.elements)
        indices = self.step.sources[gates].T * self.elements + elements
        table = np.vstack([self.step.weights[gates].T, self.step.eighths[gates] * EIGHTH])
        *weights, constants = torch.from_numpy(table).to(device)
        if self.step.action is Action.SELECT:
            pairs = zip(indices, weights, strict=True)
            condition, a, b = (self.wires.read(source, device) * w[:, None] for source, w in pairs)
            return torch.where(condition[:, -1:] > 0, a, b)[None]
        total = torch.zeros(
            (len(gates), self.parameters.lwe_size), dtype=torch.int32, device=device
        )
        total[:, -1] = constants
        # Gates are sorted by their number of sources, so those with an nth source are a prefix.
        for source, weight, count in zip(
            indices, weights, np.count_nonzero(table, 1), strict=False
        ):
            if count:
                total[:count].addcmul_(
                    self.wires.read(source[:count], device), weight[:count, None]
                )
        return total[None]
