"""The derivatives of normalising a postselected state, for the circuits of `forward_mode.py`.

The parts of such a state, each [batch, index], are ψ and its derivatives. They have all been
projected and divided by the norm of ψ. What is left is that the norm itself changes.
"""

from collections.abc import Sequence

import torch

from inspan.quantum.backends.indexing import real_overlaps


def normalise_tangents(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """Takes ψ and dψ, or ψ, two tangents and d²ψ. Returns how the first changed the norm."""
    state, first, *rest = parts
    radial = _remove(first, state, real_overlaps(state, first))
    if rest:
        second, mixed = rest
        other = _remove(second, state, real_overlaps(state, second))
        _remove(mixed, first, other)
        _remove(mixed, second, radial)
        _remove(mixed, state, real_overlaps(state, mixed) + real_overlaps(first, second))
    return radial


def pull_back_normalising(
    parts: Sequence[torch.Tensor], radial: torch.Tensor, adjoints: Sequence[torch.Tensor]
) -> None:
    """The adjoint of `normalise_tangents` for one tangent, and of dividing by the norm."""
    (state, tangent), (of_state, of_tangent) = parts, adjoints
    along = _remove(of_tangent, state, real_overlaps(state, of_tangent))
    _remove(of_state, state, real_overlaps(state, of_state) + real_overlaps(of_tangent, tangent))
    _remove(of_state, of_tangent, radial)
    _remove(of_state, tangent, along)


def _remove(target: torch.Tensor, direction: torch.Tensor, amounts: torch.Tensor) -> torch.Tensor:
    target.addcmul_(direction, amounts[:, None].to(target.dtype), value=-1)
    return amounts
