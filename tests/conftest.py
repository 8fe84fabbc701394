import gc
import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.distributed.jobs import ALL

LONGEST = (
    "tests/stress/test_memory.py",
    "tests/fhe/scheme/test_failure_bound.py",
    "tests/distributed/test_on_ranks.py",
    "tests/core/cpu/test_narrow_cpus.py",
    "tests/stress/test_caches.py",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Tests compare calls bit for bit, so no linear layer may change its kernel between two of them.
os.environ.setdefault("INSPAN_AUTOTUNE", "wait")

# On its first use of a GPU, JAX would take three quarters of its memory from all other tests.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# A shell's background jobs start with SIGINT ignored, and would pass that on to subprocesses.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """No collection walks what the test modules import. Later objects are collected as usual."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True, scope="session")
def quick_subprocesses():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("startup")), prepend=os.pathsep)
        yield


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no core is left idle while another runs one of them.

    NCCL ranks that share a GPU go last. Their kernels spin, which slows every other use of it.
    """
    items.sort(key=lambda item: (ALL in item.name, not item.nodeid.startswith(LONGEST)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def no_work_left_behind():
    """A GPU tells of a fault only when asked, so the next test would take the blame."""
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@pytest.fixture(autouse=True)
def no_ambient_devices(monkeypatch):
    monkeypatch.delenv("INSPAN_DEVICES", raising=False)


@pytest.fixture
def mock_gpus(request):
    """Four strict GPUs on the CPU. An indirect parameter gives `mocked_gpus` other options."""
    from tests.mock_cuda import mocked_gpus

    with mocked_gpus(**getattr(request, "param", {})) as machine:
        yield machine


def _pool(*devices):
    marks = [pytest.mark.gpu] if "cuda:0" in devices else []
    return pytest.param(list(devices), id="+".join(devices), marks=marks)


POOLS = [
    _pool("cpu"),
    _pool("cpu", "cpu"),
    _pool("cpu", "cpu", "cpu"),
    _pool("cuda:0"),
    _pool("cuda:0", "cuda:0"),
    _pool("cuda:0", "cpu"),
    _pool("cpu", "cuda:0", "cuda:0"),
]


@pytest.fixture(params=POOLS)
def devices(request):
    return request.param
