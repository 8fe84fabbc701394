"""Times all_reduce beside torch's on two ranks: mpiexec -n 2 python -m benchmarks.distributed"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as torch_distributed
import typer

import inspan.distributed as dist
from benchmarks import report

CALLS = {8: 200, 64 << 10: 100, 4 << 20: 10}  # by bytes, in each turn
ROUNDS = 41


def seconds(call: Callable[[], object], count: int) -> float:
    call()
    torch_distributed.barrier()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def main() -> None:
    """Measure, then rewrite benchmarks/results/ and docs/benchmarks.md."""
    torch.set_num_threads(1)
    world = dist.init("mpi", check=False)
    if world.size != 2:
        raise SystemExit("error: start this with mpiexec -n 2.")
    groups = {"gloo, unchecked": dist.new_group(backend="gloo")}
    dist.init(check=True)
    groups |= {"gloo": dist.new_group(backend="gloo"), "mpi": None}
    sizes = []
    for size, count in CALLS.items():
        z = torch.zeros(size // 8, dtype=torch.complex64)
        calls = {"torch": partial(torch_distributed.all_reduce, z.view(torch.float32))}
        calls |= {name: partial(dist.all_reduce, z, group=group) for name, group in groups.items()}
        rounds = [
            {name: seconds(call, count) for name, call in calls.items()} for _ in range(ROUNDS)
        ]
        medians = {name: statistics.median(each[name] for each in rounds) for name in calls}
        sizes.append({"bytes": size, "seconds": medians})
    if world.rank == 0:
        peers = {"mpi4py": "mpi4py"}
        print(f"Wrote {report.save('distributed', z.device, {'sizes': sizes}, peers)}.")


if __name__ == "__main__":
    typer.run(main)
