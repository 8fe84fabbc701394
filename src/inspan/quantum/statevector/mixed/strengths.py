"""The derivatives by the strengths of a step's channels.

That of a run M is 2 Re <λ|dM M⁻¹|ρ>, with both states taken after the step, since M commutes with
the runs after it. So one sweep of overlaps serves all runs. Where M is close to singular, the step
runs again for each strength, with dM in the place of M.
"""

import numpy as np
import torch

from inspan.quantum.backends.indexing import real_overlaps, tensor_like, to_host
from inspan.quantum.compiler.mixed.channels import ChannelStep
from inspan.quantum.compiler.rotations import OVERLAPS_PER_RUN
from inspan.quantum.statevector.passes import BackwardPass

_MIN_DETERMINANT = 0.1  # An inverse then amplifies rounding errors by about a digit at most.
_NOISE = 64  # Overlaps below this many rounding errors are taken as 0.


def add_strength_derivatives(step: ChannelStep, strengths: np.ndarray, run: BackwardPass) -> None:
    """`run` has ρ from before the step, and λ from after it. Both stay as they are."""
    backend, matrices = run.worker.backend, step.matrices(strengths)
    image = backend.empty(tuple(run.state.shape))

    def apply(own: np.ndarray) -> None:
        backend.copy(run.state, image)
        backend.apply_channels(step.sweep, tensor_like(image, own).flatten(1), image)

    def value_with(number: int, replacement: np.ndarray | int) -> np.ndarray:
        replaced = matrices.copy()
        replaced[:, number] = replacement
        apply(replaced)
        return np.array([2 * to_host(real_overlaps(each, image)) for each in run.adjoints])

    apply(matrices)
    trained = [number for number, each in enumerate(step.runs) if each.trainable]
    for number, overlaps in zip(trained, _overlaps(step, run, image), strict=True):
        slopes, own = step.slopes(number, strengths), matrices[:, number]
        with np.errstate(invalid="ignore"):
            is_invertible = np.abs(np.linalg.det(own)).min() >= _MIN_DETERMINANT
        if is_invertible:
            for row, slope, _ in slopes:
                products = slope @ np.linalg.inv(own) * overlaps
                run.strengths.finite[row] += 2 * products.sum(axis=(-3, -2, -1))
            continue
        # Where its controls do not hold, any matrix leaves ρ as it is.
        outside = value_with(number, 0) if step.runs[number].gates[0].controls else 0
        for row, finite, infinite in slopes:
            run.strengths.finite[row] += value_with(number, finite) - outside
            if infinite.any():
                factor = value_with(number, infinite) - outside
                run.strengths.infinite[row] += np.stack([factor, _rounding_errors(run.adjoints)])


def _rounding_errors(adjoints: torch.Tensor) -> np.ndarray:
    """[row, batch] of overlaps with ρ. They grow with λ, as it does with the cotangents."""
    lowest, highest = torch.view_as_real(adjoints).flatten(2).aminmax(dim=2)
    return to_host(_NOISE * torch.finfo(adjoints.dtype).eps * torch.maximum(-lowest, highest))


def _overlaps(step: ChannelStep, run: BackwardPass, state: torch.Tensor) -> np.ndarray:
    """Re Σ conj(λ_a) ρ_b over the pairs of each trainable run, as [run, row, batch, parity, a, b].

    Undoing the identity gives the overlaps of rotations.py. Three of those are imaginary parts,
    which become real ones for -iλ. The fourth matters only where a block is not symmetric.
    """
    backend, identity = run.worker.backend, tensor_like(state, np.eye(2, dtype=complex))
    parameters = torch.view_as_real(identity).view(1, -1)

    def measured() -> np.ndarray:
        sums = backend.numbers((step.probe.overlap_count, *run.adjoints.shape[:2]))
        backend.undo(step.probe, parameters, state, run.adjoints, sums)
        return (
            to_host(sums).reshape(-1, 2, OVERLAPS_PER_RUN, *sums.shape[1:]).transpose(2, 0, 3, 4, 1)
        )

    are_symmetric = all(each.block.is_symmetric for each in step.runs if each.trainable)
    skew = 0 if are_symmetric else measured()[3]
    run.adjoints.mul_(-1j)
    upper, lower, across, _ = measured()
    run.adjoints.mul_(1j)
    entries = np.stack([upper, (across - skew) / 2, (across + skew) / 2, lower], axis=-1)
    return entries.reshape(*upper.shape, 2, 2)
