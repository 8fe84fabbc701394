"""Wrote the files beside it, with the source of release 0.1.0 first on `$PYTHONPATH`."""

from pathlib import Path

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.nn.parallel import DistributedDataParallel

import inspan.distributed as dist

FOLDER = Path(__file__).parent
INPUT = torch.tensor([[1 + 2j, 3 - 1j, 0.5j]])
FULL = StateDictOptions(full_state_dict=True)


def new_layer():
    return nn.Linear(3, 2, dtype=torch.complex64)


def sharded_layer_and_optimizer():
    layer = dist.fully_shard(new_layer(), mesh=dist.init_device_mesh("cpu", (1,)))
    return layer, torch.optim.Adam(layer.parameters(), lr=0.1)


def train(layer, optimizer):
    optimizer.zero_grad()
    layer(INPUT).abs().sum().backward()
    optimizer.step()


def save_objects():
    # Functions and classes are pickled by name, as when a model keeps one in an attribute.
    names = {name: getattr(dist, name) for name in dist.__all__ if name != "nn"}
    names |= {f"nn.{name}": getattr(dist.nn, name) for name in dist.nn.__all__}
    objects = {
        "names": names,
        "scaler": dist.GradScaler("cpu", init_scale=8.0),
        "p2p": dist.P2POp(dist.isend, INPUT, 1, tag=5),
        "error": dist.MismatchError("why"),
    }
    torch.save(objects, FOLDER / "objects.pt")


def save_ddp():
    model = DistributedDataParallel(new_layer())
    model.register_comm_hook(None, dist.fp16_hook)
    torch.save({"model": model, "output": model(INPUT).detach()}, FOLDER / "ddp.pt")


def save_checkpoint():
    layer, optimizer = sharded_layer_and_optimizer()
    train(layer, optimizer)
    torch.save(get_state_dict(layer, optimizer, options=FULL), FOLDER / "checkpoint.pt")
    train(layer, optimizer)
    torch.save(layer(INPUT).detach(), FOLDER / "output_after_next_step.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    dist.init("gloo")
    save_objects()
    save_ddp()
    save_checkpoint()
