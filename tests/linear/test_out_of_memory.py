"""Real allocations that fail: expanded tensors ask for more than any address space holds."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

import inspan
from inspan.compat.cublas_ops import CublasLinear, cublas_half_matmul
from inspan.linear import MLP, Linear, fuse, linear, operators
from inspan.linear.backends import select_backend
from inspan.linear.backends.cuda.gemm import cublaslt
from tests.linear import providers

HUGE = 1 << 52


@contextmanager
def running_out():
    with pytest.raises(inspan.OutOfMemoryError, match="allocate") as caught:
        yield
    assert isinstance(caught.value, torch.OutOfMemoryError)


def rows(count, device, dtype=torch.float16):
    return torch.ones(8, device=device, dtype=dtype).expand(count, 8)


def hooked():
    mlp = MLP(8, 8)
    mlp.fc1.register_forward_hook(lambda module, inputs, y: y)
    return mlp


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "build",
    [
        lambda: Linear(8, 8, activation="gelu"),
        lambda: MLP(8, 8),
        hooked,
        lambda: fuse(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)), report=None),
        lambda: CublasLinear(8, 8),
    ],
)
def test_in_a_call(any_device, build, dtype, training):
    model = build().to(any_device, dtype)
    with torch.set_grad_enabled(training):
        expected = model(rows(2, any_device, dtype))
        with running_out():
            model(rows(HUGE, any_device, dtype))
        assert torch.equal(model(rows(2, any_device, dtype)), expected)


def test_in_compiled_code(any_device, compile_):
    with running_out():
        compile_(linear)(rows(HUGE, any_device), rows(8, any_device))


def test_in_a_conversion(any_device):
    x, weight = rows(2, any_device), rows(HUGE, any_device, torch.float32)
    with running_out():
        cublas_half_matmul(x, weight)
    with running_out(), torch.autocast(x.device.type, torch.float16):
        linear(x, weight)


def test_in_making_a_layer(any_device):
    providers.skip_without_fp8(any_device)
    for kind in Linear, MLP, CublasLinear:
        with running_out():
            kind(8, HUGE, device=any_device)
    layer = Linear(8, 8)
    layer.weight = nn.Parameter(rows(HUGE, any_device))
    for method in layer.float, layer.quantize:
        with running_out():
            method()
    assert layer.precision == "full"


@pytest.mark.parametrize(
    "build",
    [
        lambda device: Linear(8, 8, device=device, activation="gelu"),
        lambda device: MLP(8, 8, device=device),
        lambda device: MLP(8, 8, devices=[device] * 2),
    ],
)
def test_in_a_backward_pass(any_device, monkeypatch, build):
    loss = build(any_device).half()(rows(2, any_device)).sum()
    for name in "ACTIVATION_BACKWARD", "GEMM_ACTIVATION_BACKWARD":
        monkeypatch.setattr(operators, name, lambda x, *rest: x.new_empty(HUGE))
    backend = type(select_backend(torch.device(any_device), torch.float16))
    monkeypatch.setattr(backend, "gemm_activation_backward", lambda _, x, *rest: x.new_empty(HUGE))
    with running_out():
        loss.backward()


def test_on_a_member_of_a_split_mlp(any_device):
    mlp = MLP(8, 16, dtype=torch.float16, devices=[any_device] * 2)
    with running_out():
        mlp(rows(HUGE, any_device))


@pytest.mark.gpu
def test_in_cublaslt():
    assert isinstance(cublaslt._error("Create", 3), inspan.OutOfMemoryError)
