import psutil
import pytest
import torch

import inspan
from inspan.core import memory
from inspan.core.errors import require_extra

CPU = torch.device("cpu")


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


@pytest.mark.parametrize(
    "names", ["cpu,cpu", " CPU , cpu:0, ", "cpu cpu", ["cpu", CPU], (name for name in ["cpu"] * 2)]
)
def test_spellings(names):
    assert inspan.Pool(names).devices == (CPU, CPU)


@pytest.mark.usefixtures("two_gpus")
def test_the_default_is_the_variable_else_every_gpu(monkeypatch):
    assert repr(inspan.Pool()) == "Pool(['cuda:0', 'cuda:1'])"
    monkeypatch.setenv("INSPAN_DEVICES", "cuda:1,cpu,cuda")
    assert repr(inspan.Pool()) == "Pool(['cuda:1', 'cpu', 'cuda:0'])"


def test_the_default_without_a_gpu_is_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert inspan.Pool().devices == (CPU,)


@pytest.mark.usefixtures("two_gpus")
@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("gpu", "Unknown device 'gpu'.*has cpu, cuda:0, cuda:1"),
        ([0], "Unknown device 0"),
        ("cuda:-1", "Unknown device"),
        ("meta", "Unknown device"),
        ("cuda:2", "'cuda:2' is not available: the last cuda device has index 1"),
        ("xpu", "built without xpu"),
        ([], "at least one device"),
    ],
)
def test_bad_names(names, message):
    with pytest.raises(inspan.DeviceError, match=message):
        inspan.Pool(names)


def test_a_missing_gpu_is_not_swapped_for_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("INSPAN_DEVICES", "cuda:0")
    with pytest.raises(
        inspan.DeviceError, match=r"INSPAN_DEVICES='cuda:0'.*CUDA_VISIBLE_DEVICES is ''"
    ):
        inspan.Pool()


def test_a_missing_extra_says_what_to_install():
    with pytest.raises(ImportError, match=r"missing: absent\.child\).*pip install '\.\[cuda\]'"):
        require_extra("cuda", "torch", "absent.child")


def test_a_containers_limit_caps_the_host(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    (tmp_path / "membership").write_text("0::/job/step\n")
    (tmp_path / "job").mkdir()
    (tmp_path / "job/memory.stat").write_text("anon 300\nfile 500\nshmem 100\n")
    (tmp_path / "job/memory.max").write_text("1000\n")
    assert memory.memory_of(CPU) == (600, 1000)
    (tmp_path / "job/memory.max").write_text("max\n")
    assert memory.memory_of(CPU).total > 1 << 28


@pytest.mark.parametrize("controllers", ["memory", "cpu,memory"])
@pytest.mark.parametrize("visible", ["job", ""], ids=["on the host", "in a container"])
def test_a_limit_of_cgroup_v1_caps_the_host(controllers, visible, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    (tmp_path / "membership").write_text(f"5:pids:/other\n4:{controllers}:/job/step\n0::/\n")
    (group := tmp_path / "memory" / visible).mkdir(parents=True)
    usage = "rss 1\ntotal_rss 300\ntotal_cache 600\ntotal_shmem 100\n"
    for own, inherited, expected in ((1000, 1000, (600, 1000)), (2**63 - 4096, 900, (500, 900))):
        (group / "memory.limit_in_bytes").write_text(f"{own}\n")
        (group / "memory.stat").write_text(f"{usage}hierarchical_memory_limit {inherited}\n")
        assert memory.memory_of(CPU) == expected


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces these limits")
@pytest.mark.parametrize(("kind", "usage"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_ulimit_caps_the_host_for_this_process_alone(kind, usage):
    process, kind, room = psutil.Process(), getattr(psutil, kind), 256 << 20
    before, shared_name = process.rlimit(kind), memory.memory_name(CPU)
    process.rlimit(kind, (getattr(process.memory_info(), usage) + room, before[1]))
    try:
        free, own_name = memory.memory_of(CPU).free, memory.memory_name(CPU)
    finally:
        process.rlimit(kind, before)
    assert free == pytest.approx(room, rel=0.1)
    assert own_name != shared_name


@pytest.mark.parametrize(
    ("count", "text"),
    [(0, "0 B"), (1536, "1.5 KiB"), (1 << 36, "64 GiB"), (1 << 90, "about 2^90 bytes")],
)
def test_format_bytes(count, text):
    assert memory.format_bytes(count) == text
