"""Times all_reduce beside torch's on two ranks: mpiexec -n 2 python -m benchmarks.distributed"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as torch_distributed
import typer

import inspan.distributed as dist
from benchmarks import report
from inspan.distributed.transports.shared_memory import DISABLING_VARIABLE

CALLS = {8: 200, 64 << 10: 100, 4 << 20: 10}  # by bytes, in each turn
ROUNDS = 41
# What torch does with the entry point, at the end of its import.
LOADING = """
import time, torch
from importlib.metadata import entry_points
(entry,) = entry_points(group="torch.backends", name="inspan")
start = time.perf_counter()
entry.load()()
print(time.perf_counter() - start)
"""


def seconds(call: Callable[[], object], count: int) -> float:
    call()
    torch_distributed.barrier()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def import_seconds() -> float:
    variables = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    command = [sys.executable, "-c", LOADING]
    return statistics.median(
        float(subprocess.check_output(command, env=variables)) for _ in range(5)
    )


def main() -> None:
    """Measure, then rewrite benchmarks/results/ and docs/benchmarks.md."""
    torch.set_num_threads(1)
    world = dist.init("inspan", check=True)
    if (world.size, world.backend) != (2, "mpi"):
        raise SystemExit("error: start this with mpiexec -n 2, and install the mpi extra.")
    torchs, groups = torch_distributed.new_group(backend="gloo"), {"mpi": None}
    groups["gloo"] = dist.new_group(backend="gloo")
    os.environ[DISABLING_VARIABLE] = "1"
    groups["tcp"] = dist.new_group(backend="gloo")
    sizes = []
    for size, count in CALLS.items():
        z = torch.zeros(size // 8, dtype=torch.complex64)
        calls = {
            "torch": partial(torch_distributed.all_reduce, z.view(torch.float32), group=torchs)
        }
        calls["inspan"] = partial(torch_distributed.all_reduce, z)
        calls |= {name: partial(dist.all_reduce, z, group=group) for name, group in groups.items()}
        rounds = [
            {name: seconds(call, count) for name, call in calls.items()} for _ in range(ROUNDS)
        ]
        medians = {name: statistics.median(each[name] for each in rounds) for name in calls}
        sizes.append({"bytes": size, "seconds": medians})
    if world.rank == 0:
        results = {"sizes": sizes, "import_seconds": import_seconds()}
        print(f"Wrote {report.save('distributed', z.device, results, {'mpi4py': 'mpi4py'})}.")


if __name__ == "__main__":
    typer.run(main)
