"""The blocks that back ends apply, and the sweeps that they come in.

A sweep's parameters are a row of reals for each batch element: the 2 × 2 matrix of each pair block
(real and imaginary parts, by rows), then a phase for each term, in units of π. Its overlaps are a
row of reals too: the four of each pair block (see rotations.py), then one for each term.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from inspan.quantum.compiler.rotations import OVERLAPS_PER_RUN, AngleMap, Products, Runs
from inspan.quantum.ir.circuit import Numbers

PARAMETERS_PER_PAIR = 8
MAX_TERMS_PER_BLOCK = 256


class PairBlock(NamedTuple):
    """A 2 × 2 matrix on amplitudes i and i ^ flip, for each index i that all masks read as 0.

    The flip changes what the first mask reads, and none of the others: they are conditions.
    """

    flip: int
    masks: tuple[int, ...]
    trainable: bool
    parameter: int  # where its matrix begins
    overlap: int  # where its overlaps begin


class PhaseBlock(NamedTuple):
    """Multiplies amplitude i by exp(iπ Σ ±phase), with a minus where a term's mask reads 1.

    A term's overlap is Σ ±Im conj(λ) ψ.
    """

    masks: tuple[int, ...]
    trainable: bool
    parameter: int
    overlap: int

    @property
    def flip(self) -> int:
        return 0


Block = PairBlock | PhaseBlock


@dataclass(frozen=True, eq=False)
class Sweep:
    bits: int
    blocks: tuple[Block, ...]
    runs: Runs  # of the pair blocks
    terms: AngleMap  # each term is exp(∓iθ/2)

    @property
    def trainable(self) -> bool:
        return any(block.trainable for block in self.blocks)

    @property
    def overlap_count(self) -> int:
        return OVERLAPS_PER_RUN * self.runs.count + len(self.terms)

    def bind(self, numbers: Numbers) -> "BoundSweep":
        products = self.runs.multiply(numbers)
        phases = self.terms(numbers) / (-2 * np.pi)
        with np.errstate(invalid="ignore"):
            phases -= 2 * np.rint(phases / 2)  # small phases keep their sum precise
        matrices = np.ascontiguousarray(products.matrices.swapaxes(0, 1))
        split = PARAMETERS_PER_PAIR * self.runs.count
        width = split + len(phases)
        # An even width keeps every batch element's matrices aligned as complex numbers.
        parameters = np.zeros((max(len(matrices), phases.shape[1]), width + width % 2))
        parameters[:, :split] = matrices.reshape(len(matrices), split // 2).view(float)
        parameters[:, split:width] = phases.T
        return BoundSweep(self, products, parameters)


class BoundSweep(NamedTuple):
    sweep: Sweep
    products: Products
    parameters: np.ndarray  # [batch or 1, parameter]

    def pull_back(self, overlaps: np.ndarray, angles: np.ndarray) -> None:
        """Adds to the gradient `angles` what `overlaps` [row, batch, overlap] imply."""
        runs = self.sweep.runs
        split = OVERLAPS_PER_RUN * runs.count
        of_pairs = overlaps[..., :split].reshape(*overlaps.shape[:2], runs.count, OVERLAPS_PER_RUN)
        runs.pull_back(self.products, of_pairs, angles)
        self.sweep.terms.pull_back(overlaps[..., split:].transpose(2, 0, 1), angles)
