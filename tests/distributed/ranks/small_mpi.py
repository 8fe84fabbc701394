"""Ranks whose MPI has the least tags that the standard allows, and counts of one digit."""

import pytest
import torch

import inspan.distributed as dist
from inspan.distributed.runtime.communicator import communicator_of
from inspan.distributed.transports import mpi

MAX_COUNT, MAX_TAG = 9, 32767


class Strict:
    """A communicator that refuses what is beyond those limits."""

    def __init__(self, communicator):
        self._communicator = communicator

    def __getattr__(self, name):
        def checked(*arguments):
            if name in ("Isend", "Irecv"):
                assert arguments[2] <= MAX_TAG
            for message in arguments:
                if isinstance(message, list | tuple):
                    assert max(numbers_in(*message)) <= MAX_COUNT, (name, message)
            return getattr(self._communicator, name)(*arguments)

        return checked


def numbers_in(memory, *description):
    """A message's counts and offsets."""
    if len(description) == 1:
        return [len(memory) // description[0].size]
    return torch.tensor(description[:-1]).flatten().tolist()


def ramp(rank, count):
    return torch.arange(count) + 1000 * rank


def check_collectives(rank):
    dist.all_reduce(total := ramp(rank, 25))
    assert torch.equal(total, ramp(0, 25) + ramp(1, 25))
    dist.broadcast(copy := ramp(rank, 27), 1)
    assert torch.equal(copy, ramp(1, 27))
    for count in 1, 9, 25:
        dist.all_gather_single(both := ramp(0, 2 * count), ramp(rank, count))
        assert torch.equal(both, torch.cat([ramp(0, count), ramp(1, count)]))
    # In the first, only one side of each rank's exchange is large.
    for sizes in [[0, 25], [1, 0]], [[3, 9], [25, 4]], [[0, 0], [0, 0]]:
        incoming = [row[rank] for row in sizes]
        output = ramp(9, sum(incoming))
        dist.all_to_all_single(output, ramp(rank, sum(sizes[rank])), incoming, sizes[rank])
        parts = [ramp(peer, sum(row)).split(row)[rank] for peer, row in enumerate(sizes)]
        assert torch.equal(output, torch.cat(parts))


def check_messages(rank):
    tags = 0, MAX_TAG // 3 - 1
    if rank == 0:
        with pytest.raises(dist.BackendError, match="tags must be under 10922, but got 10922"):
            dist.send(ramp(0, 1), 1, tag=10922)
        assert all(work.wait() for work in [dist.isend(ramp(t, 25), 1, tag=t) for t in tags])
    else:
        for tag in reversed(tags):
            assert dist.recv(box := ramp(9, 25), tag=tag) == 0
            assert torch.equal(box, ramp(tag, 25))


if __name__ == "__main__":
    mpi._MAX_COUNT, mpi._largest_tag = MAX_COUNT, lambda: MAX_TAG
    world = dist.init("mpi", timeout=30)
    communicator = communicator_of(None)
    communicator.host()._communicator = Strict(communicator.host()._communicator)
    check_collectives(world.rank)
    communicator.message_numbers = iter(range(MAX_TAG, 2 * MAX_TAG))
    for communicator.check in True, False:
        check_messages(world.rank)
    print("passed")
