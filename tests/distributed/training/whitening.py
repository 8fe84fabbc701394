"""An oracle for `ComplexBatchNorm`: one channel at a time, by eigendecomposition in float64."""

import torch
from torch import nn


def columns(z):
    """[channel, part, value]"""
    parts = torch.view_as_real(z.to(torch.complex128).resolve_conj())
    return parts.transpose(0, 1).flatten(1, -2).mT


def statistics(z, correction=0):
    channels = columns(z)
    return channels.mean(2), torch.stack([each.cov(correction=correction) for each in channels])


def whitened(z, weight=None, bias=None, eps=1e-5, given=None):
    results = []
    for c, (x, mean, covariance) in enumerate(
        zip(columns(z), *given or statistics(z), strict=True)
    ):
        values, vectors = torch.linalg.eigh(covariance.double())
        y = vectors @ torch.diag((values + eps).rsqrt()) @ vectors.T @ (x - mean[:, None])
        y = y if weight is None else weight[c].double() @ y
        y = y if bias is None else y + bias[c, :, None]
        results.append(torch.complex(*y).view(z[:, c].shape))
    return torch.stack(results, 1)


def correlated(*shape, dtype=torch.complex128, seed=0):
    """Its parts have unequal variances, and are correlated."""
    z = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))
    return 2 * z + (0.5 + 1j) * z.conj() + (1 - 2j)


def randomised(layer):
    torch.manual_seed(1)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer
