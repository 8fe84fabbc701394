"""Checks of ranks on two hosts: where they are, and what the link between them carries."""

import os
import socket
from contextlib import contextmanager

import psutil
import torch

import inspan.distributed as dist
from inspan.distributed.startup.launchers import read_launch
from tests.distributed.hosts.launchers import HOSTS

# Transports choose their way by the size, so there is a small one and a large one.
SIZES = 4 << 10, 4 << 20
SMALL_CALLS = 64  # so that their data outweighs their headers


def received():
    return psutil.net_io_counters(pernic=True)[f"{socket.gethostname()}0"].bytes_recv


@contextmanager
def link_carrying(least, most=torch.inf):
    """Bounds the bytes that reach this host during the block."""
    before = received()
    dist.barrier()
    yield
    dist.barrier()
    assert least <= received() - before <= most


def noise(rank, size):
    """Whole numbers, whose sums are exact."""
    return torch.randint(1 << 16, (size // 4,), generator=torch.manual_seed(rank)).float()


def assert_sums(world, ranks, size, calls=1, group=None, all_reduce=dist.all_reduce):
    for _ in range(calls):
        all_reduce(total := noise(world.rank, size), group=group)
        assert torch.equal(total, sum(noise(rank, size) for rank in ranks))


def check_each_host_has_half_of_the_ranks(world):
    half = world.size // 2
    places = world.run(lambda _: (socket.gethostname(), read_launch(os.environ).local_rank))
    assert places == [(host, local_rank) for host in HOSTS for local_rank in range(half)]


def check_sums_cross_the_link(world):
    for all_reduce in dist.all_reduce, torch.distributed.all_reduce:
        for size, calls in zip(SIZES, (SMALL_CALLS, 1), strict=True):
            with link_carrying(size * calls):
                assert_sums(world, range(world.size), size, calls, all_reduce=all_reduce)


def check_messages_cross_the_link(world):
    size, peer = SIZES[-1], (world.rank + world.size // 2) % world.size
    box = torch.empty(size // 4)
    batch = [
        dist.P2POp(dist.isend, noise(world.rank, size), peer),
        dist.P2POp(dist.irecv, box, peer),
    ]
    with link_carrying(size * world.size // 2):
        assert all(work.wait() for work in dist.batch_isend_irecv(batch))
    assert torch.equal(box, noise(peer, size))


def check_only_groups_that_span_the_hosts_use_the_link(world):
    size, half, ranks = SIZES[-1], world.size // 2, range(world.size)
    within, across = [ranks[:half], ranks[half:]], [ranks[first::half] for first in range(half)]
    for partition, bounds in (within, (0, size // 100)), (across, (size * half,)):
        groups = {members: dist.new_group(list(members)) for members in partition}
        (mine,) = (members for members in partition if world.rank in members)
        with link_carrying(*bounds):
            assert_sums(world, mine, size, group=groups[mine])
        dist.destroy_process_group(groups[mine])
