"""The bases in which a tape with shots is sampled. Each takes one draw from the same state."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
from pennylane.operation import Operator
from pennylane.ops import Adjoint

from inspan.quantum.ir.circuit import DRAW, Gate
from inspan.quantum.ir.measurements import Shadow, Wires
from inspan.quantum.plugin.convert.native import to_native
from inspan.quantum.plugin.convert.operations import OperationReader

# The gate that rotates a Pauli letter, given as its x and z bits, to Z.
_TO_Z = {(1, 0): "Hadamard", (1, 1): "SX"}


class Bases:
    """Assigns measurements to draws. Words that commute qubit-wise share one."""

    def __init__(self, positions: Mapping[Hashable, int]) -> None:
        self.positions = positions
        self.shadows: list[Shadow] = []
        self._words = np.zeros((2, 0), np.int64)  # x and z of each draw
        self._gates: dict[int, Sequence[Operator]] = {}

    def for_word(self, x: int, z: int) -> int:
        xs, zs = self._words
        fits = ((xs ^ x) | (zs ^ z)) & (xs | zs) & (x | z) == 0
        fits[list(self._gates)] = False
        draw = int(fits.argmax()) if fits.any() else self._new_draw()
        self._words[:, draw] |= (x, z)
        return draw

    def for_wires(self, wires: Iterable[Hashable], gates: Sequence[Operator] = ()) -> int:
        """The computational basis of `wires`, after `gates`."""
        z = sum(1 << self.positions[label] for label in set(wires))
        return self._unshared(z, gates) if gates else self.for_word(0, z)

    def for_shadow(self, wires: Wires, recipes: np.ndarray) -> int:
        """The engine rotates the wires for each shot, from the computational basis."""
        draw = self._unshared(sum(1 << wire for wire in wires), ())
        self.shadows.append(Shadow(draw, wires, recipes))
        return draw

    def add_draws(self, reader: OperationReader) -> None:
        """Appends the draws, rotating from each basis straight to the next."""
        rotated: dict[int, str | None] = {}
        undo: list[Operator] = []
        for draw, (x, z) in enumerate(self._words.T.tolist()):
            for op in undo:
                reader.read(op)
            for wire in (wire for wire in self.positions.values() if (x | z) >> wire & 1):
                old, new = rotated.get(wire), _TO_Z.get((x >> wire & 1, z >> wire & 1))
                for name, inverse in ((old, True), (new, False)) if old != new else ():
                    if name:
                        reader.add(Gate(name, (wire,), inverse=inverse))
                rotated[wire] = new
            parts = [p for op in self._gates.get(draw, ()) for p in to_native(op, False, True)]
            for op in parts:
                reader.read(op)
            reader.add(Gate(DRAW, ()))
            undo = [Adjoint(op) for op in reversed(parts)]

    def _unshared(self, z: int, gates: Sequence[Operator]) -> int:
        draw = self._new_draw()
        self._words[1, draw], self._gates[draw] = z, gates
        return draw

    def _new_draw(self) -> int:
        self._words = np.pad(self._words, ((0, 0), (0, 1)))
        return int(self._words.shape[1] - 1)
