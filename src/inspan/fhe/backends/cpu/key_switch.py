"""Sample extraction and the key switch, from GLWE accumulators back to LWE ciphertexts."""

import numpy as np

from inspan.core.cpu.jit import kernel
from inspan.core.cpu.simd import aligned_empty, load, splat, store
from inspan.fhe.backends.cpu.intrinsics import WORDS
from inspan.fhe.scheme.evaluation_keys import EvaluationKeys


class KeySwitch:
    def __init__(self, key: EvaluationKeys) -> None:
        self._gadget, self._words = key.parameters.key_switch, key.parameters.lwe_size
        rows = key.key_switch_key().flatten(0, 1).numpy()
        self.digits_per_ciphertext = len(rows)
        self._key = self._zeros(len(rows))
        self._key[:, : self._words] = rows

    def __call__(self, accumulators: np.ndarray) -> np.ndarray:
        gadget, count = self._gadget, len(accumulators)
        masks = accumulators[:, :-1]
        extracted = np.concatenate([masks[..., :1], -masks[..., :0:-1]], -1).reshape(count, 1, -1)
        rounded = np.abs(extracted).view(np.uint32) + gadget.offset
        fields = (rounded >> np.array(gadget.shifts, np.uint32)[:, None]) & gadget.base - 1
        digits = (fields.view(np.int32) - gadget.base // 2) * np.sign(extracted)
        ciphertexts = self._zeros(count)
        ciphertexts[:, self._words - 1] = accumulators[:, -1, 0]
        subtract_rows(ciphertexts, digits.reshape(count, -1), self._key)
        return ciphertexts[:, : self._words]

    def _zeros(self, rows: int) -> np.ndarray:
        """Allocates LWE ciphertexts that are padded to whole vectors."""
        array = aligned_empty((rows, -(-self._words // WORDS) * WORDS), np.dtype(np.int32))
        array[:] = 0
        return array


@kernel
def subtract_rows(ciphertexts: np.ndarray, digits: np.ndarray, key: np.ndarray) -> None:
    """Computes ciphertexts −= digits @ key, with four rows of the key in each pass."""
    vectors = key.shape[1] // WORDS
    for row in range(0, len(key), 4):
        for index in range(len(ciphertexts)):
            p, q = splat(key, digits[index, row]), splat(key, digits[index, row + 1])
            r, s = splat(key, digits[index, row + 2]), splat(key, digits[index, row + 3])
            for vector in range(vectors):
                at, own = row * vectors + vector, index * vectors + vector
                upper = p * load(key, at) + q * load(key, at + vectors)
                lower = r * load(key, at + 2 * vectors) + s * load(key, at + 3 * vectors)
                store(ciphertexts, own, load(ciphertexts, own) - (upper + lower))
