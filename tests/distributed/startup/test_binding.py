"""Which GPU each rank takes. Ranks are threads, and torch's fake back end stands in for NCCL."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as torch_distributed
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed import Backend

import inspan.distributed as dist
from inspan.distributed.runtime import binding
from inspan.distributed.startup import discovery, rendezvous
from inspan.distributed.startup.launchers import Launch
from inspan.distributed.transports import GPU_BACKENDS

NCCL_NAMES = ["nccl", "nccl2", "nccl-lazy", "nccl-legacy"]


class Process(threading.local):
    """What CUDA tells one rank."""

    current = None  # until CUDA has started
    uuids, buses, host = "abcd", range(4), "first"

    def properties(self, device):
        self.current = self.current or 0
        uuid, bus = self.uuids[device.index], self.buses[device.index]
        return SimpleNamespace(uuid=uuid, pci_domain_id=0, pci_bus_id=bus, pci_device_id=0)

    def set_device(self, device):
        self.current = getattr(device, "index", device)


@pytest.fixture
def process(monkeypatch):
    process = Process()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: process.current is not None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: process.current)
    monkeypatch.setattr(torch.cuda, "set_device", process.set_device)
    monkeypatch.setattr(torch.cuda, "get_device_properties", process.properties)
    monkeypatch.setattr(discovery, "host_identity", lambda: process.host)
    monkeypatch.setattr(discovery, "_probe_gpu", lambda name: None)
    yield process
    if dist.is_initialized():
        dist.destroy_process_group()
    process.current = None


def on_ranks(process, states, fn):
    def main(rank):
        vars(process).update(states[rank])
        return fn(rank)

    with ThreadPoolExecutor(len(states)) as threads:
        return list(threads.map(main, range(len(states))))


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        ([None, None, None], [0, 1, 2]),
        ([1, 0], [1, 0]),
        ([3, 2, 1, 0], [3, 2, 1, 0]),
        ([0, 0, 1, 1], [0, 0, 1, 1]),
        ([0, 0, 0], [0, 1, 2]),  # as after `get_device_name()`
        ([None, 0, None], [0, 1, 2]),
    ],
)
def test_a_rank_keeps_the_gpu_that_its_program_chose(process, current, expected):
    store, size = dist.HashStore(), len(current)

    def choose(rank):
        part = rendezvous.unused_part(store, rank, range(size))
        return binding.choose_device(part, rank, size, rank)

    for states, indices in (([2] * size, [2] * size), (current, expected)):  # in the same store
        states = [{"current": index} for index in states]
        chosen = on_ranks(process, states, choose)
        assert [device.index for device in chosen] == indices


def test_ranks_that_each_see_their_own_gpu_first(process):
    store, states = dist.HashStore(), [{"current": 0, "uuids": each} for each in ("abcd", "bcda")]
    chosen = on_ranks(process, states, lambda rank: binding.choose_device(store, rank, 2, rank))
    assert [device.index for device in chosen] == [0, 0]


def test_choosing_starts_no_gpu_and_keeps_to_the_named_devices(process, monkeypatch):
    assert binding.choose_device(dist.HashStore(), 5, 8, 1) == torch.device("cuda:1")
    assert not torch.cuda.is_initialized()
    monkeypatch.setenv("INSPAN_DEVICES", "cuda:2")
    process.current = 0
    assert binding.choose_device(dist.HashStore(), 0, 1, 0) == torch.device("cuda:2")
    with pytest.raises(dist.BackendError, match="needs a xpu device"):
        binding.choose_device(dist.HashStore(), 0, 1, 0, "xpu")


@pytest.mark.parametrize(
    ("second", "best"),
    [
        ({"uuids": "b", "buses": [1]}, "nccl"),
        ({}, "gloo"),
        ({"uuids": "b"}, "gloo"),  # two MIG slices of one card
        ({"uuids": "b", "host": "second"}, "nccl"),
        ({"host": "a container"}, "gloo"),
        ({"uuids": ""}, "gloo"),
    ],
)
@pytest.mark.filterwarnings("ignore:Not every rank")
def test_nccl_is_chosen_only_if_every_rank_has_its_own_card(process, second, best):
    store = dist.HashStore()

    def choose(rank):
        device = torch.device("cuda:0" if process.uuids else "cpu")
        return discovery.choose_backend(Launch("Slurm", rank, 2, 0, None), store, 2, device)

    assert on_ranks(process, [{}, second], choose) == [best] * 2


@pytest.fixture
def barriers(process, monkeypatch):
    """Lets torch make groups under NCCL's names, and lists the `device_ids` of their barriers."""
    for table in "backend_list", "backend_capability", "backend_type_map", "_plugins":
        monkeypatch.setattr(Backend, table, getattr(Backend, table).copy())
    monkeypatch.setattr(Backend, "NCCL", "torch's own")  # which this build refuses
    monkeypatch.setattr(Backend, "__new__", lambda cls, name: name)
    for name in NCCL_NAMES:
        Backend.backend_list.append(name)
        Backend.backend_capability[name] = ["cuda"]
        Backend.backend_type_map[name] = dist.ProcessGroup.BackendType.CUSTOM
        Backend._plugins[name.upper()] = Backend._BackendPlugin(
            lambda store, rank, size, timeout: FakeProcessGroup._create_internal(rank, size), False
        )
    seen = []
    monkeypatch.setattr(torch_distributed, "barrier", lambda group, _, ids: seen.append(ids))
    return seen


def made_by_torch(name="nccl"):
    torch_distributed.init_process_group(name, store=dist.HashStore(), rank=6, world_size=8)


@pytest.mark.parametrize("name", NCCL_NAMES)
def test_an_adopted_group_follows_the_local_rank(barriers, name, monkeypatch):
    for variable, value in {"RANK": "6", "WORLD_SIZE": "8", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(variable, value)
    made_by_torch(name)
    dist.barrier()
    assert repr(dist.init()) == f"<World: rank 6 of 8, on cuda:1, over {name}>"
    assert torch.cuda.current_device() == 1
    dist.barrier()
    assert barriers == [None, [1]]


def test_an_adopted_group_with_no_launcher_follows_its_rank(barriers):
    made_by_torch()
    assert dist.init().device == torch.device("cuda:2")


@pytest.mark.parametrize("index", [0, 3])
def test_an_adopted_group_keeps_its_bound_device(barriers, index):
    made_by_torch()
    dist.group.WORLD.bound_device_id = torch.device("cuda", index)
    assert dist.init().device.index == torch.cuda.current_device() == index
    dist.barrier()
    assert barriers == [None]


@pytest.mark.parametrize("name", [None, *NCCL_NAMES])
def test_a_barrier_names_this_ranks_gpu(barriers, process, name, monkeypatch):
    monkeypatch.setenv("INSPAN_DEVICES", "cuda:2")
    assert GPU_BACKENDS[dist.init(name).backend] == "cuda"
    assert dist.group.WORLD.bound_device_id is None, "so NCCL connects lazily"
    dist.barrier()
    on_ranks(process, [{"current": 0}], lambda _: dist.barrier())  # as in any new thread
    torch.cuda.set_device(0)
    dist.barrier()
    dist.barrier(device_ids=(3,))
    assert barriers == [[2], [2], [0], [3]]
