import importlib
import uuid

import pytest

from inspan.core.memory import Memory
from inspan.quantum.statevector.adjoint import FinalStates
from tests.quantum.programs import small_slabs


@pytest.fixture(
    params=[
        pytest.param({"devices": "cpu"}, id="cpu"),
        pytest.param({"devices": "cpu", "backend": "reference"}, id="reference"),
        pytest.param({"devices": "cuda:0"}, id="cuda", marks=pytest.mark.gpu),
        pytest.param(
            {"devices": "cuda:0", "backend": "reference"},
            id="reference-cuda",
            marks=pytest.mark.gpu,
        ),
    ]
)
def backend(request):
    """The device's keyword arguments for each back end."""
    return request.param


@pytest.fixture(params=["autograd", "torch"])
def interface(request):
    return request.param


@pytest.fixture
def jax(monkeypatch):
    """In double precision. Its context manager for that does not reach callbacks' threads."""
    module = pytest.importorskip("jax")
    if module.__version_info__ >= (0, 11):  # PennyLane 0.45 calls what that release dropped.
        concrete = importlib.import_module("jax._src.core").is_concrete
        monkeypatch.setitem(vars(module.core), "is_concrete", concrete)
    module.config.update("jax_enable_x64", True)
    yield module
    module.config.update("jax_enable_x64", False)


@pytest.fixture
def partition_small_jobs(monkeypatch):
    """Cuts jobs that are small enough for the oracle as if they were large."""
    monkeypatch.setattr("inspan.quantum.scheduling.partition.MIN_WORK", 1)
    monkeypatch.setattr("inspan.quantum.scheduling.roster.MIN_WORK", 1)
    monkeypatch.setattr("inspan.quantum.scheduling.roster.GPU_SPEED", 1)
    monkeypatch.setattr("inspan.quantum.scheduling.team_size.fewest_members", len)


@pytest.fixture
def slabs_for_small_shards():
    with small_slabs():
        yield


@pytest.fixture
def limit_memory(monkeypatch):
    """Leaves room for so many bytes of states: for all members, or for each on its own."""

    def limit(state_bytes, table_bytes=0, apart=False):
        free = int(state_bytes * 8 / 7) + 8  # an eighth is held in reserve
        monkeypatch.setattr("inspan.quantum.scheduling.dispatch.SMALL_BYTES", 0)
        monkeypatch.setattr("inspan.quantum.compiler.tables._TABLE_BYTES", table_bytes)
        monkeypatch.setattr(
            "inspan.quantum.scheduling.memory.memory_of", lambda _: Memory(free, free)
        )
        if apart:
            monkeypatch.setattr(
                "inspan.quantum.scheduling.memory.memory_name", lambda _: uuid.uuid4()
            )
        return free

    return limit


@pytest.fixture
def forward_passes(monkeypatch):
    """One entry for each time that the engine runs a circuit, or records it for a replay."""
    runs, start = [], FinalStates.__init__
    monkeypatch.setattr(FinalStates, "__init__", lambda *given: runs.append(start(*given)))
    return runs
