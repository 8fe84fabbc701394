"""Streams, threads, devices and graphs."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from inspan.linear import MLP, linear
from inspan.linear.backends.cuda.gemm import timing
from tests.linear import providers
from tests.linear.oracle import operands, relative_error, stock

pytestmark = pytest.mark.gpu

DEEP = 16, 16384, 72  # cuBLASLt uses split-K, which needs a workspace


@pytest.fixture(params=providers.NAMES)
def provider(request):
    with providers.forcing(request.param):
        yield


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@pytest.mark.parametrize("size", [DEEP, (67, 45, 131)])
def test_threads_on_streams_of_their_own(provider, size):
    cases = [operands(*size, providers.GPU) for _ in range(4)]
    expected = [linear(*case, "gelu_tanh") for case in cases]
    torch.cuda.synchronize()

    def work(case):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros_like(case[0])
            torch.cuda._sleep(10_000_000)
            x.copy_(case[0])
            return torch.stack([linear(x, *case[1:], "gelu_tanh") for _ in range(50)]).cpu()

    with ThreadPoolExecutor(4) as threads:
        for found, wanted in zip(threads.map(work, cases), expected, strict=True):
            assert (found == wanted.cpu()).all()


@pytest.mark.parametrize("precision", ["full", "fp8"])
@pytest.mark.parametrize("width", [2048, 1001])
def test_a_kernel_that_starts_early_waits_for_its_input(provider, width, precision):
    if precision == "fp8":
        providers.skip_without_fp8(providers.GPU)
    first, weight, bias = operands(256, width, width, providers.GPU)

    def chain(after_each):
        x = first
        for _ in range(12):
            x = linear(x, weight, bias, "gelu_tanh", precision)
            after_each()
        return x

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(50_000_000)  # so that all are queued before the first starts
    assert torch.equal(chain(lambda: None), expected)


@pytest.mark.parametrize("width", [2048, 1001])
def test_so_do_those_of_the_backward_pass(provider, width):
    mlp = MLP(width, width, device=providers.GPU, dtype=torch.bfloat16, activation="gelu_tanh")
    x = torch.randn(256, width).to(mlp.fc1.weight).requires_grad_()

    def chain(after_each):
        gradient = x.detach()
        for _ in range(6):
            (gradient,) = torch.autograd.grad(mlp(x), x, gradient)
            after_each()
        return gradient

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(100_000_000)
    assert expected.any()
    assert torch.equal(chain(lambda: None), expected)


@pytest.mark.filterwarnings("error:.*no current CUDA context")
def test_a_thread_with_no_current_device(provider):
    tensors = operands(64, 64, 64, providers.GPU)
    expected = linear(*tensors, "gelu_tanh")
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(linear, *tensors, "gelu_tanh").result(), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_another_device_than_the_current_one(provider):
    tensors = operands(67, 45, 131, "cuda:1")
    assert relative_error(linear(*tensors), stock(*(t.double() for t in tensors))) < 1e-3
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("size", [DEEP, (67, 45, 131)])
def test_a_graph_outlives_an_earlier_one(provider, size):
    x, weight, bias = operands(*size, providers.GPU)
    linear(x, weight, bias, "gelu")
    dropped, (graph, y) = (capture(lambda: linear(x, weight, bias, "gelu")) for _ in range(2))
    del dropped
    gc.collect()
    torch.cuda.empty_cache()
    bystander = torch.full((64 << 20,), 7, dtype=torch.uint8, device=providers.GPU)
    x.neg_()
    graph.replay()
    assert torch.equal(y, linear(x, weight, bias, "gelu"))
    assert (bystander == 7).all()


def test_a_training_step_in_a_graph(provider):
    mlp = MLP(64, 136, device=providers.GPU, dtype=torch.bfloat16, activation="gelu_tanh")
    x = torch.randn(72, 64).to(mlp.fc1.weight)

    def step():
        return torch.autograd.grad(mlp(x).square().sum(), list(mlp.parameters()))

    step()
    graph, gradients = capture(step)
    x.normal_()
    graph.replay()
    assert all(map(torch.equal, gradients, step()))


def test_nothing_is_timed_during_a_capture(monkeypatch, tmp_path):
    monkeypatch.setenv("INSPAN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(timing, "fastest", lambda *arguments: pytest.fail("timed"))
    tensors = operands(640, 648, 656, providers.GPU)
    graph, y = capture(lambda: linear(*tensors, "gelu"))
    graph.replay()
    assert relative_error(y, stock(*(t.double() for t in tensors), "gelu")) < 1e-3


@pytest.mark.parametrize(
    "model",
    ["Linear(64, 64)", "Linear(64, 64, activation='gelu')", "MLP(64, 64)"],
)
def test_a_first_backward_pass_does_not_warn(model):
    """Given its cotangent, the layer's backward pass is the first work of autograd's thread."""
    code = f"""
import torch
from inspan.linear import MLP, Linear
from inspan.linear.backends.cuda import host_time
host_time.INDIRECT_CALL_SECONDS = 0  # or the backward pass would be torch's, with torch's warning
x = torch.ones(64, 64, dtype=torch.float16, device="cuda")
{model}.to(x)(x).backward(x)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "CUDA context" not in result.stderr


def test_the_very_first_call_may_be_captured():
    code = """
import torch
from inspan.linear import linear
x, graph = torch.ones(2048, 301, dtype=torch.float16, device="cuda"), torch.cuda.CUDAGraph()
small = x[:8, :64].clone()
with torch.cuda.graph(graph):
    results = linear(x, x, None, "gelu"), linear(small, small)
graph.replay()
assert [y.unique().tolist() for y in results] == [[301], [64]]
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
