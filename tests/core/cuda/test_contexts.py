"""Kernels, graphs and fences on a GPU that is not the current one, on mock GPUs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import inspan
from inspan.core.cuda.allocation import allocator
from inspan.core.cuda.driver import Context, call, context_of
from inspan.core.cuda.graphs import Graph, StreamFence
from inspan.core.cuda.launch import Kernel
from inspan.core.cuda.nvrtc import Source
from tests.mock_cuda import Violation

SECOND, THIRD = torch.device("cuda:1"), torch.device("cuda:2")


@pytest.fixture
def load(mock_gpus, tmp_path):
    mock_gpus.forbidden = {0}
    mock_gpus.kernels["add"] = lambda total=None, term=None: term is None or total.add_(term)
    (path := tmp_path / "add.cu").write_text("__global__ void add(float *sum, const float *term)")
    return lambda device, starts_early=False: Kernel(Source(path), "add", device, starts_early)


@pytest.fixture
def expect(mock_gpus):
    def expect(message, function, *arguments, **options):
        with pytest.raises(Violation, match=message):
            function(*arguments, **options)
        mock_gpus.violations.clear()

    return expect


def launch_on(device, kernel):
    total, term = torch.zeros(2, device=device), torch.ones(2, device=device)
    return total, kernel.prepare(total, term, blocks=1, threads=2)


@pytest.mark.parametrize("starts_early", [False, True])
@pytest.mark.parametrize("current", [None, 1, 2])
@pytest.mark.parametrize("has_side_stream", [False, True])
def test_work_goes_to_its_own_device(load, starts_early, current, has_side_stream):
    def work():
        with torch.cuda.stream(torch.cuda.Stream(SECOND)) if has_side_stream else nullcontext():
            if current:
                torch.cuda.set_device(current)
            before = torch.cuda.current_device()
            kernel = load(SECOND, starts_early)
            total, launch = launch_on(SECOND, kernel)
            launch()
            Graph(SECOND, [launch, launch])()
            assert kernel.resident_blocks(32, 0)
            assert allocator(SECOND, (2,), torch.float32)().device == SECOND
            assert torch.cuda.current_device() == before
            return total.tolist()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(work).result() == [3, 3]


def test_each_member_loads_the_kernel_for_itself(load):
    def work(group):
        total, launch = launch_on(group.device, load(group.device))
        launch()
        group.all_reduce(total)
        return total.tolist()

    assert inspan.Pool("cuda:1,cuda:2,cuda:3").run(work) == [[3, 3]] * 3


@pytest.mark.parametrize("is_fenced", [True, False])
def test_a_fence_orders_a_graphs_replays_on_two_streams(load, expect, is_fenced):
    total, launch = launch_on(SECOND, load(SECOND))
    graph, fence = Graph(SECOND, [launch]), StreamFence(SECOND, total)
    graph()
    fence.leave()
    with torch.cuda.stream(torch.cuda.Stream(SECOND)):
        if not is_fenced:
            expect("add at .* writes on stream .* not ordered", graph)
            return
        fence.enter()
        graph()
        fence.leave()
    fence.wait()
    assert total.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("current", "message"), [(None, "no current context"), (2, "of cuda:1 is used in .* cuda:2")]
)
def test_the_mock_notices_a_missing_switch_of_context(load, expect, monkeypatch, current, message):
    _, launch = launch_on(SECOND, load(SECOND))
    graph, fence = Graph(SECOND, [launch]), StreamFence(SECOND, None)
    monkeypatch.setattr(Context, "run", lambda self, function, *rest: function(*rest))
    if current:
        torch.cuda.set_device(current)
    for work in launch, graph, fence.leave:
        expect(message, work)


def test_the_mock_notices_another_gpus_stream_or_memory(load, expect, monkeypatch):
    kernel, stranger = load(SECOND), torch.ones(2, device=THIRD)
    record = np.uint64(stranger.data_ptr() + 4).tobytes()
    expect("add on .* cuda:1 got memory of cuda:2", kernel.launch, record, 1, 1)
    with context_of(THIRD):
        expect("module of cuda:1", call, "cuModuleGetFunction", kernel.function - 1, b"add")
    monkeypatch.setattr(Context, "stream", lambda self: torch.cuda.Stream(THIRD).cuda_stream)
    expect("stream .* of cuda:2 is queued in the context of cuda:1", launch_on(SECOND, kernel)[1])
