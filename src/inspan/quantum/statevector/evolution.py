"""States on their way through a program, on one device."""

from typing import NamedTuple

import numpy as np
import torch

from inspan.core.member import checkpoint
from inspan.quantum.backends import Backend
from inspan.quantum.backends.indexing import Subsystem, like, real_overlaps, to_host
from inspan.quantum.compiler.product_state import ProductState
from inspan.quantum.compiler.steps import (
    DenseStep,
    ExchangeStep,
    PostselectStep,
    ReflectionStep,
    UnitaryStep,
    projector_parameters,
)
from inspan.quantum.compiler.sweep import BoundSweep
from inspan.quantum.ir.circuit import Numbers
from inspan.quantum.statevector.worker import Worker

# What is left of a state below this norm is rounding error. default.qubit has the first limit too.
_MIN_NORM = {torch.complex128: 1e-8, torch.complex64: 1e-5}


class BoundMatrix(NamedTuple):
    step: DenseStep
    matrix: np.ndarray  # [sample or 1, size, size], with any inverse taken

    @property
    def subsystem(self) -> Subsystem:
        return Subsystem(self.step.frame, self.step.gate.wires, self.step.gate.controls)


def empty_states(backend: Backend, samples: int, bits: int) -> torch.Tensor:
    return backend.empty((samples, 1 << max(bits, backend.min_bits)))


def start(backend: Backend, product: ProductState, samples: int, bits: int) -> torch.Tensor:
    state = empty_states(backend, samples, bits)
    backend.expand(product.upper, product.lower, state)
    return state


def advance(
    worker: Worker, step: UnitaryStep, numbers: Numbers, state: torch.Tensor
) -> BoundSweep | BoundMatrix | ReflectionStep | ExchangeStep:
    """Applies `step`, and returns what it takes to undo it."""
    if isinstance(step, ExchangeStep):
        worker.exchange(state, step.local_bits)
        return step
    if isinstance(step, ReflectionStep):
        reflect(worker, step, state)
        return step
    if isinstance(step, DenseStep):
        matrix = numbers.array(step.gate.inputs[0])
        dense = BoundMatrix(step, matrix.conj().mT if step.gate.inverse else matrix)
        dense.subsystem.multiply(state, dense.matrix)
        return dense
    bound = step.bind(numbers)
    worker.backend.apply(step, bound.parameters, state)
    return bound


def reflect(worker: Worker, step: ReflectionStep, states: torch.Tensor) -> None:
    checkpoint()
    shape, averaged = step.axes()
    grid = states.view(shape)
    means = grid.mean(averaged, keepdim=True)
    if worker.group and step.spans_shards:
        worker.group.all_reduce(means, "avg")
    torch.sub(means.mul_(2), grid, out=grid)


def postselect(worker: Worker, step: PostselectStep, state: torch.Tensor) -> np.ndarray:
    """Returns the norm that each sample had left. Where that is 0, its state becomes NaN."""
    project(worker.backend, step, np.ones(1), state)
    norms: np.ndarray = np.sqrt(worker.total(norms_of(state) ** 2))
    norms[norms <= _MIN_NORM[state.dtype]] = 0
    project(worker.backend, step, reciprocals(norms), state)
    if step.coupled:
        half = 1 << step.projector.bits - 1
        hold_norm(worker, state[:, :half], state[:, half : 2 * half])
    return norms


def hold_norm(worker: Worker, state: torch.Tensor, change: torch.Tensor) -> None:
    """Takes out of a tangent or an adjoint the part that only stretches a normalised state."""
    overlaps = like(state, worker.total(to_host(real_overlaps(state, change))))
    change.addcmul_(state, overlaps[:, None].to(state.dtype), value=-1)


def project(
    backend: Backend, step: PostselectStep, scales: np.ndarray, state: torch.Tensor
) -> None:
    values = np.tile(step.values, (len(scales), 1))
    backend.apply(step.projector, projector_parameters(values, scales), state)


def reciprocals(norms: np.ndarray) -> np.ndarray:
    return np.asarray(1 / np.where(norms == 0, np.nan, norms))


def norms_of(states: torch.Tensor) -> np.ndarray:
    """In two levels, since one long sum loses too much in single precision."""
    lines = torch.view_as_real(states).view(len(states), -1, min(2 * states.shape[1], 1 << 12))
    return np.asarray(np.linalg.norm(to_host(lines.norm(dim=-1)).astype(float), axis=-1))
