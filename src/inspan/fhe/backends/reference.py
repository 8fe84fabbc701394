"""Bootstrapping in plain PyTorch, for any device that has float64."""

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
    """Words are int64 here, and only their low 32 bits count."""

    def __init__(self, key: EvaluationKeys, device: torch.device) -> None:
        if device.type == "mps":
            raise DeviceError("Encrypted gates need float64, which mps lacks. Use 'cpu'.")
        self._parameters = parameters = key.parameters
        self._device = device
        self._twist = negacyclic_fft.twist(parameters.polynomial_size, device)
        self._bootstrap_key = negacyclic_fft.key_spectrum(key, device, leaf_order=False).flatten(
            1, 2
        )
        self._key_switch_key = key.key_switch_key().flatten(0, 1).to(device).double()
        self.bytes_per_rotation = _BYTES_PER_DIGIT * len(self._key_switch_key)

    def wave(self) -> int:
        return _CPU_WAVE if self._device.type == "cpu" else _GPU_WAVE

    def bootstrap(self, ciphertexts: Tensor) -> Tensor:
        terms, count, _ = ciphertexts.shape
        accumulators = self.rotate(ciphertexts.flatten(0, 1)).unflatten(0, (terms, count)).sum(0)
        accumulators[:, -1, 0] += (terms - 1) * EIGHTH
        return self.switch_key(accumulators)

    def rotate(self, ciphertexts: Tensor) -> Tensor:
        """GLWE samples [count, k + 1, N] whose first coefficient is the sign of each phase."""
        size = self._parameters.polynomial_size
        dropped = TORUS_BITS - size.bit_length()
        powers = (ciphertexts.long() + (1 << dropped - 1)) >> dropped
        accumulators = powers.new_zeros((len(ciphertexts), self._parameters.glwe_size, size))
        accumulators[:, -1] = EIGHTH
        accumulators = _times_monomial(accumulators, -powers[:, -1])
        for power, key in zip(powers.T, self._bootstrap_key, strict=False):
            checkpoint()
            change = _times_monomial(accumulators, power) - accumulators
            accumulators = (accumulators + self._external_product(change, key)).int().long()
        return accumulators

    def switch_key(self, accumulators: Tensor) -> Tensor:
        masks = accumulators[:, :-1]
        extracted = (
            torch.cat([masks[..., :1], -masks[..., 1:].flip(-1)], -1).flatten(1).int().long()
        )
        # Digits lean negative. Taking the sign out first spares each key a bias of its own.
        digits = _digits(extracted.abs(), self._parameters.key_switch) * extracted.sign()[:, None]
        ciphertexts = -(digits.flatten(1).double() @ self._key_switch_key).long()
        ciphertexts[:, -1] += accumulators[:, -1, 0]
        return ciphertexts.int()

    def _external_product(self, polynomials: Tensor, key: Tensor) -> Tensor:
        digits = _digits(polynomials, self._parameters.bootstrap).flatten(1, 2)
        values = torch.einsum("crf,rof->cof", negacyclic_fft.transform(digits, self._twist), key)
        folded = torch.fft.fft(values) * self._twist.conj()
        return torch.cat([folded.real, folded.imag], -1).round().long()


def _times_monomial(polynomials: Tensor, powers: Tensor) -> Tensor:
    size = polynomials.shape[-1]
    sources = (torch.arange(size, device=powers.device) - powers[:, None, None]) % (2 * size)
    return torch.cat([polynomials, -polynomials], -1).gather(-1, sources.expand_as(polynomials))


def _digits(words: Tensor, gadget: Gadget) -> Tensor:
    """[..., level, word], each from −base/2 to base/2 − 1."""
    rounded = words + gadget.offset
    fields = torch.stack([rounded >> shift for shift in gadget.shifts], -2)
    return (fields & gadget.base - 1) - gadget.base // 2
