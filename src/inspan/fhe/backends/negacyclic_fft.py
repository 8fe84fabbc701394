"""Polynomials modulo X^N + 1 as their values at N/2 roots, where products are pointwise.

Coefficients j and j + N/2 fold into one complex number, which leaves a polynomial modulo
X^(N/2) − i. The GPU halves that modulus again and again: node m of a binary tree splits
X^2h − w² into X^h − w and X^h + w, with w = `twiddles[m]`. Leaves come out in bit-reversed order.

A product of digits and key is about 2⁴⁵, and errs by a deviation of 2⁻⁶. Rounding is thus exact.
"""

import numpy as np
import torch
from torch import Tensor

from inspan.fhe.scheme.evaluation_keys import EvaluationKeys

_STEPS_AT_ONCE = 64  # bounds the temporaries


def twist(size: int, device: torch.device) -> Tensor:
    angles = torch.arange(size // 2, dtype=torch.float64, device=device) * (torch.pi / size)
    return torch.polar(torch.ones_like(angles), angles)


def transform(polynomials: Tensor, twist: Tensor) -> Tensor:
    """The values at exp(iπ(4f + 1)/N), in the order of f."""
    folded = torch.complex(*polynomials.double().chunk(2, dim=-1))
    values: Tensor = torch.fft.ifft(folded * twist, norm="forward")
    return values


def key_spectrum(key: EvaluationKeys, device: torch.device, leaf_order: bool) -> Tensor:
    """[step, polynomial, level, output, point], divided by N/2 so that no inverse has to be."""
    words, points = key.bootstrap_key(), key.parameters.polynomial_size // 2
    factors = twist(2 * points, device) / points
    order = torch.from_numpy(_bit_reversal(points) if leaf_order else np.arange(points)).to(device)
    spectrum = torch.empty((*words.shape[:-1], points), dtype=torch.complex128, device=device)
    for part, values in zip(
        words.split(_STEPS_AT_ONCE), spectrum.split(_STEPS_AT_ONCE), strict=True
    ):
        values.copy_(transform(part.to(device), factors)[..., order])
    return spectrum


def twiddles(points: int) -> np.ndarray:
    """The root is node 1, and the children of node m are 2m and 2m + 1."""
    widths = (1 << depth for depth in range(points.bit_length() - 1))
    turns = [(1 + 4 * _bit_reversal(width)) / (4 * width) for width in widths]
    values: np.ndarray = np.exp(1j * np.pi * np.concatenate([[0], *turns]))
    return values


def _bit_reversal(count: int) -> np.ndarray:
    return np.arange(count).reshape((2,) * (count.bit_length() - 1)).T.ravel()
