"""The bootstrap in plain PyTorch, for any device that has float64.

1. The modulus switch rounds each word of an LWE ciphertext to one of 2N powers of X.
2. The blind rotation multiplies the test polynomial by X^−phase, in n CMUXes. Each is one
   external product with a GGSW ciphertext of the bootstrap key.
3. Sample extraction takes the constant coefficient as an LWE ciphertext of dimension kN.
4. The key switch brings that back to dimension n.

The tuned back ends compute the same stages, and are tested against this one.
"""

import torch
from torch import Tensor

from inspan.core.errors import DeviceError
from inspan.core.member import checkpoint
from inspan.fhe.backends import negacyclic_fft
from inspan.fhe.parameters import EIGHTH, TORUS_BITS, Gadget
from inspan.fhe.scheme.evaluation_keys import EvaluationKeys

_CPU_WAVE, _GPU_WAVE = 16, 1024
_BYTES_PER_DIGIT = 64  # over all temporaries


class ReferenceBackend:
    """Holds torus words as int64, of which only the low 32 bits count."""

    def __init__(self, key: EvaluationKeys, device: torch.device) -> None:
        if device.type == "mps":
            raise DeviceError("Encrypted gates need float64, which mps lacks. Use 'cpu'.")
        self._parameters = parameters = key.parameters
        self._device = device
        self._twist = negacyclic_fft.twist(parameters.polynomial_size, device)
        spectrum = negacyclic_fft.key_spectrum(key, device, leaf_order=False)
        self._bootstrap_key = spectrum.flatten(1, 2)
        self._key_switch_key = key.key_switch_key().flatten(0, 1).to(device).double()
        self.bytes_per_rotation = _BYTES_PER_DIGIT * len(self._key_switch_key)

    def wave(self) -> int:
        return _CPU_WAVE if self._device.type == "cpu" else _GPU_WAVE

    def bootstrap(self, ciphertexts: Tensor) -> Tensor:
        terms, count, _ = ciphertexts.shape
        accumulators = self.blind_rotate(ciphertexts.flatten(0, 1))
        accumulators = accumulators.unflatten(0, (terms, count)).sum(0)
        accumulators[:, -1, 0] += (terms - 1) * EIGHTH
        return self.switch_key(accumulators)

    def blind_rotate(self, ciphertexts: Tensor) -> Tensor:
        """Returns GLWE accumulators [count, k + 1, N], whose constant term is the sign."""
        size = self._parameters.polynomial_size
        dropped = TORUS_BITS - size.bit_length()
        powers = (ciphertexts.long() + (1 << dropped - 1)) >> dropped  # the modulus switch
        accumulators = powers.new_zeros((len(ciphertexts), self._parameters.glwe_size, size))
        accumulators[:, -1] = EIGHTH  # the test polynomial, as a trivial GLWE ciphertext
        accumulators = _times_monomial(accumulators, -powers[:, -1])
        for power, ggsw in zip(powers.T, self._bootstrap_key, strict=False):
            checkpoint()
            # A CMUX: the accumulator is multiplied by X^power if the encrypted key bit is 1.
            change = _times_monomial(accumulators, power) - accumulators
            accumulators = (accumulators + self._external_product(change, ggsw)).int().long()
        return accumulators

    def switch_key(self, accumulators: Tensor) -> Tensor:
        """Extracts the constant coefficient of each accumulator, and switches its key."""
        extracted = _extract_mask(accumulators)
        # Signed digits have a mean of −1/2, which would give each key a bias of its own.
        # Decomposing the magnitude and then restoring the sign removes it.
        digits = decompose(extracted.abs(), self._parameters.key_switch)
        digits *= extracted.sign()[:, None]
        ciphertexts = -(digits.flatten(1).double() @ self._key_switch_key).long()
        ciphertexts[:, -1] += accumulators[:, -1, 0]
        return ciphertexts.int()

    def _external_product(self, glwe: Tensor, ggsw: Tensor) -> Tensor:
        """Returns GGSW ⊡ GLWE: gadget decomposition, FFT, a product with the rows, inverse FFT."""
        digits = decompose(glwe, self._parameters.bootstrap).flatten(1, 2)
        values = torch.einsum("crf,rof->cof", negacyclic_fft.transform(digits, self._twist), ggsw)
        return negacyclic_fft.inverse(values, self._twist)


def _extract_mask(accumulators: Tensor) -> Tensor:
    """Sample extraction: the LWE mask [count, kN] of each accumulator's constant coefficient."""
    masks = accumulators[:, :-1]
    return torch.cat([masks[..., :1], -masks[..., 1:].flip(-1)], -1).flatten(1).int().long()


def _times_monomial(polynomials: Tensor, powers: Tensor) -> Tensor:
    size = polynomials.shape[-1]
    sources = (torch.arange(size, device=powers.device) - powers[:, None, None]) % (2 * size)
    return torch.cat([polynomials, -polynomials], -1).gather(-1, sources.expand_as(polynomials))


def decompose(words: Tensor, gadget: Gadget) -> Tensor:
    """The gadget decomposition, as digits [..., level, word] from −base/2 to base/2 − 1."""
    rounded = words + gadget.offset
    fields = torch.stack([rounded >> shift for shift in gadget.shifts], -2)
    return (fields & gadget.base - 1) - gadget.base // 2
