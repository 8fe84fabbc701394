"""Times a DDP step on "inspan" beside torch's own back end: torchrun ... -m benchmarks.ddp"""

import copy
import statistics
import time
from collections.abc import Callable
from typing import Annotated, Any

import torch
import torch.distributed as torch_distributed
import typer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import inspan.distributed as dist
from benchmarks import report
from inspan.core import transfer
from inspan.distributed.runtime.communicator import communicator_of

# The width, the number of layers, and the length of a sequence. A GPU gets BERT's.
SIZES = {"cpu": (256, 4, 32), "gpu": (768, 12, 512)}
# A rank's sequences. On a GPU, the host limits a step of the fewer.
BATCHES = {"cpu": (2,), "gpu": (16, 32)}
STEPS = 5


def steps_of(model: nn.Module, group: dist.ProcessGroup | None, x: Tensor) -> Callable[[], None]:
    wrapped = DistributedDataParallel(model, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def steps() -> None:
        for _ in range(STEPS):
            optimizer.zero_grad()
            with torch.autocast(x.device.type, torch.bfloat16, enabled=not x.is_cpu):
                loss = (wrapped(x) - x).square().mean()
            loss.backward()
            optimizer.step()
        transfer.finish(x.device)

    return steps


def seconds(steps: Callable[[], None]) -> float:
    torch_distributed.barrier()
    start = time.perf_counter()
    steps()
    return (time.perf_counter() - start) / STEPS


def measure(world: dist.World, groups: dict[str, Any], batch: int, rounds: int) -> dict[str, Any]:
    width, depth, length = SIZES[kind_of(world)]
    torch.manual_seed(world.rank)
    layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, depth).to(world.device)
    x = torch.randn(batch, length, width, device=world.device)
    models = {name: copy.deepcopy(model) for name in groups}
    calls = {name: steps_of(models[name], group, x) for name, group in groups.items()}
    for call in calls.values():
        call()
    for each in models.values():
        expected = models["torch"].state_dict()
        torch.testing.assert_close(each.state_dict(), expected, atol=1e-4, rtol=1e-3)
    orders = ([*calls][:: -1 if turn % 2 else 1] for turn in range(rounds))
    turns = [{name: seconds(calls[name]) for name in order} for order in orders]
    return {
        "parameters": sum(map(Tensor.numel, model.parameters())),
        "tokens": batch * length,
        "seconds": {name: statistics.median(each[name] for each in turns) for name in calls},
    }


def kind_of(world: dist.World) -> str:
    return "cpu" if world.device.type == "cpu" else "gpu"


def main(rounds: Annotated[int, typer.Option(min=1)] = 21) -> None:
    """Measure, then rewrite benchmarks/results/ and docs/benchmarks.md."""
    world = dist.init("inspan")
    peer = world.backend if world.backend in ("nccl", "xccl") else "gloo"
    groups = {"torch": torch_distributed.new_group(backend=peer), "inspan": None}
    groups["unchecked"] = torch_distributed.new_group()
    communicator_of(groups["unchecked"]).check = False  # as in a job with INSPAN_CHECK=0
    rows = [measure(world, groups, batch, rounds) for batch in BATCHES[kind_of(world)]]
    if world.rank == 0:
        results = {"ranks": world.size, "transport": world.backend, "peer": peer, "rounds": rounds}
        name = f"ddp-{world.backend}-{world.size}"
        print(f"Wrote {report.save(name, world.device, results | {'rows': rows})}.")


if __name__ == "__main__":
    typer.run(main)
