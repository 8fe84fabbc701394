"""The CPU back end: Numba kernels with explicit SIMD, on all of a member's cores."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from inspan.core.cpu.simd import aligned_empty
from inspan.core.cpu.threads import core_count, spread
from inspan.fhe.backends.cpu import blind_rotate_grouped as grouped
from inspan.fhe.backends.cpu import blind_rotate_single as single
from inspan.fhe.backends.cpu.decomposition import SPARE_WORDS
from inspan.fhe.backends.cpu.fft import BLOCK_POINTS, RADIX, twiddle_table
from inspan.fhe.backends.cpu.intrinsics import LANES
from inspan.fhe.backends.cpu.key_switch import KeySwitch
from inspan.fhe.backends.negacyclic_fft import key_spectrum
from inspan.fhe.parameters import EIGHTH, TORUS_BITS
from inspan.fhe.scheme.evaluation_keys import EvaluationKeys

_GROUPS_AT_ONCE = 4  # these share each read of the key, and still fit a core's L2 cache
_MIN_SHARES = 2  # each core gets this many tasks before a task takes several groups
_MAX_SINGLES = 4  # above this, a group with idle lanes is quicker than one at a time
_INT32 = np.dtype(np.int32)


class CpuBackend:
    def __init__(self, key: EvaluationKeys, device: torch.device) -> None:
        self._parameters = parameters = key.parameters
        points = parameters.polynomial_size // 2
        assert parameters.glwe_size in (3, 4), "the kernels are unrolled for these"
        assert points // BLOCK_POINTS in (4, 8), "the outer pass has these radixes"
        values = torch.view_as_real(key_spectrum(key, device, leaf_order=False)).flatten(1, 2)
        values = values.unflatten(3, (RADIX, RADIX, -1)).permute(0, 5, 4, 1, 2, 6, 3)
        self._bootstrap_key = aligned_empty(tuple(values.shape), np.dtype(np.float64))
        torch.from_numpy(self._bootstrap_key).copy_(values)
        self._twiddles = {
            kernels: twiddle_table(points, parts_in_lanes=kernels is single)
            for kernels in (single, grouped)
        }
        self._switch_key = KeySwitch(key)
        self.bytes_per_rotation = 4 * _INT32.itemsize * self._switch_key.digits_per_ciphertext

    def wave(self) -> int:
        return LANES * core_count()

    def bootstrap(self, ciphertexts: Tensor) -> Tensor:
        terms, count, words = ciphertexts.shape
        by_gate, results = ciphertexts.numpy().swapaxes(0, 1), np.empty((count, words), np.int32)
        shares = split_batch(count, terms, core_count())
        waiting = iter(shares)

        def work(*_: int) -> None:
            """Cores differ in speed, so each takes the next gates when it is free."""
            for gates in waiting:
                accumulators = self._blind_rotate(by_gate[gates].reshape(-1, words))
                summed = accumulators.reshape(-1, terms, *accumulators.shape[1:]).sum(1, np.int32)
                summed[:, -1, 0] += (terms - 1) * EIGHTH
                results[gates] = self._switch_key(summed)

        spread(work, len(shares))
        return torch.from_numpy(results)

    def switch_key(self, accumulators: Tensor) -> Tensor:
        words = accumulators.numpy()
        results = np.empty((len(words), self._parameters.lwe_size), np.int32)

        def work(begin: int, end: int) -> None:
            results[begin:end] = self._switch_key(words[begin:end])

        spread(work, len(words))
        return torch.from_numpy(results)

    def _blind_rotate(self, ciphertexts: np.ndarray) -> np.ndarray:
        parameters, key, count = self._parameters, self._bootstrap_key, len(ciphertexts)
        size, gadget = parameters.polynomial_size, parameters.bootstrap
        kernels = single if count <= _MAX_SINGLES else grouped
        if kernels is grouped:
            ciphertexts = np.pad(ciphertexts, ((0, -count % LANES), (0, 0)))
        dropped = TORUS_BITS - size.bit_length()
        powers = (ciphertexts + (1 << dropped - 1)) >> dropped  # the modulus switch
        padded = aligned_empty((len(ciphertexts), parameters.glwe_size, size + SPARE_WORDS), _INT32)
        accumulators = padded[..., :size]
        accumulators[:, :-1] = 0
        # The body starts as the test polynomial, whose coefficients are all 1/8, times X^−b.
        accumulators[:, -1] = np.where((np.arange(size) + powers[:, -1:]) & size, -EIGHTH, EIGHTH)
        digits = gadget.bits, gadget.levels, gadget.offset
        kernels.blind_rotate(
            padded, powers, key, self._twiddles[kernels], digits, *kernels.scratch(key)
        )
        return accumulators[:count]


def split_batch(gates: int, rotations_each: int, cores: int) -> list[slice]:
    """Splits a batch into tasks for the cores.

    Whole waves run as groups, with one ciphertext in each SIMD lane. The rest is spread over all
    cores for the single kernel, unless each core would get more than that kernel is good for.
    """
    group = LANES // rotations_each
    waves, rest = divmod(gates, group * cores)
    size = group * min(max(waves // _MIN_SHARES, 1), _GROUPS_AT_ONCE)
    share = max(-(-rest // cores), 1)
    if share * rotations_each > _MAX_SINGLES:
        share = group
    bounds = [*range(0, gates - rest, size), *range(gates - rest, gates, share), gates]
    return [slice(*pair) for pair in pairwise(bounds)]
