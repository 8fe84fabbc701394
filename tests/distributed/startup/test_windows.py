"""Torch as it is built for Windows: with no `HashStore`, and no libuv for its `TCPStore`."""

import json
import socket

import pytest
from torch.distributed import TCPStore

from tests.distributed import jobs

pytestmark = pytest.mark.slow

WINDOWS = """
import os, torch, torch.distributed as module
from importlib import import_module

class WithoutLibuv(module.TCPStore):
    def __init__(self, *arguments, use_libuv=True, **options):
        if use_libuv:
            raise module.DistStoreError(
                "use_libuv was requested but PyTorch was build without libuv support"
            )
        super().__init__(*arguments, use_libuv=False, **options)

del module.HashStore, torch._C._distributed_c10d.HashStore, os.sched_yield, os.memfd_create
module.TCPStore = import_module("torch.distributed.rendezvous").TCPStore = WithoutLibuv
"""
SUM = f"""{WINDOWS}
import inspan.distributed as dist
for _ in range(2):
    world = dist.init(timeout=30)
    dist.all_reduce(z := torch.tensor(1j * (world.rank + 1)), group=dist.new_group())
    print("sum", z.item(), world.map(lambda item, device: -item, [1, 2, 3]))
    dist.barrier(), dist.destroy_process_group()
"""


def test_one_process():
    assert jobs.output_of(["-c", SUM], 1).count("sum 1j [-1, -2, -3]") == 2


def test_ranks_whose_launcher_keeps_the_store():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    agent = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    output = jobs.output_of(["-c", SUM], 2, MASTER_PORT=port, TORCHELASTIC_USE_AGENT_STORE=True)
    assert output.count("sum 3j [-1, -2, -3]") == 4
    assert agent.num_keys() > 2


@pytest.mark.parametrize(("launcher", "checks"), [("del os.environ['RANK']", 0), ("", 1)])
def test_the_doctor(launcher, checks):
    program = f"{WINDOWS}{launcher}\nfrom inspan.cli import app, checks\n"
    program += "checks.CHECKS.clear(); app()"
    report = json.loads(jobs.output_of(["-c", program, "doctor", "--json"], 1 + checks))
    assert report["backends"]["gloo"] is None
    assert [check["status"] for check in report["checks"]] == ["ok"] * checks
