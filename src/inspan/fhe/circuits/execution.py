"""Running a plan on encrypted bits.

The batch is split once. Each member runs the whole plan on its share of the elements, with wires of
its own, and keeps its outputs. If that would leave members idle, one device holds all the wires,
and each level is partitioned instead.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from inspan.core.devices import HOST
from inspan.core.out_of_memory import SMALL_BYTES, require_host_memory
from inspan.core.progress import counting
from inspan.fhe.circuits.compiler import Bit, CircuitGenerator, quickest_plan
from inspan.fhe.circuits.operands import Encrypted, Operand, elements_of, signature_of
from inspan.fhe.circuits.plan import Action, Plan, Step
from inspan.fhe.circuits.wires import Wires
from inspan.fhe.runtime.batch import Advance, uncounted
from inspan.fhe.runtime.prefetch import Read
from inspan.fhe.runtime.scheduler import Scheduler
from inspan.fhe.runtime.workers import Worker
from inspan.fhe.scheme.capacity import USE_FEWER, check_count, size_in_bytes
from inspan.fhe.scheme.identity import Identity
from inspan.fhe.scheme.lwe_list import LweList, allocate, chunks
from inspan.fhe.scheme.zeros import Zeros

# With this many elements, a level of one gate still fills a large GPU several times.
_MAX_ELEMENTS = 1 << 13
_INDEX_BYTES = 24  # for each input bit, whether or not it is read


def execute(
    generator: CircuitGenerator,
    operands: Sequence[Operand],
    shape: tuple[int, ...],
    widths: Sequence[int],
    identity: Identity,
    zeros: Zeros,
    scheduler: Scheduler,
    activity: str,
) -> list[LweList]:
    """Runs a circuit on a batch. Returns an LWE list, ordered [element, bit], for each output."""
    parameters, count = identity.parameters, math.prod(shape)
    check_count(count * sum(widths))
    if not count:
        return [LweList(identity, []) for _ in widths]
    signature = signature_of(operands)
    plan = quickest_plan(generator, signature, parameters, partial(scheduler.seconds, count))
    are_inputs = [np.frombuffer(bits, np.uint8) >= Bit.PUBLIC for bits in signature]
    call = _Call(
        plan,
        zeros.first(plan.zeros),
        operands,
        are_inputs,
        shape,
        widths,
        identity,
        scheduler.shares_results,
    )
    shares = scheduler.element_shares(count, plan.batch_sizes, sum(widths))
    with counting(activity, count * (plan.cost.bootstraps or sum(widths))) as advance:
        if shares:
            parts = scheduler.map(call.compute, shares, call.reads, advance)
        else:
            parts = [call.compute(slice(0, count), scheduler.as_one_worker(), advance)]
    return [LweList(identity, shards) for shards in zip(*parts, strict=True)]


class _Call(NamedTuple):
    """A plan with its operands."""

    plan: Plan
    zeros: LweList
    operands: Sequence[Operand]
    are_inputs: Sequence[np.ndarray]  # for each bit of each operand, whether the plan takes it
    shape: tuple[int, ...]
    widths: Sequence[int]
    identity: Identity
    shares_results: bool

    def reads(self, share: slice) -> Iterator[Read]:
        for operand in self.operands:
            if isinstance(operand, Encrypted):
                yield operand.lwe_list, elements_of(operand, self.shape, share).ravel()

    def compute(self, share: slice, worker: Worker, advance: Advance) -> list[Tensor]:
        """Returns a shard of each output, for these elements."""
        plan, identity, count = self.plan, self.identity, share.stop - share.start
        parameters, total = identity.parameters, math.prod(self.shape)
        later = (total - count) * sum(self.widths) * self.shares_results
        shards = [allocate(parameters, count * w, worker.device, later) for w in self.widths]
        # The host counts memory as free until it is written to, and members allocate at once. So
        # each checks for all results of the whole batch.
        promised = sum(shard.nbytes for shard in shards if shard.is_cpu) // count * total
        require_host_memory(promised, f"{total * sum(self.widths):,} encrypted bits", USE_FEWER)
        size = self._chunk_size(count, worker, promised if worker.device == HOST else 0)
        wires = Wires(identity, plan.wires, size, self.zeros, worker.device)
        results = [LweList(identity, [shard]) for shard in shards]

        def results_of(step: Step, is_counted: bool) -> LweList:
            level = wires.level(step)
            return LweList(identity, worker.run(level, advance if is_counted else uncounted))

        for chunk in chunks(count, size):
            elements = slice(share.start + chunk.start, share.start + chunk.stop)
            wires.load(plan, list(self._inputs(elements, worker)))
            for step in plan.steps:
                wires.store(step.targets, results_of(step, step.action is Action.BOOTSTRAP))
            _deliver(results_of(plan.outputs, not plan.batch_sizes), results, self.widths, chunk)
        return shards

    def _inputs(self, elements: slice, worker: Worker) -> Iterator[tuple[Operand, np.ndarray]]:
        for operand, bits in zip(self.operands, self.are_inputs, strict=True):
            if isinstance(operand, Encrypted):
                operand = operand._replace(lwe_list=worker.nearest(operand.lwe_list))
            yield operand, elements_of(operand, self.shape, elements)[bits]

    def _chunk_size(self, count: int, worker: Worker, promised: int) -> int:
        """Returns the number of elements to run at a time, so that the chunks are about equal.

        A chunk's wires and the results of its widest step take at most half of the free memory.
        """
        plan = self.plan
        widest = max(len(step.targets) for step in (*plan.steps, plan.outputs))
        each = size_in_bytes(self.identity.parameters, plan.wires + widest)
        each += _INDEX_BYTES * len(plan.inputs)
        most = min(count, _MAX_ELEMENTS)
        if each * most > SMALL_BYTES:
            most = min(most, worker.budget(promised) // 2 // each)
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
