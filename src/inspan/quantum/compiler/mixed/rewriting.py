"""Rewrites of a mixed circuit's gates before they are lowered. None depends on their numbers."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from inspan.quantum.compiler.frame import is_linear
from inspan.quantum.ir.channels import CHANNELS, pauli_errors
from inspan.quantum.ir.circuit import (
    DRAW,
    MEASURE,
    POSTSELECT,
    PREPARE,
    PREPARE_DENSITY,
    Circuit,
    Gate,
)
from inspan.quantum.ir.composites import with_a_wire
from inspan.quantum.ir.measurements import Wires

# No back end pads the density matrix of a half this wide.
MIN_HALF_WIRES = 4
# A narrower matrix takes less time than the launches that its halves would add.
MIN_HALVED_WIRES = 9
PREPARATIONS = frozenset({PREPARE, PREPARE_DENSITY})
# These depend on the whole state, so no gate moves past them.
_BARRIERS = frozenset({POSTSELECT, MEASURE, DRAW})
_ON_BOTH_SIDES = CHANNELS | PREPARATIONS | {POSTSELECT, MEASURE}


class Cut(NamedTuple):
    """Two sets of wires, with the first gates, which keep the state a product over them."""

    wires: tuple[Wires, Wires]  # the smaller set first
    gates: tuple[list[Gate], list[Gate]]
    rest: list[Gate]

    @property
    def work(self) -> int:
        """The amplitudes that its gates go through."""
        widths = *map(len, self.wires), sum(map(len, self.wires))
        parts = zip((*self.gates, self.rest), widths, strict=True)
        return sum(sum(not is_linear(gate) for gate in own) << 2 * width for own, width in parts)

    def circuits(self, angle_count: int) -> Iterator[Circuit]:
        for wires, gates in zip(self.wires, self.gates, strict=True):
            places = {wire: place for place, wire in enumerate(wires)}
            moved = tuple(_moved(gate, places) for gate in gates)
            yield Circuit(len(wires), angle_count, moved, mixed=True)


def without_global_phases(gates: Iterable[Gate]) -> list[Gate]:
    return [with_a_wire(gate) for gate in gates if gate.name != "GlobalPhase" or gate.controls]


def split_trailing(gates: Sequence[Gate]) -> tuple[list[Gate], tuple[Gate, ...]]:
    """Takes out the fixed Pauli channels that only their like, X, CNOT and SWAP follow.

    In the Heisenberg picture, each just scales a Pauli word. The second part has those channels,
    among the linear gates that the words meet on their way back, with the last first.
    """
    kept, trailing, blocked = list[Gate](), list[Gate](), set[int]()
    for position in reversed(range(len(gates))):
        if (gate := gates[position]).name in _BARRIERS:
            kept += reversed(gates[: position + 1])
            break
        is_fixed = not (gate.controls or gate.trainable or gate.conditional)
        scales = is_fixed and bool(pauli_errors(gate))
        if (scales or is_linear(gate)) and blocked.isdisjoint(_touched(gate)):
            trailing.append(gate)
            if scales:
                continue
        else:
            blocked.update(_touched(gate))
        kept.append(gate)
    return kept[::-1], tuple(trailing) if len(kept) < len(gates) else ()


def has_halves(wire_count: int, shard_bits: int) -> bool:
    """Every shard repeats the halves' work, so they must be much smaller than a shard."""
    return wire_count >= MIN_HALVED_WIRES and shard_bits <= MIN_HALF_WIRES


def best_cut(gates: Sequence[Gate], wire_count: int) -> Cut | None:
    """The cut between two ranges of wires that leaves the least work."""
    wires, cuts = tuple(range(wire_count)), []
    for size in range(MIN_HALF_WIRES, wire_count // 2 + 1):
        cuts += [_cut(gates, wires[-size:], wires[:-size]), _cut(gates, wires[:size], wires[size:])]
    if (
        gates and gates[0].name in PREPARATIONS
    ):  # It sets the initial state, so a half must take it.
        cuts = [cut for cut in cuts if gates[0] not in cut.rest[:1]]
    return min(cuts, key=lambda cut: cut.work, default=None)


def layered(gates: Sequence[Gate], wire_count: int) -> list[Gate]:
    """Reorders gates into the fewest layers, which have in turn no channels and only channels.

    Linear gates go anywhere. Each layer takes its own passes, and may need a checkpoint.
    """
    reached, layers = [0] * wire_count, []
    for gate in gates:
        wires = range(wire_count) if gate.name in _BARRIERS else _touched(gate)
        layer = max(reached[wire] for wire in wires)
        if not (is_linear(gate) or gate.name in _BARRIERS):
            layer += layer % 2 != (gate.name in CHANNELS)
        for wire in wires:
            reached[wire] = layer
        layers.append(layer)
    return [gates[at] for at in sorted(range(len(gates)), key=layers.__getitem__)]


def doubled(gates: Iterable[Gate], wire_count: int) -> Iterator[Gate]:
    """Wire w is a bit of the row, and wire `wire_count` + w the same bit of the column."""
    columns = {wire: wire_count + wire for wire in range(wire_count)}
    for gate in gates:
        mirror = _moved(gate, columns)
        if gate.name in _ON_BOTH_SIDES:
            controls = gate.controls + mirror.controls
            yield gate._replace(wires=gate.wires + mirror.wires, controls=controls)
        elif gate.name == DRAW:
            yield gate
        else:
            yield from (gate, mirror._replace(conjugate=True))


def _cut(gates: Sequence[Gate], smaller: Wires, larger: Wires) -> Cut:
    cut, apart = Cut((smaller, larger), ([], []), []), (set(smaller), set(larger))
    for position, gate in enumerate(gates):
        if gate.name in _BARRIERS or gate.conditional or not any(apart):
            cut.rest.extend(gates[position:])
            break
        wires = _touched(gate)
        for own, still_apart in zip(cut.gates, apart, strict=True):
            if still_apart.issuperset(wires):
                own.append(gate)
                break
        else:
            cut.rest.append(gate)
            for still_apart in apart:
                still_apart.difference_update(wires)
    return cut


def _touched(gate: Gate) -> Wires:
    return (*gate.wires, *(wire for wire, _ in gate.controls))


def _moved(gate: Gate, places: dict[int, int]) -> Gate:
    controls = tuple((places[wire], value) for wire, value in gate.controls)
    return gate._replace(wires=tuple(map(places.__getitem__, gate.wires)), controls=controls)
