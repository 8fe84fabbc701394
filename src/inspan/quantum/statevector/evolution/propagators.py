"""The matrix of an evolution, for when few wires or a long time make that the cheaper way.

`pull_back` takes M [batch, a, b], for an output that changes by 2 Re Σ M dU, and gives the gradient
[panel, node, batch, operator] by the amplitudes.
"""

import numpy as np
import torch
from scipy.sparse import csr_array

from inspan.core.plan_cache import cached_plans
from inspan.quantum.backends import Backend
from inspan.quantum.backends.indexing import tensor_like, to_host
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.ir.measurements import PauliWords
from inspan.quantum.statevector.evolution.propagation import Propagation
from inspan.quantum.statevector.evolution.schedule import Schedule, placed
from inspan.quantum.statevector.worker import Worker


class Spectral:
    """A constant H is diagonalised, which takes as long for any time."""

    def __init__(self, schedule: Schedule, wires: int) -> None:
        self._schedule, self._words = schedule, _word_matrices(schedule.words, wires)
        amplitudes, times = schedule.amplitudes[0, 0], np.ones((1, 1))
        if amplitudes.shape[1] == 1:  # A batch of times shares one eigenbasis.
            amplitudes, times = times, amplitudes
        energies, self._basis = torch.linalg.eigh(_sums(self._words, schedule.weights(amplitudes)))
        self._energies = energies * torch.tensor(times)
        phases = torch.exp(-1j * self._energies)[:, None]
        self.matrices = to_host(self._basis * phases @ self._basis.mH)

    def pull_back(self, overlaps: np.ndarray) -> np.ndarray:
        """By the Daleckii-Krein formula. As sincs, its divided differences are never 0 / 0."""
        basis, rows, columns = self._basis, self._energies[:, :, None], self._energies[:, None]
        kernel = (
            -1j * torch.exp(-0.5j * (rows + columns)) * torch.sinc((rows - columns) / np.pi / 2)
        )
        inner = basis.mT @ torch.from_numpy(overlaps).to(basis.dtype) @ basis.conj()
        return _by_amplitudes(
            self._schedule, self._words, basis.conj() @ (inner * kernel) @ basis.mT
        )


class Squared:
    """Scaling and squaring, since diagonalising would round forward mode's tiny blocks away."""

    def __init__(self, schedule: Schedule, wires: int) -> None:
        self._schedule, self._words = schedule, _word_matrices(schedule.words, wires)
        self._exponent = -1j * _sums(self._words, schedule.weights(schedule.amplitudes[0, 0]))
        self.matrices = to_host(_exponential(self._exponent))

    def pull_back(self, overlaps: np.ndarray) -> np.ndarray:
        """The derivative of an exponential is a corner of that of a block triangular matrix."""
        size = overlaps.shape[-1]
        blocks = self._exponent.new_zeros((len(overlaps), 2 * size, 2 * size))
        blocks[:, :size, :size] = blocks[:, size:, size:] = self._exponent.mT
        blocks[:, :size, size:] = torch.from_numpy(overlaps)
        corner = _exponential(blocks)[:, :size, size:]
        return _by_amplitudes(self._schedule, self._words, -1j * corner)


class Integrated:
    """A pulse evolves the identity matrix, as a state on twice its wires."""

    def __init__(
        self, backend: Backend, schedule: Schedule, propagation: Propagation, wires: int
    ) -> None:
        bits = tuple(1 << bit for bit in reversed(range(2 * wires)))
        self._backend, self._schedule = backend, schedule
        self._place = Worker(backend), Frame(bits, bits), tuple(range(wires))
        states = self._as_states(np.eye(1 << wires)[None, None], schedule.kinds.shape[1])
        propagation.evolve(*self._place, states)
        self.matrices = to_host(states[:, 0, : 1 << 2 * wires]).reshape(-1, 1 << wires, 1 << wires)

    def pull_back(self, overlaps: np.ndarray) -> np.ndarray:
        pairs = np.stack(np.broadcast_arrays(self.matrices, 1j * overlaps.conj()), axis=1)
        states = self._as_states(pairs, len(pairs))
        undoing = Propagation(self._schedule.inverse(), states.dtype, has_derivatives=True)
        return undoing.differentiate(*self._place, states)

    def _as_states(self, matrices: np.ndarray, batch_size: int) -> torch.Tensor:
        _, parts, size, _ = matrices.shape
        padded = max(size * size, 1 << self._backend.min_bits)
        states = self._backend.empty((batch_size, parts, padded)).zero_()
        states[..., : size * size] = tensor_like(states, matrices).flatten(2)
        return states


@cached_plans(1 << 22, lambda matrices: matrices.nnz)
def _word_matrices(words: PauliWords, wires: int) -> csr_array:
    """[word, entry]. The first wire is the top bit."""
    words, columns = placed(words, tuple(reversed(range(wires)))), np.arange(1 << wires)
    x, z = words.x[:, None], words.z[:, None]
    powers = np.bitwise_count(x & z) + 2 * np.bitwise_count(z & columns)
    values, entries = np.array([1, 1j, -1, -1j])[powers % 4], (x ^ columns) << wires | columns
    starts = np.arange(len(words) + 1) << wires
    return csr_array((values.ravel(), entries.ravel(), starts), (len(words), 1 << 2 * wires))


def _sums(words: csr_array, weights: np.ndarray) -> torch.Tensor:
    size = round(words.shape[1] ** 0.5)
    return torch.from_numpy(np.ascontiguousarray(weights @ words)).view(-1, size, size)


def _by_amplitudes(schedule: Schedule, words: csr_array, by_entries: torch.Tensor) -> np.ndarray:
    by_weights = 2 * (words @ to_host(by_entries.flatten(1)).T).real.T
    return schedule.by_amplitudes(by_weights)[None, None]


def _exponential(exponents: torch.Tensor) -> torch.Tensor:
    """For a small norm, torch takes too few terms for the derivatives. The shift prevents that."""
    return torch.matrix_exp(exponents + torch.eye(exponents.shape[-1])) / np.e
