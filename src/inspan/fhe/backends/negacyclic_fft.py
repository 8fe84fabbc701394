"""The negacyclic FFT, which makes products of polynomials modulo X^N + 1 pointwise.

Coefficients j and j + N/2 fold into one complex number, which leaves a polynomial modulo X^(N/2) −
i. Its spectrum is its values at the N/2 roots, which the kernels call points.

The GPU kernels factor that modulus along a binary tree. Node m splits X^2h − w² into X^h − w and
X^h + w, with w = `twiddles[m]`. The leaves come out in bit-reversed order.

A coefficient of an external product is about 2⁴⁵, and its float64 error has a standard deviation of
2⁻⁶. Rounding therefore gives the exact integer.
"""

import numpy as np
import torch
from torch import Tensor

from inspan.fhe.scheme.evaluation_keys import EvaluationKeys

_GGSWS_AT_ONCE = 64  # bounds the temporaries


def twist(size: int, device: torch.device) -> Tensor:
    angles = torch.arange(size // 2, dtype=torch.float64, device=device) * (torch.pi / size)
    return torch.polar(torch.ones_like(angles), angles)


def transform(polynomials: Tensor, twist: Tensor) -> Tensor:
    """Returns the values at exp(iπ(4f + 1)/N), in the order of f."""
    folded = torch.complex(*polynomials.double().chunk(2, dim=-1))
    values: Tensor = torch.fft.ifft(folded * twist, norm="forward")
    return values


def inverse(values: Tensor, twist: Tensor) -> Tensor:
    """Returns the int64 coefficients of a product, of which one factor was divided by N/2."""
    folded = torch.fft.fft(values) * twist.conj()
    return torch.cat([folded.real, folded.imag], -1).round().long()


def key_spectrum(key: EvaluationKeys, device: torch.device, leaf_order: bool) -> Tensor:
    """Returns the bootstrap key in the Fourier domain: [step, polynomial, level, output, point].

    Each step is one GGSW ciphertext. The values are divided by N/2, so that the inverse FFTs need
    no scaling. `leaf_order` asks for the bit-reversed order of the GPU kernels.
    """
    words, points = key.bootstrap_key(), key.parameters.polynomial_size // 2
    factors = twist(2 * points, device) / points
    order = torch.from_numpy(_bit_reversal(points) if leaf_order else np.arange(points)).to(device)
    spectrum = torch.empty((*words.shape[:-1], points), dtype=torch.complex128, device=device)
    for part, values in zip(
        words.split(_GGSWS_AT_ONCE), spectrum.split(_GGSWS_AT_ONCE), strict=True
    ):
        values.copy_(transform(part.to(device), factors)[..., order])
    return spectrum


def twiddles(points: int) -> np.ndarray:
    """Returns w for each node of the tree. The root is 1, and m has children 2m and 2m + 1."""
    widths = (1 << depth for depth in range(points.bit_length() - 1))
    half_turns = [(1 + 4 * _bit_reversal(width)) / (4 * width) for width in widths]
    values: np.ndarray = np.exp(1j * np.pi * np.concatenate([[0], *half_turns]))
    return values


def _bit_reversal(count: int) -> np.ndarray:
    return np.arange(count).reshape((2,) * (count.bit_length() - 1)).T.ravel()
