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

    def level(self, step: Step) -> "Level":
        return Level(self._identity.parameters, step, self._lwe_list, self._elements)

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

    def reads(self, share: slice) -> tuple[()]:
        return ()  # no member is given a level whose wires are on another GPU

    def reading(self, nearest: object) -> "Level":
        return self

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
