"""A finished trace: running it, counting its cost, and writing it as one Bristol circuit."""

from collections.abc import Sequence

import numpy as np

from inspan.fhe.arrays.context import current_evaluator
from inspan.fhe.arrays.storage import joined
from inspan.fhe.arrays.tracing.calls import SOURCE_SHIFT
from inspan.fhe.arrays.tracing.staging import (
    Batch,
    Needs,
    batch_of,
    batches_of,
    by_source,
    live_calls,
    sources_of,
)
from inspan.fhe.arrays.tracing.trace import Trace
from inspan.fhe.circuits import export
from inspan.fhe.circuits.bristol import BristolNetlist
from inspan.fhe.circuits.compiler import plan_of
from inspan.fhe.circuits.netlist import FALSE, TRUE, Netlist
from inspan.fhe.circuits.operands import Encrypted, Operand, Plain, signature_of
from inspan.fhe.circuits.plan import Cost
from inspan.fhe.circuits.stage import check_size
from inspan.fhe.scheme.capacity import require_capacity
from inspan.fhe.scheme.encryption import trivial_bits
from inspan.fhe.scheme.identity import Identity
from inspan.fhe.scheme.lwe_list import LweList


class Program:
    """Computes `results`, which are flat arrays of signals."""

    def __init__(self, trace: Trace, results: Sequence[np.ndarray]) -> None:
        assert trace.identity, "its results are encrypted"
        self._trace, self._identity, self._results = trace, trace.identity, results
        self._outputs = np.concatenate(results)

    def run(self) -> list[LweList]:
        batches, name = batches_of(self._trace.calls, self._outputs), self._trace.name
        for signals in self._outputs, *(batch.outputs for batch in batches):
            require_capacity(self._identity.parameters, signals.size)
        store = _Store(self._identity, self._trace.lists)
        reads = [*(batch.secret for batch in batches), self._outputs]
        last_reads = {source: at for at, each in enumerate(reads) for source in sources_of(each)}
        for number, batch in enumerate(batches):
            (outputs,), _ = current_evaluator(name)._compute(
                batch.stage,
                _operands(batch, store.find(batch.secret)),
                batch.outputs.shape[1:],
                name,
            )
            store.add(batch.outputs, outputs)
            store.keep({source for source, at in last_reads.items() if at > number})
        return [lwe_list.gather(indices) for lwe_list, indices in map(store.find, self._results)]

    def cost(self) -> Cost:
        bootstraps = depth = 0
        for batch in batches_of(self._trace.calls, self._outputs):
            operands = _operands(batch, Encrypted(LweList(self._identity, []), batch.secret))
            cost = plan_of(
                batch.stage, signature_of(operands), self._identity.parameters, False
            ).cost
            bootstraps += cost.bootstraps * len(batch.outputs)
            depth += cost.depth
        return Cost(bootstraps, depth)

    def as_bristol(self, inputs: Sequence[np.ndarray]) -> BristolNetlist:
        """Unrolls every axis. `inputs` are the signals of each of the circuit's inputs."""
        name, calls = self._trace.name, live_calls(self._trace.calls, self._outputs)
        check_size(sum(call.gates(1) for call in calls), f"As one circuit, {name}")
        known = sources_of(np.concatenate([[FALSE], *inputs])) | {call.source for call in calls}
        reads = (self._outputs, *(each for call in calls for each in call.operands))
        if not all(sources_of(each) <= known for each in reads):
            raise TypeError(
                f"{name} reads an encrypted array that is not among its arguments. A circuit file "
                "holds no ciphertexts, so pass it as one."
            )
        netlist = Netlist()
        literals = {FALSE: FALSE, TRUE: TRUE}
        literals |= {signal: netlist.input() for signal in np.concatenate(inputs).tolist()}
        if calls:
            needs = Needs(calls)
            needs.add(self._outputs)
            stage, public, secret, outputs = batch_of(calls, 1, needs)
            words = [[literals[each] for each in part[0].tolist()] for part in (public, secret)]
            literals.update(
                zip(outputs[0].tolist(), stage.build(netlist, words, False), strict=True)
            )
        results = [[literals[signal] for signal in each.tolist()] for each in self._results]
        return export.from_netlist(netlist, tuple(map(len, inputs)), results)


def _operands(batch: Batch, secret: Encrypted) -> list[Operand]:
    public = Plain(batch.public == TRUE)
    return [public, secret] if batch.secret.size else [public]


class _Store:
    """The ciphertexts of the signals that are still to be read."""

    def __init__(self, identity: Identity, lists: dict[int, LweList]) -> None:
        self._identity = identity
        self._lists = {FALSE >> SOURCE_SHIFT: trivial_bits(identity.parameters)} | lists
        # For a call, whose list is its whole stage's: the index there of each of its signals.
        self._indices: dict[int, np.ndarray] = {}

    def add(self, signals: np.ndarray, lwe_list: LweList) -> None:
        self._identity = self._identity.merged(lwe_list.identity, "the other bits")
        for source, positions, places in by_source(signals):
            self._lists[source], self._indices[source] = lwe_list, np.empty(places.max() + 1, int)
            self._indices[source][places] = positions

    def keep(self, sources: set[int]) -> None:
        self._lists = {source: each for source, each in self._lists.items() if source in sources}

    def find(self, signals: np.ndarray) -> Encrypted:
        indices, end = np.empty(signals.size, np.int64), 0
        starts: dict[LweList, int] = {}
        for source, positions, places in by_source(signals):
            if (lwe_list := self._lists[source]) not in starts:
                starts[lwe_list], end = end, end + len(lwe_list)
            own = self._indices[source][places] if source in self._indices else places
            indices[positions] = starts[lwe_list] + own
        return Encrypted(joined(self._identity, list(starts)), indices.reshape(signals.shape))
