"""The CPU back end: one sample in each SIMD lane, so that the transforms shuffle nothing."""

import numpy as np
import torch
from torch import Tensor

from inspan.core.cores import core_count, spread
from inspan.core.simd import aligned_empty
from inspan.fhe.backends import spectrum
from inspan.fhe.backends.cpu import kernels
from inspan.fhe.backends.cpu.transform import GAP_BITS
from inspan.fhe.backends.cpu.words import LANES
from inspan.fhe.key_material import KeyMaterial
from inspan.fhe.parameters import EIGHTH, TORUS_BITS

_GROUPS_AT_ONCE = 4  # they share each read of the key, and still fit a core's level-2 cache
_TURNS = 2  # for each core, at the least, before groups are joined
_INT32, _FLOAT64 = np.dtype(np.int32), np.dtype(np.float64)


class CpuBackend:
    def __init__(self, key: KeyMaterial, device: torch.device) -> None:
        self._parameters = parameters = key.parameters
        assert parameters.polynomials in (3, 4), "the kernels are unrolled for these"
        values = spectrum.key_spectrum(key, device, leaf_order=True).flatten(1, 2)
        self._bootstrap_key = values.permute(0, 3, 1, 2).contiguous().numpy()
        self._key_switch_key = key.key_switch_key().flatten(0, 1).numpy()
        self._twiddles = spectrum.twiddles(parameters.polynomial_size // 2)
        self.bytes_per_rotation = 4 * _INT32.itemsize * len(self._key_switch_key)

    def wave(self) -> int:
        return LANES * core_count()

    def bootstrap(self, samples: Tensor) -> Tensor:
        terms, count, words = samples.shape
        by_gate, results = samples.numpy().swapaxes(0, 1), np.empty((count, words), np.int32)
        groups = -(-count * terms // LANES)
        size = min(max(groups // (_TURNS * core_count()), 1), _GROUPS_AT_ONCE) * LANES // terms
        starts = iter(range(0, count, size))

        def work(*_: int) -> None:
            """Cores differ in speed, so each takes the next gates when it is free."""
            for start in starts:
                gates = slice(start, start + size)
                accumulators = self._rotate(by_gate[gates].reshape(-1, words))
                summed = accumulators.reshape(-1, terms, *accumulators.shape[1:]).sum(1, np.int32)
                summed[:, -1, 0] += (terms - 1) * EIGHTH
                results[gates] = self._switch_key(summed)

        spread(work, groups)
        return torch.from_numpy(results)

    def _rotate(self, samples: np.ndarray) -> np.ndarray:
        parameters, count = self._parameters, len(samples)
        size, gadget, groups = parameters.polynomial_size, parameters.bootstrap, -(-count // LANES)
        dropped = TORUS_BITS - size.bit_length()
        powers = (np.pad(samples, ((0, -count % LANES), (0, 0))) + (1 << dropped - 1)) >> dropped
        powers = powers.reshape(groups, LANES, -1)
        pitch = size + kernels.SPARE_WORDS
        padded = aligned_empty((groups, parameters.polynomials, LANES, pitch), _INT32)
        accumulators = padded[..., :size]
        accumulators[:, :-1] = 0
        accumulators[:, -1] = np.where((np.arange(size) + powers[..., -1:]) & size, -EIGHTH, EIGHTH)
        slots = size // 2 + (size // 2 >> GAP_BITS) + 1
        kernels.rotate(
            padded,
            powers,
            self._bootstrap_key,
            self._twiddles,
            (gadget.bits, gadget.levels, gadget.offset),
            aligned_empty((parameters.polynomials * gadget.levels, slots * 2 * LANES), _FLOAT64),
            aligned_empty((LANES, pitch), _INT32),
            aligned_empty((size, LANES), _INT32),
        )
        return accumulators.swapaxes(1, 2).reshape(-1, parameters.polynomials, size)[:count]

    def _switch_key(self, accumulators: np.ndarray) -> np.ndarray:
        gadget, count = self._parameters.key_switch, len(accumulators)
        masks = accumulators[:, :-1]
        extracted = np.concatenate([masks[..., :1], -masks[..., :0:-1]], -1).reshape(count, 1, -1)
        rounded = np.abs(extracted).view(np.uint32) + gadget.offset
        fields = (rounded >> np.array(gadget.shifts, np.uint32)[:, None]) & gadget.base - 1
        digits = (fields.view(np.int32) - gadget.base // 2) * np.sign(extracted)
        samples = np.zeros((count, self._parameters.sample_words), np.int32)
        samples[:, -1] = accumulators[:, -1, 0]
        kernels.subtract_rows(samples, digits.reshape(count, -1), self._key_switch_key)
        return samples
