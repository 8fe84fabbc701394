from functools import partial

import pytest
import torch

from inspan.linear.backends.cuda import host_time
from tests.linear import providers

INDIRECT_CALL_SECONDS = host_time.INDIRECT_CALL_SECONDS


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def small_calls_are_fused(monkeypatch):
    """In training or compiled, a GPU would leave these tests' small calls to torch."""
    monkeypatch.setattr(host_time, "INDIRECT_CALL_SECONDS", 0)


@pytest.fixture
def small_calls_go_to_torch(monkeypatch, small_calls_are_fused):
    """As they do for users."""
    monkeypatch.setattr(host_time, "INDIRECT_CALL_SECONDS", INDIRECT_CALL_SECONDS)


@pytest.fixture(params=["cpu", *(pytest.param(p, marks=pytest.mark.gpu) for p in providers.NAMES)])
def device(request):
    """The reference back end, and then each provider of the CUDA one."""
    if request.param == "cpu":
        yield "cpu"
    else:
        with providers.forcing(request.param):
            yield providers.GPU


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def any_device(request):
    """Each back end, left to choose its own kernels."""
    return "cpu" if request.param == "cpu" else providers.GPU


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture
def compile_():
    """Inductor would add a C++ compiler and many seconds, and sees only opaque calls here."""
    torch.compiler.reset()
    return partial(torch.compile, fullgraph=True, backend="aot_eager")
