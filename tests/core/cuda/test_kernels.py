"""Compiling, caching and launching CUDA kernels."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import inspan
from inspan.core.cuda import driver, nvrtc
from inspan.core.cuda.launch import Kernel
from inspan.core.cuda.nvrtc import Source, compile_source

SCALE = """
#include "factor.cuh"
extern "C" __global__ void scale(float *values, long long count, float extra) {
  if (threadIdx.x < count) values[threadIdx.x] = values[threadIdx.x] * FACTOR + SHIFT + extra;
}
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INSPAN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def source(tmp_path, cache):
    (tmp_path / "scale.cu").write_text(SCALE)
    (tmp_path / "factor.cuh").write_text("constexpr float FACTOR = 3;")
    return Source(tmp_path / "scale.cu", (("SHIFT", 1),))


@pytest.fixture
def compilations(monkeypatch):
    calls, compile_now = [], nvrtc._compile
    monkeypatch.setattr(nvrtc, "_compile", lambda *args: calls.append(args) or compile_now(*args))
    return calls


def test_the_cache_is_keyed_by_all_that_matters(source, compilations, monkeypatch):
    first = compile_source(source, 90)
    assert first.startswith(b"\x7fELF")
    assert (compile_source(source, 90), len(compilations)) == (first, 1)

    compile_source(source, 80)
    compile_source(Source(source.path, (("SHIFT", 2),)), 90)
    source.path.with_name("factor.cuh").write_text("constexpr float FACTOR = 4;")
    compile_source(source, 90)
    source.path.write_text(SCALE + "\n")
    compile_source(source, 90)
    monkeypatch.setattr(nvrtc, "nvrtc_version", lambda: (99, 0))
    compile_source(source, 90)
    assert len(compilations) == 6


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b"?" + b[100:]]
)
def test_a_damaged_entry_is_rebuilt(source, cache, compilations, damage):
    expected = compile_source(source, 90)
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compile_source(source, 90) for _ in range(2)] == [expected] * 2
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_only_costs_time(source, cache):
    cache.write_text("a file, where the folder should be")
    assert compile_source(source, 90).startswith(b"\x7fELF")


def test_racing_writers_leave_one_entry(source, cache):
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(compile_source, [source] * 4, [90] * 4))) == 1
    assert len(list(cache.iterdir())) == 1


def test_a_compile_error_shows_the_log(source):
    with pytest.raises(
        inspan.DeviceError, match=r'(?s)scale\.cu did not compile.*"SHIFT" is undefined'
    ):
        compile_source(Source(source.path), 90)


@pytest.mark.gpu
def test_a_kernel_runs_on_the_current_stream_of_any_thread(source):
    values = torch.zeros(4, device="cuda:0")
    kernel = Kernel(source, "scale", values.device)

    def launch():
        with torch.cuda.stream(torch.cuda.Stream()):
            values.fill_(0)
            torch.cuda._sleep(100_000_000)
            values.fill_(2)
            kernel(values, 3, np.float32(0.5), blocks=1, threads=32)
            return values.tolist()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(launch).result() == [7.5, 7.5, 7.5, 2]


@pytest.mark.gpu
def test_a_launch_leaves_a_new_thread_with_a_context(source):
    kernel = Kernel(source, "scale", torch.device("cuda:0"))

    def current_context():
        return int(driver.call("cuCtxGetCurrent")[0])

    def launch():
        before = current_context()
        kernel(None, 0, np.float32(0), blocks=1, threads=32)
        return before, current_context()

    torch.zeros(1, device="cuda:0")
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(launch).result() == (0, current_context())


@pytest.mark.gpu
def test_bad_launches_are_errors(source):
    kernel = Kernel(source, "scale", torch.device("cuda:0"))
    with pytest.raises(inspan.DeviceError, match="runs on cuda:0, but got a tensor on cpu"):
        kernel(torch.zeros(4), 4, np.float32(0), blocks=1, threads=32)
    with pytest.raises(inspan.DeviceError, match=r"Launching scale .* 4096 threads .* failed"):
        kernel(None, 0, np.float32(0), blocks=1, threads=4096)
