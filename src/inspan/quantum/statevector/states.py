"""Allocating and initialising batches of states, and their norms."""

import numpy as np
import torch

from inspan.quantum.backends import Backend
from inspan.quantum.backends.indexing import to_host
from inspan.quantum.statevector.mixed.halves import MixedHalves
from inspan.quantum.statevector.product_state import ProductState


def empty_states(backend: Backend, batch_size: int, bits: int) -> torch.Tensor:
    return backend.empty((batch_size, 1 << max(bits, backend.min_bits)))


def initial_states(
    backend: Backend, product: ProductState | MixedHalves, batch_size: int, bits: int
) -> torch.Tensor:
    state = empty_states(backend, batch_size, bits)
    backend.expand(product.halves, state)
    return state


def reciprocals(norms: np.ndarray) -> np.ndarray:
    """Gives NaN for a norm of 0, without a warning."""
    return np.asarray(1 / np.where(norms == 0, np.nan, norms))


def norms_of(states: torch.Tensor) -> np.ndarray:
    """Sums in two levels, since one long sum loses too much in single precision."""
    lines = torch.view_as_real(states).view(len(states), -1, min(2 * states.shape[1], 1 << 12))
    return np.asarray(np.linalg.norm(to_host(lines.norm(dim=-1)).astype(float), axis=-1))
