"""What a step of a program is given going forward, and going backward."""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from inspan.quantum.statevector.inputs import StepInputs
from inspan.quantum.statevector.worker import Worker


class ForwardPass(NamedTuple):
    worker: Worker
    numbers: StepInputs
    state: torch.Tensor  # [batch, index]
    reversible: bool = False  # whether a backward pass may follow


class StrengthSums:
    """The derivatives [row, batch] by each strength of a channel, or amplitude of an evolution."""

    def __init__(self) -> None:
        self.finite: dict[int, Any] = defaultdict(float)
        # The factors of infinite slopes, each stacked on the size of its rounding errors.
        self.infinite: dict[int, Any] = defaultdict(float)

    def add_to(self, angles: np.ndarray, worker: Worker) -> None:
        """An infinite slope counts unless the results do not depend on what it changes."""
        if self.finite:
            angles[list(self.finite)] += worker.total(np.array(list(self.finite.values())))
        if self.infinite:
            factors, errors = worker.total(np.stack(list(self.infinite.values()), axis=1))
            infinities = np.where(np.abs(factors) > errors, np.copysign(np.inf, factors), 0)
            angles[list(self.infinite)] += infinities


@dataclass
class BackwardPass:
    worker: Worker
    state: torch.Tensor  # [batch, index]
    adjoints: torch.Tensor  # [Jacobian row, batch, index]
    overlaps: torch.Tensor  # [overlap, row, batch] of the steps that are yet to be undone
    arrays: dict[int, np.ndarray] = field(default_factory=dict)  # the gradients of arrays
    strengths: StrengthSums = field(default_factory=StrengthSums)

    def add_array(self, position: int, gradient: np.ndarray) -> None:
        self.arrays[position] = self.arrays.get(position, 0) + gradient

    def take_overlaps(self, count: int) -> torch.Tensor:
        """Where the last of those steps writes its own."""
        self.overlaps, own = self.overlaps.split_with_sizes([len(self.overlaps) - count, count])
        return own


class AppliedStep(ABC):
    @property
    def saved_bytes(self) -> int:
        """The device memory that it holds for its backward pass."""
        return 0

    @property
    def condition_number(self) -> float:
        """An upper bound on how much undoing it amplifies rounding errors."""
        return 1.0

    @abstractmethod
    def backward(self, run: BackwardPass) -> None: ...
