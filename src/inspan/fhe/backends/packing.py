"""The packing key switch, from N LWE ciphertexts to one GLWE sample, in plain PyTorch.

It needs no key of its own. The last rows of the bootstrap key's entry i are GLWE samples of s[i]·g,
which is what such a key holds. Word i of all N masks is taken as one polynomial. The result is the
polynomial of the bodies, less the product of each of those polynomials' digits with its row.
"""

import torch
from torch import Tensor

from inspan.core.errors import DeviceError
from inspan.fhe.backends import negacyclic_fft
from inspan.fhe.backends.reference import decompose
from inspan.fhe.parameters import TORUS_BITS
from inspan.fhe.scheme.evaluation_keys import EvaluationKeys

# A sum over 2n rows of whole words would outgrow float64. With half words it is exact, so that all
# devices agree bit for bit.
_HALF_BITS = TORUS_BITS // 2
_ROWS_AT_ONCE = 128  # keeps the temporaries small enough for a CPU's caches


class PackingKey:
    """One cloud key's packing rows on one device, in the Fourier domain."""

    def __init__(self, key: EvaluationKeys, device: torch.device) -> None:
        if device.type == "mps":
            raise DeviceError("Packing needs float64, which mps lacks. Use 'cpu'.")
        self._parameters = parameters = key.parameters
        self._twist = negacyclic_fft.twist(parameters.polynomial_size, device)
        self._blocks = []  # each is [point, row, half and output]
        for rows in key.bootstrap_key()[:, -1].split(self._words_at_once):
            words = rows.flatten(0, 1).to(device)
            halves = torch.cat([words & (1 << _HALF_BITS) - 1, words >> _HALF_BITS], 1)
            values = negacyclic_fft.transform(halves, self._twist / len(self._twist))
            self._blocks.append(values.permute(2, 0, 1).contiguous())

    @property
    def _words_at_once(self) -> int:
        return _ROWS_AT_ONCE // self._parameters.bootstrap.levels

    def pack(self, ciphertexts: Tensor) -> Tensor:
        """Packs int32 LWE ciphertexts [count, n + 1] into GLWE samples [⌈count / N⌉, k + 1, N]."""
        size = self._parameters.polynomial_size
        if missing := -len(ciphertexts) % size:
            padding = ciphertexts.new_zeros((missing, ciphertexts.shape[1]))
            ciphertexts = torch.cat([ciphertexts, padding])
        polynomials = ciphertexts.unflatten(0, (-1, size)).transpose(1, 2)
        masks = polynomials[:, :-1].split(self._words_at_once, 1)
        values = self._product(masks[0], self._blocks[0])
        for words, block in zip(masks[1:], self._blocks[1:], strict=True):
            values += self._product(words, block)
        low, high = negacyclic_fft.inverse(values.permute(1, 2, 0), self._twist).chunk(2, 1)
        samples = -(low + (high << _HALF_BITS))
        samples[:, -1] += polynomials[:, -1]
        return samples.int()

    def _product(self, words: Tensor, block: Tensor) -> Tensor:
        """Multiplies the digits of [sample, word, N] by their rows: [point, sample, output]."""
        digits = decompose(words.contiguous(), self._parameters.bootstrap).flatten(1, 2)
        values = negacyclic_fft.transform(digits, self._twist)
        return torch.bmm(values.permute(2, 0, 1).contiguous(), block)
