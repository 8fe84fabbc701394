"""Wrote `sharded*` beside it, on two ranks, with release 0.1.0 and torch 2.11."""

import os
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import inspan.distributed as dist

FOLDER = Path(__file__).parent
INPUT = torch.tensor([[1 + 2j, 3 - 1j], [0.5j, -1]])


def start(world):
    layer = torch.nn.Linear(2, 3, dtype=torch.complex64)
    dist.fully_shard(layer, mesh=dist.init_device_mesh(world.device.type, (world.size,)))
    return layer, torch.optim.Adam(layer.parameters(), lr=0.1)


def step(layer, optimizer, device):
    """Returns the output afterwards."""
    layer(INPUT.to(device)).abs().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        output = layer(INPUT.to(device))
    layer.reshard()
    return output


if __name__ == "__main__":
    os.chdir(FOLDER)  # A checkpoint records its path.
    torch.manual_seed(0)
    world = dist.init("gloo")
    step(*(run := start(world)), world.device)
    weights, state = get_state_dict(*run)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id="sharded")
    whole = get_state_dict(*run, options=StateDictOptions(full_state_dict=True))
    if world.rank == 0:
        torch.save(whole, "sharded_whole.pt")
    output = step(*run, world.device)
    if world.rank == 0:
        torch.save(output, "sharded_next_output.pt")
