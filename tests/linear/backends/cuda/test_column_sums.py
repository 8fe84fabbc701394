"""The gradients of biases, on each back end."""

import random

import pytest
import torch

from inspan.linear.backends import select_backend
from inspan.linear.backends.cuda import column_sums
from inspan.linear.backends.cuda.gemm import hopper, torch_matmul
from tests.linear import providers
from tests.linear.backends.cuda.plans import context_on
from tests.linear.backends.cuda.problems import problem
from tests.linear.oracle import restrided


def integers(rows, columns, device, dtype):
    """Their sums are exact in float32, so each result has one right rounding."""
    return torch.randint(-8, 9, (rows, columns)).to(device, dtype)


def assert_sums(found, matrices, dtype):
    for sums, matrix in zip(found, matrices, strict=True):
        assert torch.equal(sums, matrix.double().sum(0).to(dtype))


@pytest.mark.parametrize("seed", range(12))
def test_random_groups(any_device, dtype, seed):
    rng = random.Random(seed)
    rows = rng.choice([0, 1, 33, 513, 2049, 4500])
    widths = rng.choices([8, 24, 37, 264, 768, 3080, 6344], k=1 + seed % 3)
    matrices = [integers(rows, width, any_device, dtype) for width in widths]
    backend = select_backend(torch.device(any_device), dtype)
    assert_sums(backend.column_sums(matrices), matrices, dtype)


def test_other_layouts(any_device, dtype):
    rng, backend = random.Random(0), select_backend(torch.device(any_device), dtype)
    plain = integers(70, 264, any_device, dtype)
    views = [restrided(plain, rng) for _ in range(8)]
    for view in *views, torch._neg_view(plain), plain[:1].expand(70, -1):
        assert_sums(backend.column_sums([plain, view]), [plain, view], dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [8, 37, 3080])
def test_partial_sums_in_float32(dtype, columns):
    partials = [integers(700, columns, providers.GPU, torch.float32) * 1.0625]
    assert_sums(column_sums.launch(context_on(providers.GPU), partials, dtype), partials, dtype)


@pytest.mark.gpu
def test_a_nan_spoils_only_its_column():
    matrix = integers(600, 264, providers.GPU, torch.bfloat16)
    matrix[599, 257] = torch.nan
    (sums,) = select_backend(matrix.device, matrix.dtype).column_sums([matrix])
    assert sums.isnan().nonzero().tolist() == [[257]]


@pytest.mark.parametrize("mock_gpus", [{"kernels": True}], indirect=True)
def test_a_group_is_one_launch_on_its_own_gpu(mock_gpus):
    matrices = [integers(5, width, "cuda:2", torch.float16) for width in (8, 256, 64)]
    mock_gpus.log.clear()
    found = select_backend(matrices[0].device, torch.float16).column_sums(matrices)
    assert [(work.name, work.queue.index) for work in mock_gpus.log] == [("column_sums", 2)]
    assert [sums.shape for sums in found] == [(8,), (256,), (64,)]


@pytest.mark.parametrize("provider", [hopper, torch_matmul])
@pytest.mark.parametrize("gated", [False, True])
def test_a_backward_gemm_that_launches_it_waits_for_it_to_compile(provider, gated):
    case = problem(mode="backward", gated=gated, transposed=True)
    found = {column_sums.source(case.dtype) in each.sources for each in provider.candidates(case)}
    assert found == {not gated}


def test_the_other_half_precision_is_not_read_as_float32(any_device):
    """The back end has the weight's dtype, which may change before the backward pass."""
    matrices = [integers(8, 16, any_device, torch.float16)]
    found = column_sums.launch(context_on(any_device), matrices, torch.bfloat16)
    assert_sums(found, matrices, torch.bfloat16)
