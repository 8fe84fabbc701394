"""Applying a sum of Pauli words to states, by the kernels that measure observables.

States are [batch, part, index]. A forward pass has one part, ψ. A backward pass has the pair ψ and
iλ, which to the kernels is one state with another top bit.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from inspan.core.member import checkpoint
from inspan.core.plan_cache import cached_plans
from inspan.quantum.backends.indexing import tensor_like, to_host
from inspan.quantum.backends.protocol import Backend
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.paulis import WHOLE, PauliSum
from inspan.quantum.compiler.remapping import Remapping, readout_plan
from inspan.quantum.compiler.steps import ExchangeStep, UnitaryStep
from inspan.quantum.compiler.sweep import Sweep
from inspan.quantum.ir.circuit import Inputs
from inspan.quantum.ir.gf2 import bits_of
from inspan.quantum.ir.measurements import PauliWords
from inspan.quantum.statevector.inputs import HostInputs
from inspan.quantum.statevector.worker import Worker

# Up to this size, preparing a launch on the CPU takes a good part of its time.
_MAX_REPLAYED_AMPLITUDES = 1 << 13
_NO_INPUTS = HostInputs(Inputs(np.zeros((0, 1)), ()))

# The coefficients of some sums on the device: [sum, batch or 1, term] for each stage.
Coefficients = tuple[torch.Tensor, ...]


class _Stage(NamedTuple):
    """The terms that are local to a shard after a remapping. A whole state has one stage."""

    remapping: Remapping
    terms: PauliSum
    crossed: PauliSum  # each term ⊗ X on the top bit, whose value on a pair is an overlap


class _Replay(NamedTuple):
    table: torch.Tensor  # the coefficients that it reads
    run: Callable[[], None]
    values: list[torch.Tensor]  # the overlaps that it writes


class PauliAction:
    def __init__(
        self, worker: Worker, frame: Frame, words: PauliWords, states: torch.Tensor
    ) -> None:
        """It acts on any slice of the batch of `states`."""
        self._worker, self._states = worker, states
        self._stages = _stages_of(words, frame, *states.shape[1:])
        self._order = np.argsort(np.concatenate([stage.terms.words for stage in self._stages]))
        self._signs = [tensor_like(states, stage.terms.signs) for stage in self._stages]
        self._spare: list[torch.Tensor] = []
        self._replays: dict[Hashable, _Replay] = {}
        is_small = states.device.type == "cpu" and states.numel() <= _MAX_REPLAYED_AMPLITUDES
        self._recorder = worker.backend.recorder() if is_small and not worker.group else None

    def workspace(self, count: int, like: torch.Tensor) -> list[torch.Tensor]:
        """States that all panels share, so that their memory is touched only once."""
        while len(self._spare) < count:
            self._spare.append(self._worker.backend.empty(tuple(self._states.shape)))
        return [spare[: len(like)] for spare in self._spare[:count]]

    def coefficients(self, weights: np.ndarray) -> Coefficients:
        """Uploads several sums at once, from [sum, batch or 1, word]."""
        tables = (weights[..., stage.terms.words] * stage.terms.signs for stage in self._stages)
        return tuple(tensor_like(self._states, table) for table in tables)

    def leapfrog(
        self,
        sums: Coefficients,
        first: torch.Tensor,
        second: torch.Tensor,
        measures: bool = False,
    ) -> list[torch.Tensor]:
        """Adds a sum × first to second, the next sum × second to first, and so on.

        If it measures, it returns the `overlaps` of second after each change of it. They hold until
        the next call with as many sums.
        """

        def launch(backend: Backend, sums: Coefficients) -> list[torch.Tensor]:
            source, target, values = first, second, []
            for n in range(len(sums[0])):
                checkpoint()
                flat = source.flatten(1), target.flatten(1)
                for stage, table in zip(self._visit(source, target), sums, strict=True):
                    if len(stage.terms):
                        backend.observe(stage.terms, table[n], *flat, True, None)
                if measures and target is second:
                    values.append(self._overlaps(backend, second))
                source, target = target, source
            return values

        if not self._recorder:
            return launch(self._worker.backend, sums)
        # The workspace stays in place, so only the coefficients differ between calls.
        key = first.data_ptr(), second.data_ptr(), first.shape, sums[0].shape, measures
        if key not in self._replays:
            table = torch.empty_like(sums[0])
            values = launch(self._recorder, (table,))
            self._replays[key] = _Replay(table, self._recorder.replay(), values)
        replay = self._replays[key]
        checkpoint()
        replay.table.copy_(sums[0])
        replay.run()
        return replay.values

    def overlaps(self, pairs: torch.Tensor) -> torch.Tensor:
        """[term, batch] of 2 Re <second|word|first>. On a shard, they are partial sums."""
        return self._overlaps(self._worker.backend, pairs)

    def by_words(self, overlaps: torch.Tensor) -> np.ndarray:
        """[..., term, batch] → [..., batch, word] on the host."""
        return to_host(overlaps).astype(float).swapaxes(-1, -2)[..., self._order]

    def _overlaps(self, backend: Backend, pairs: torch.Tensor) -> torch.Tensor:
        values = [
            backend.observe_terms(stage.crossed, signs, pairs.flatten(1))
            for stage, signs in zip(self._visit(pairs), self._signs, strict=True)
            if len(stage.terms)
        ]
        return torch.cat(values) if values[1:] else values[0]

    def _visit(self, *states: torch.Tensor) -> Iterator[_Stage]:
        """Yields each stage while the states are remapped for it, and then restores them."""
        for stage in self._stages:
            move(self._worker, stage.remapping.forward, *states)
            yield stage
        for stage in reversed(self._stages):
            move(self._worker, stage.remapping.reverse, *states)


def move(worker: Worker, steps: Sequence[UnitaryStep], *states: torch.Tensor) -> None:
    """Runs the steps of a remapping."""
    for step in steps:
        for rows in (state.view(-1, state.shape[-1]) for state in states):
            if isinstance(step, ExchangeStep):
                worker.exchange(rows, step.local_bits, step.slab_bits)
            else:
                assert isinstance(step, Sweep)
                parameters = _NO_INPUTS.parameters(worker.backend, step.rotations)
                worker.backend.apply(step, parameters, rows)


@cached_plans(256)
def _stages_of(words: PauliWords, frame: Frame, parts: int, size: int) -> list[_Stage]:
    """Back ends keep the tables of a sum for one size of state, so each size has its own sums."""
    bits = bits_of(parts * size)
    return [
        _Stage(
            remapping,
            replace(terms, bits=bits, slabs=()),
            replace(terms, bits=bits, slabs=(), flips=terms.flips | size),
        )
        for remapping, terms in readout_plan((words,), frame, WHOLE).stages
    ]


def sliced(sums: Coefficients, start: int, count: int = 1) -> Coefficients:
    return tuple(table[start : start + count] for table in sums)
