"""One of two ranks whose link goes down. No connection closes: the other host just falls silent.

It writes how each of its calls ended, and then fails, as a program would.
"""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

import inspan.distributed as dist

TIMEOUT = 5
LARGE = 1 << 23  # more than the sockets' buffers hold
CALLS = {
    "sum": lambda group: dist.all_reduce(torch.ones(1), group=group),
    "in flight": lambda group: dist.all_reduce(
        torch.ones(LARGE), group=group, async_op=True
    ).wait(),
    "message": lambda group: (dist.recv if group.rank() else dist.send)(
        torch.ones(LARGE), 1 - group.rank(), group
    ),
}


def set_link(state):
    subprocess.run(["ip", "link", "set", "far0", state], check=True)


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    world = dist.init("inspan", timeout=60)  # on a busy machine, the ranks may start far apart
    dist.destroy_process_group()
    world = dist.init("inspan", timeout=TIMEOUT)
    # Each call has its own group, since one that has failed refuses at once.
    calls = {name: partial(call, dist.new_group()) for name, call in CALLS.items()}
    for call in calls.values():
        call()

    def vanish(item, device):
        """Inside `map`, so that the rank goes on to ask the store for its next item."""
        if world.rank == 1:
            set_link("down")
            (folder / "down").touch()
        wait_for(folder / "down")

    def after_the_loss(call):
        wait_for(folder / "down")
        call()

    with ThreadPoolExecutor(len(calls) + 1) as threads:
        ends = {name: threads.submit(after_the_loss, call) for name, call in calls.items()}
        ends["map"] = threads.submit(world.map, vanish, range(2))
    errors = {name: repr(end.exception()) for name, end in ends.items()}
    (folder / f"{world.rank}.json").write_text(json.dumps(errors))
    wait_for(folder / f"{1 - world.rank}.json")
    if (world.backend, world.rank) == ("mpi", 1):
        set_link("up")  # Open MPI's mpiexec does not end until it has heard from each host.
    ends["map"].result()
