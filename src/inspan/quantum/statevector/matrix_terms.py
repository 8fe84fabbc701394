"""Terms of observables that are given as matrices: dense, sparse or of rank one."""

import warnings

import numpy as np
import torch

from inspan.quantum.backends.indexing import Action, Subsystem, real_overlaps, tensor_like
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.ir.measurements import Factor, Matrix, Outer, Term


def expect_term(
    term: Term, weights: torch.Tensor, frame: Frame, state: torch.Tensor, image: torch.Tensor | None
) -> torch.Tensor:
    """Re <ψ|A|ψ> for A = weight[batch] × term. Adds A's Hermitian part times ψ to `image`."""
    scales = weights[:, None] * complex(term.scale)
    if len(term.factors) > 1:
        return _expect_product(term.factors, scales, frame, state, image)
    wires, matrix = term.factors[0] if term.factors else Factor((), np.ones((1, 1)))
    forward = _action(matrix, state)
    # The value is a real part anyway, so it does not need the Hermitian part.
    backward = None if image is None else _action(_dagger(matrix), state)

    def scaled(groups: torch.Tensor) -> torch.Tensor:
        result = forward(groups) * scales[..., None]
        return (result + backward(groups) * scales[..., None].conj()) / 2 if backward else result

    return Subsystem(frame, wires, term.controls).expect(state, scaled, image)


def _expect_product(
    factors: tuple[Factor, ...],
    scales: torch.Tensor,
    frame: Frame,
    state: torch.Tensor,
    image: torch.Tensor | None,
) -> torch.Tensor:
    product = state * scales
    for wires, matrix in reversed(factors):
        Subsystem(frame, wires).transform(product, _action(matrix, state))
    value = real_overlaps(state, product)
    if image is not None:
        image.add_(product, alpha=0.5)
        torch.mul(state, scales.conj(), out=product)
        for wires, matrix in factors:
            Subsystem(frame, wires).transform(product, _action(_dagger(matrix), state))
        image.add_(product, alpha=0.5)
    return value


def _dagger(matrix: Matrix) -> Matrix:
    if isinstance(matrix, Outer):
        return matrix
    return matrix.conj().T if isinstance(matrix, np.ndarray) else matrix.conj().T.tocsr()


def _action(matrix: Matrix, state: torch.Tensor) -> Action:
    if isinstance(matrix, Outer):
        vector = tensor_like(state, matrix.vector.astype(complex))
        return lambda groups: (groups @ vector.conj())[..., None] * vector
    if isinstance(matrix, np.ndarray):
        transposed = tensor_like(state, matrix.T.astype(complex))
        return lambda groups: groups @ transposed
    starts, columns = (
        torch.from_numpy(a).to(state.device) for a in (matrix.indptr, matrix.indices)
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # "in beta state"
        entries = tensor_like(state, matrix.data.astype(complex, copy=False))
        sparse = torch.sparse_csr_tensor(starts, columns, entries, matrix.shape)
    return lambda groups: (sparse @ groups.flatten(0, -2).T.contiguous()).T.reshape(groups.shape)
