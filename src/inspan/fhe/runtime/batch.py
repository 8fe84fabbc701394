"""Flat batches of gates, and how one member computes its share of one."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from inspan.core import transfer
from inspan.core.devices import HOST
from inspan.core.errors import OutOfMemoryError
from inspan.core.member import checkpoint
from inspan.core.memory import format_bytes, memory_of
from inspan.core.out_of_memory import SMALL_BYTES, retry_in_parts
from inspan.fhe.backends import Backend
from inspan.fhe.parameters import EIGHTH, Parameters
from inspan.fhe.runtime.prefetch import Read
from inspan.fhe.scheme.capacity import size_in_bytes
from inspan.fhe.scheme.gates import FormulaTable
from inspan.fhe.scheme.lwe_list import CHUNK_SIZE, LweList, allocate

_WAVES_AT_ONCE = 8  # a fraction of a second, after which Ctrl-C is noticed

Advance = Callable[[int], None]  # tells the progress bar of so many more gates


class Batch(Protocol):
    """Independent gates, each of which is a linear combination and then perhaps a bootstrap."""

    @property
    def parameters(self) -> Parameters: ...

    @property
    def gates(self) -> int: ...

    @property
    def terms(self) -> int:
        """The number of blind rotations for each gate."""

    @property
    def bootstrapped(self) -> bool:
        """If false, a gate's one linear combination is already its result."""

    @property
    def ciphertexts_per_gate(self) -> int:
        """The temporary memory that `sums` needs for each gate."""

    def sums(self, chunk: slice, device: torch.device) -> Tensor:
        """Returns the linear combinations of these gates, as [term, gate, n + 1]."""

    def reads(self, share: slice) -> Iterable[Read]:
        """What these gates read that is worth prefetching, if it is on another GPU."""

    def reading(self, nearest: Callable[[LweList], LweList]) -> "Batch":
        """Returns the same batch, with each list of `reads` replaced."""


class GateBatch(NamedTuple):
    """A batch in which every element takes the same gate."""

    parameters: Parameters
    gates: int
    formulas: FormulaTable
    operands: list[tuple[LweList, np.ndarray]]  # the encrypted ones, with an index for each gate
    combinations: np.ndarray | None  # each gate's plain operands as a binary number, if any

    @classmethod
    def bootstrapping(cls, sums: LweList) -> "GateBatch":
        """The batch that only bootstraps these linear combinations."""
        formulas = FormulaTable(np.ones((1, 1, 1), np.int32), np.zeros((1, 1), np.int32), True)
        operands = [(sums, np.arange(len(sums)))]
        return cls(sums.identity.parameters, len(sums), formulas, operands, None)

    @property
    def terms(self) -> int:
        return int(self.formulas.weights.shape[1])

    @property
    def bootstrapped(self) -> bool:
        return self.formulas.bootstrapped

    @property
    def ciphertexts_per_gate(self) -> int:
        return 2 * len(self.operands) + self.terms

    def reads(self, share: slice) -> list[Read]:
        operands = self.operands if self.bootstrapped else []  # else no GPU is busy for long
        return [(lwe_list, indices[share]) for lwe_list, indices in operands]

    def reading(self, nearest: Callable[[LweList], LweList]) -> "GateBatch":
        return self._replace(operands=[(nearest(each), indices) for each, indices in self.operands])

    def sums(self, chunk: slice, device: torch.device) -> Tensor:
        words = self.parameters.lwe_size
        shape = self.terms, chunk.stop - chunk.start, words
        result = torch.empty(shape, dtype=torch.int32, device=device)
        operands = [lwe_list.read(indices[chunk], device) for lwe_list, indices in self.operands]
        for term in range(self.terms):
            weights, eighths = self.formulas.weights[:, term], self.formulas.eighths[:, term]
            total = result[term]
            if self.combinations is None:  # few launches, since they show in a gate's latency
                so_far = _constant(int(eighths[0]), words, device)
                for operand, weight in zip(operands, weights[0].tolist(), strict=True):
                    so_far = torch.add(so_far, operand, alpha=weight, out=total)
            else:
                table = np.column_stack([weights, eighths * EIGHTH])[self.combinations[chunk]]
                *factors, addends = torch.from_numpy(table).to(device).T
                total.zero_()[:, -1] = addends
                for operand, factor in zip(operands, factors, strict=True):
                    total.addcmul_(operand, factor[:, None])
        return result


@cache
def _constant(eighths: int, words: int, device: torch.device) -> Tensor:
    """A trivial ciphertext. Its copy to the device is synchronous, so any stream may read it."""
    return torch.tensor([0] * (words - 1) + [eighths * EIGHTH], dtype=torch.int32, device=device)


def compute(
    batch: Batch,
    share: slice,
    device: torch.device,
    backend: Backend | None,
    advance: Advance,
) -> Tensor:
    """Computes one member's share of a batch, in chunks that fit its memory.

    The results stay on `device` if they fit there. A batch with no bootstrap needs no back end.
    """
    count = share.stop - share.start
    results = allocate(batch.parameters, count, device)
    size, done, earlier = _chunk_size(batch, count, device, backend), 0, None

    def attempt(chunk: slice) -> None:
        checkpoint()
        gates = slice(share.start + chunk.start, share.start + chunk.stop)
        transfer.copy(results[chunk], _evaluate(batch, gates, device, backend))

    def halve(chunk: slice) -> list[slice]:
        nonlocal size  # later chunks start at the smaller size too
        if not (size := (chunk.stop - chunk.start) // 2):
            raise OutOfMemoryError(f"{device} has no memory left for even one gate.")
        return [slice(chunk.start, chunk.start + size)]

    while done < count:
        # A retry computes only the first half. The rest is left to the next turn of this loop.
        ((chunk, _),) = retry_in_parts(attempt, slice(done, min(done + size, count)), halve)
        done = chunk.stop
        if done < count:  # the host stays one chunk ahead of the device
            transfer.wait(earlier, HOST)
            earlier = transfer.mark(device)
        advance(chunk.stop - chunk.start)
    return results


def uncounted(steps: int) -> None:
    """An `Advance` for work that the progress bar leaves out."""


def _evaluate(batch: Batch, chunk: slice, device: torch.device, backend: Backend | None) -> Tensor:
    sums = batch.sums(chunk, device)
    return backend.bootstrap(sums) if backend else sums[0]


def _chunk_size(batch: Batch, count: int, device: torch.device, backend: Backend | None) -> int:
    each = size_in_bytes(batch.parameters, batch.ciphertexts_per_gate)
    size = min(count, CHUNK_SIZE)
    if backend:
        each += batch.terms * backend.bytes_per_rotation
        size = min(count, _WAVES_AT_ONCE * backend.wave() // batch.terms)
    if size * each < SMALL_BYTES:
        return size
    free = memory_of(device).free
    if free < each:
        raise OutOfMemoryError(
            f"One gate needs {format_bytes(each)}, but {device} has {format_bytes(free)} free."
        )
    return max(min(size, free // 2 // each), 1)
