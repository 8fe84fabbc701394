"""The order of a pool's work and its caller's."""

import threading

import pytest
import torch

import inspan
from inspan.core import transfer
from tests.mock_cuda import Violation


@pytest.mark.parametrize("names", ["cuda:1,cuda:2", "cuda:2,cuda:3", "cuda:1,cpu", "cpu"])
def test_members_follow_the_callers_side_stream_on_any_gpu(mock_gpus, names):
    mock_gpus.forbidden = {0}
    pool, source = inspan.Pool(names), torch.device("cuda:1")
    everyone = threading.Barrier(pool.size)

    def total(item, device):
        try:
            local = item.to(device)
        finally:  # A member that has ended would have waited for the caller's stream.
            everyone.wait(60)
        return local.sum().item()

    for stream in torch.cuda.Stream(source), torch.cuda.default_stream(source):
        with torch.cuda.stream(stream):
            items = torch.ones(pool.size, 3, device=source)
            assert pool.map(total, items) == [3] * pool.size
            items.zero_()


def test_members_read_one_gpu_on_streams_of_their_own(mock_gpus):
    tensor = torch.ones(3, device="cuda:0")
    inspan.Pool().run(lambda group: tensor.to(group.device))
    copies = [work.queue for work in mock_gpus.log if work.name.startswith("cuda:0 to")]
    assert len({mock_gpus.current_queue(0), *copies}) == 1 + len(copies) == 4


@pytest.mark.parametrize("names", ["cuda:1,cuda:2", "cuda:2,cuda:3", "cpu"])
def test_the_caller_follows_what_members_did_on_any_gpu(mock_gpus, names):
    pool = inspan.Pool(names)
    with torch.cuda.stream(torch.cuda.Stream(1)):
        tensor = torch.zeros(pool.size, device="cuda:1")
        pool.run(lambda group: tensor[group.rank].add_(1))
        assert tensor.sum().item() == pool.size


def test_a_call_starts_only_the_gpus_that_it_uses(mock_gpus):
    mock_gpus.forbidden = {0, 3}
    pool = inspan.Pool("cuda:1,cuda:2,cuda:3")
    assert pool.map(lambda n, device: torch.ones(n, device="cuda").sum().item(), [2, 3]) == [2, 3]
    mock_gpus.forbidden = {0, 1, 2, 3}
    assert inspan.Pool("cpu").map(lambda n, device: -n, [1]) == [-1]


@pytest.mark.parametrize("route", ["cpu cuda:1", "cuda:1 cpu", "cuda:1 cuda:2"])
def test_copies_through_pinned_memory(mock_gpus, route, monkeypatch):
    monkeypatch.setattr(transfer, "STAGING_BYTES", 300_000)
    mock_gpus.forbidden, mock_gpus.has_peer_access = {0}, False
    here, there = map(torch.device, route.split())
    source = torch.randn(700, 301, dtype=torch.complex128, device=here).conj().T
    assert torch.equal(transfer.copy_to(there, source).cpu(), source.cpu())
    parts = [work for work in mock_gpus.log if " to " in work.name and work.nbytes <= 300_000]
    assert sum(work.nbytes for work in parts) == source.nbytes * route.count("cuda")


def test_the_mock_notices_a_collective_that_does_not_wait(mock_gpus, monkeypatch):
    monkeypatch.setattr(transfer, "wait", lambda event, device: None)
    with pytest.raises(Violation, match=r"not ordered after the write by ones"):
        inspan.Pool().run(lambda group: group.all_reduce(torch.ones(4, device=group.device)))
    mock_gpus.violations.clear()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cpu", "cuda:0", "cuda:1"])
def test_a_real_copy_waits_for_a_slow_side_stream(name):
    if name == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    pool, tensor = inspan.Pool(name), torch.zeros(1, device="cuda:0")
    pool.map(lambda item, device: item.to(device).item(), [tensor])  # Starting a GPU would wait.
    with torch.cuda.stream(torch.cuda.Stream("cuda:0")):
        tensor.fill_(0)
        torch.cuda._sleep(200_000_000)
        tensor.fill_(7)
        assert pool.map(lambda item, device: item.to(device).item(), [tensor]) == [7]
