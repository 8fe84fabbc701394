"""The trace, which takes the evaluator's place and records what it is asked to compute."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from inspan.fhe.arrays import storage
from inspan.fhe.arrays.bits_and_integers import EncryptedBits
from inspan.fhe.arrays.storage import SignalList
from inspan.fhe.arrays.tracing.calls import SOURCE_SHIFT, Call, Slots, leading_sizes, summary_of
from inspan.fhe.arrays.tracing.staging import MAX_UNROLLED
from inspan.fhe.circuits.compiler import CircuitGenerator
from inspan.fhe.circuits.netlist import FALSE, TRUE
from inspan.fhe.circuits.operands import Encrypted, Operand, Plain, batch_shape
from inspan.fhe.circuits.operations import BooleanGate, Operation
from inspan.fhe.circuits.stage import check_size
from inspan.fhe.scheme.identity import Identity
from inspan.fhe.scheme.lwe_list import LweList
from inspan.fhe.scheme.plaintext import as_bits


class Trace:
    def __init__(self, name: str) -> None:
        self.name = name
        self.identity: Identity | None = None  # until it meets an encrypted value
        self.calls: list[Call] = []
        self.lists: dict[int, LweList] = {}  # the ciphertexts that it reads, by source
        self._sources: dict[LweList, int] = {}
        self._gates = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        outer, storage.active.trace = storage.active.trace, self
        try:
            yield
        finally:
            storage.active.trace = outer

    def admit(self, identity: Identity) -> "Trace":
        """Checks that all values belong to one key."""
        self.identity = (self.identity or identity).merged(identity, "the other bits")
        return self

    def signals(self, lwe_list: LweList, indices: np.ndarray) -> np.ndarray:
        self.admit(lwe_list.identity)
        if isinstance(lwe_list, SignalList):
            return lwe_list.signals(indices)
        source = self._sources.setdefault(lwe_list, self._next_source())
        self.lists[source] = lwe_list
        return np.asarray(indices + np.int64(source << SOURCE_SHIFT))

    def _apply(self, gate: str, *operands: Any) -> EncryptedBits:
        bits = [
            each._as_operand()
            if isinstance(each, EncryptedBits)
            else Plain(as_bits(each)[..., None])
            for each in operands
        ]
        (lwe_list,), shape = self._compute(BooleanGate(gate), bits, [1], gate)
        return EncryptedBits._of(lwe_list, shape)

    def _compute(
        self,
        generator: CircuitGenerator,
        operands: Sequence[Operand],
        widths: Sequence[int],
        what: str,
    ) -> tuple[list[LweList], tuple[int, ...]]:
        shape = batch_shape(operands, what)
        given = [
            self.signals(*each) if isinstance(each, Encrypted) else each.array.astype(np.int64)
            for each in operands
        ]
        assert self.identity, "an encrypted operand or an evaluator has given it"
        count, sizes = math.prod(shape), [each.shape[-1] for each in given]
        storage.require_capacity(self.identity, count * (sum(sizes) + sum(widths)))
        outputs = np.empty((0, sum(widths)), np.int64)
        if count:
            spread = (np.broadcast_to(each, (*shape, each.shape[-1])) for each in given)
            flat = [each.reshape(count, -1) for each in spread]
            outputs = self._record(generator, flat, shape, sum(widths))
        parts = np.split(outputs, np.cumsum(widths)[:-1], 1)
        return [SignalList(self.identity, each.flatten()) for each in parts], shape

    def _record(
        self,
        generator: CircuitGenerator,
        operands: list[np.ndarray],
        shape: tuple[int, ...],
        width: int,
    ) -> np.ndarray:
        """Returns [element, bit] of the outputs' signals."""
        count = math.prod(shape)
        slots = Slots(count)
        words = tuple(tuple(map(slots.of_input, each.T)) for each in operands)
        summary = summary_of(generator, words, slots.public, width)
        if not summary.results:
            columns = {bit: np.full(count, bit) for bit in (FALSE, TRUE)} | slots.inputs
            return np.stack([columns[slot] for slot in summary.outputs.tolist()], 1)
        call = Call(self._next_source(), generator, operands, shape, summary, count)
        if isinstance(generator, Operation) and generator.name == "*":
            call = _with_factors_folded(call)
        self._gates += call.gates(call.lanes)
        check_size(self._gates, self.name)
        self.calls.append(call)
        return call.outputs(count)

    def _next_source(self) -> int:
        return 1 + len(self.calls) + len(self.lists)


def _with_factors_folded(call: Call) -> Call:
    """Unrolls the axes along which a plain factor varies, since a constant one is far cheaper."""
    plain = [each for each in call.operands if each.max() <= TRUE]
    for lanes in leading_sizes(call.shape):
        if call.gates(lanes) > MAX_UNROLLED:
            break
        if all((rows == rows[0]).all() for rows in (each.reshape(lanes, -1) for each in plain)):
            return call._replace(lanes=lanes)
    return call
