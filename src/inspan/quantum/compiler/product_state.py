"""The initial product state of a program, and its gradient.

Most circuits begin with a layer of one-qubit gates. Their result is a Kronecker product, which the
host builds as two halves and the device multiplies out in one pass. Going backward, the device
contracts the adjoint state with each half, and the host does the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from inspan.quantum.compiler.frame import Shard
from inspan.quantum.compiler.rotations import Runs, overlaps_of
from inspan.quantum.ir.circuit import Gate, Gradients, Inputs
from inspan.quantum.ir.gf2 import bits_of


@dataclass(frozen=True)
class InitialState:
    prepared: Gate | None  # given amplitudes, on the top bits
    runs: Runs  # one for each other wire, from the top bit down
    trainable: bool
    shard: Shard


class ProductState:
    """Amplitude i × len(lower) + j of a batch element's shard is upper[i] × lower[j]."""

    def __init__(self, initial: InitialState, inputs: Inputs) -> None:
        self._initial = initial
        self._products = initial.runs.multiply(inputs)
        factors = list(self._products.matrices[..., 0])
        if initial.prepared:
            factors.insert(0, inputs.arrays[initial.prepared.inputs[0]])
        bits = sum(bits_of(factor.shape[1]) for factor in factors)
        # Kernels vectorise along `lower`, so a StatePrep of all wires goes there.
        split = len(factors) - max(min(initial.runs.count, (bits + 1) // 2), 1)
        self._halves = _Kronecker(factors[:split]), _Kronecker(factors[split:])
        whole = [half.product for half in self._halves]
        self._cut = 0 if split else 1  # the half that has the top bits
        size = whole[self._cut].shape[1] >> initial.shard.bits
        self._own = slice(size * initial.shard.rank, size * (initial.shard.rank + 1))
        whole[self._cut] = whole[self._cut][:, self._own]
        self.upper, self.lower = whole

    def pull_back(self, upper: np.ndarray, lower: np.ndarray, gradients: Gradients) -> None:
        """`upper` [row, batch, i] is Σ_j conj(λ_ij) × self.lower[j]; `lower` is the converse."""
        weights = [upper, lower]
        if self._initial.shard.bits:
            size = self._halves[self._cut].product.shape[1]
            margins = (0, 0), (0, 0), (self._own.start, size - self._own.stop)
            weights[self._cut] = np.pad(weights[self._cut], margins)
        sums = self._halves[0].pull_back(weights[0]) + self._halves[1].pull_back(weights[1])
        if prepared := self._initial.prepared:
            of_amplitudes = 2 * sums.pop(0)
            if prepared.trainable:
                gradients.arrays[prepared.inputs[0]] = of_amplitudes
        if sums:
            columns = self._products.matrices[..., 0].swapaxes(0, 1)
            overlaps = overlaps_of(np.stack(sums, axis=2)[..., None] * columns[..., None, :])
            self._initial.runs.pull_back(self._products, overlaps, gradients.angles)


class _Kronecker:
    """The product of vectors [batch or 1, size], the most significant first."""

    def __init__(self, factors: Sequence[np.ndarray]) -> None:
        self._factors = factors
        self._tails: list[np.ndarray] = []  # for each factor, the product of those after it
        self.product = np.ones((1, 1), complex)
        for factor in reversed(factors):
            self._tails.insert(0, self.product)
            is_last = len(self._tails) == 1
            outer = factor if is_last else factor[:, :, None] * self.product[:, None, :]
            self.product = outer.reshape(len(outer), -1)

    def pull_back(self, weights: np.ndarray) -> list[np.ndarray]:
        """For each factor, `weights` [row, batch, index] contracted with all the others."""
        sums = []
        for factor, tail in zip(self._factors, self._tails, strict=True):
            weights = weights.reshape(*weights.shape[:2], factor.shape[1], -1)
            sums.append(np.einsum("...at,...t->...a", weights, tail))
            weights = np.einsum("...at,...a->...t", weights, factor)
        return sums
