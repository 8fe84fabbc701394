"""Forcing the CUDA back end to use one provider of GEMM kernels."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from inspan.linear.backends import select_backend
from inspan.linear.backends.cuda import host_time
from inspan.linear.backends.cuda.gemm import autotune, heuristics

GPU = "cuda:0"
NAMES = ("cublaslt", "cublaslt padded", "decoding", "hopper", "torch")


def skip_unless_available(provider):
    if provider == "hopper" and torch.cuda.get_device_capability(GPU) != (9, 0):
        pytest.skip("needs a Hopper card")
    if provider == "decoding" and torch.cuda.get_device_capability(GPU) < (8, 0):
        pytest.skip("needs Ampere or later")


def skip_without_fp8(device):
    if device != "cpu" and torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("needs a card with fp8")


@contextmanager
def forcing(provider, variant=0):
    """Yields the problems that took `provider`. Those that it does not support take the default."""
    skip_unless_available(provider)
    taken = []

    def candidates(problem):
        everything = list(heuristics.candidates(problem))
        if offered := [candidate for candidate in everything if candidate.provider == provider]:
            taken.append(problem)
            return iter([offered[variant % len(offered)]])
        return iter(everything)

    select_backend.cache_clear()
    try:
        with (
            mock.patch.multiple(autotune, candidates=candidates, _may_tune=lambda: False),
            mock.patch.object(host_time, "INDIRECT_CALL_SECONDS", 0),
        ):
            yield taken
    finally:
        select_backend.cache_clear()
