"""Forcing the CUDA back end down one of its paths."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from inspan.linear.backends import select_backend
from inspan.linear.backends.cuda.gemm import autotune

GPU = "cuda:0"
PATHS = ("cublaslt", "cublaslt padded", "hopper", "stock")


def skip_unless(path):
    if path == "hopper" and torch.cuda.get_device_capability(GPU) != (9, 0):
        pytest.skip("needs a Hopper card")


def skip_without_fp8(device):
    if device != "cpu" and torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("needs a card with fp8")


@contextmanager
def forcing(path, variant=0):
    """Yields the problems that took `path`. Those that it cannot solve take the default."""
    skip_unless(path)
    taken = []

    def choose(problem, operands):
        options = list(autotune.options(problem))
        if on_path := [option for option in options if option.path == path]:
            taken.append(problem)
            return on_path[variant % len(on_path)].build(), True
        return options[0].build(), True

    select_backend.cache_clear()
    try:
        with mock.patch.object(autotune, "choose", choose):
            yield taken
    finally:
        select_backend.cache_clear()
