"""The live wires of a circuit on one device, and the batch of gates that a step makes of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from inspan.fhe.circuits.operands import Encrypted, Operand
from inspan.fhe.circuits.plan import Action, Plan, Step
from inspan.fhe.parameters import EIGHTH, Parameters
from inspan.fhe.scheme.encryption import trivial_bits
from inspan.fhe.scheme.identity import Identity
from inspan.fhe.scheme.lwe_list import LweList, allocate


class Wires:
    """The live wires of a chunk. Wire w of element e is at index w × elements + e.

    The ciphertexts of zero are at the end of the same list, so that one gather reads both.
    """

    def __init__(
        self, identity: Identity, wires: int, size: int, zeros: LweList, device: torch.device
    ) -> None:
        self._identity = identity
        shard = allocate(identity.parameters, wires * size + len(zeros), device)
        self._lwe_list, self._elements = LweList(identity, [shard]), size
        places = np.arange(len(zeros))
        self._lwe_list.write(wires * size + places, zeros, places)
        self._first_zero = wires * size

    def load(self, plan: Plan, inputs: Sequence[tuple[Operand, np.ndarray]]) -> None:
        """Fills the input wires. Each operand comes with its input bits, as [bit, element]."""
        self._elements = inputs[0][1].shape[1]
        self._store_plain(np.zeros(1, int), np.zeros((1, self._elements), bool))
        ends = np.cumsum([len(array) for _, array in inputs])
        for (operand, array), wires in zip(inputs, np.split(plan.inputs, ends[:-1]), strict=True):
            read = wires > 0
            if isinstance(operand, Encrypted):
                # In their stored order, ciphertexts reach a GPU without a gather on the host.
                targets = self._indices(wires[read]).reshape(-1, self._elements)
                self._lwe_list.write(targets.T.ravel(), operand.lwe_list, array[read].T.ravel())
            else:
                self._store_plain(wires[read], array[read])

    def level(self, step: Step) -> "Level":
        parameters = self._identity.parameters
        return Level(parameters, step, self._lwe_list, self._elements, self._first_zero)

    def store(self, wires: np.ndarray, results: LweList) -> None:
        self._lwe_list.write(self._indices(wires), results, np.arange(len(results)))

    def _store_plain(self, wires: np.ndarray, bits: np.ndarray) -> None:
        self._lwe_list.write(
            self._indices(wires), trivial_bits(self._identity.parameters), bits.ravel().astype(int)
        )

    def _indices(self, wires: np.ndarray) -> np.ndarray:
        return np.ravel(wires[:, None] * self._elements + np.arange(self._elements))


class Level(NamedTuple):
    """One step of a plan as a `Batch`, in which gate g of element e is g × elements + e."""

    parameters: Parameters
    step: Step
    wires: LweList
    elements: int
    first_zero: int  # its index in `wires`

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
        # Each source and the zero are gathered and then weighted.
        return 7 if self.step.action is Action.SELECT else 2 * self.step.sources.shape[1] + 3

    def reads(self, share: slice) -> tuple[()]:
        return ()  # no member is given a level whose wires are on another GPU

    def reading(self, nearest: object) -> "Level":
        return self

    def sums(self, chunk: slice, device: torch.device) -> Tensor:
        gates, elements = np.divmod(np.arange(chunk.start, chunk.stop), self.elements)
        if self.step.action is Action.SELECT:
            return self._selected(gates, elements, device)[None]
        # All terms form one flat list, so wide sums take no more launches than narrow ones.
        step = self.step
        owners, places = np.nonzero(step.weights[gates])
        terms, tagged = (gates[owners], places), np.flatnonzero(tags := step.tags[gates])
        indices = step.sources[terms] * self.elements + elements[owners]
        indices = np.concatenate([indices, self.first_zero + tags[tagged] - 1])
        parts = (
            owners,
            tagged,
            step.weights[terms],
            np.ones_like(tagged),
            step.eighths[gates] * EIGHTH,
        )
        table = torch.from_numpy(np.concatenate(parts, dtype=np.int32)).to(device)
        targets, weights, constants = table.split([len(indices), len(indices), len(gates)])
        total: Tensor = constants.new_zeros((len(gates), self.parameters.lwe_size))
        total[:, -1] = constants
        if len(indices):
            total.index_add_(0, targets, self.wires.read(indices, device) * weights[:, None])
        return total[None]

    def _selected(self, gates: np.ndarray, elements: np.ndarray, device: torch.device) -> Tensor:
        indices = self.step.sources[gates].T * self.elements + elements
        signs = torch.from_numpy(self.step.weights[gates].T.copy()).to(device)
        pairs = zip(indices, signs, strict=True)
        condition, a, b = (self.wires.read(source, device) * w[:, None] for source, w in pairs)
        return torch.where(condition[:, -1:] > 0, a, b)
