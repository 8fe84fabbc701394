"""Training on several ranks, against one process that sees the whole batch."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import inspan.distributed as dist


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(5, 5, dtype=torch.complex64) / 2)
        self.bias = nn.Parameter(torch.rand(5))

    def forward(self, z):
        return (y := z.conj() @ self.weight.T) / (1 + y.abs()) * (1 + self.bias)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.tied = Mixed(), Mixed(), Mixed()
        self.tied.weight = self.second.weight
        self.head = nn.Linear(5, 1)

    def forward(self, z):
        z = self.tied(checkpoint(self.second.forward, self.first(z), use_reentrant=False))
        return self.head((z * self.second.weight[0]).abs().to(self.head.weight.dtype)).float()


def networks(world):
    torch.manual_seed(0)
    network = Network().to(world.device)
    return network, copy.deepcopy(network)


def train(world, model, share, optimizer=torch.optim.SGD, scaler=None):
    generator = torch.Generator().manual_seed(1)
    optimizer = optimizer(model.parameters(), lr=0.02 if optimizer is torch.optim.Adam else 0.4)
    scaler = scaler or dist.GradScaler(world.device.type, enabled=False)
    for _ in range(4):
        z = torch.randn(12, 5, dtype=torch.complex64, generator=generator).to(world.device) / 2
        optimizer.zero_grad()
        scaler.scale((model(z[share]) - z[share, :1].real).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()


def assert_trains_alike(world, wrapped, state_of, alone, tolerance=1e-5, **options):
    before = copy.deepcopy(alone.state_dict())
    train(world, wrapped, slice(world.rank, None, world.size), **options)
    train(world, alone, slice(None), options.get("optimizer", torch.optim.SGD))
    assert all(
        (alone.state_dict()[key] - value).abs().max() > 3 * tolerance
        for key, value in before.items()
    )
    torch.testing.assert_close(state_of(), alone.state_dict(), rtol=0, atol=tolerance)


def sharded(world, network, **options):
    mesh = init_device_mesh(world.device.type, (world.size,))
    dist.fully_shard(network.first, mesh=mesh, **options)
    return dist.fully_shard(network, mesh=mesh, **options)


def whole_state(network):
    return {key: value.full_tensor() for key, value in network.state_dict().items()}


def check_ddp_hooks(world):
    hooks = {
        dist.allreduce_hook: 1e-5,
        dist.fp16_hook: 2e-4,
        dist.bf16_hook: 2e-3,
    }
    for hook, tolerance in hooks.items():
        network, alone = networks(world)
        wrapped = DistributedDataParallel(network)
        wrapped.register_comm_hook(None, hook)
        assert_trains_alike(world, wrapped, network.state_dict, alone, tolerance)


def check_ddp_with_a_scaler(world):
    network, alone = networks(world)
    wrapped, scaler = DistributedDataParallel(network), dist.GradScaler(world.device.type)
    assert_trains_alike(world, wrapped, network.state_dict, alone, scaler=scaler)


def check_fsdp(world):
    for options in (
        {},
        {"optimizer": torch.optim.Adam},
        {"scaler": dist.GradScaler(world.device.type)},
    ):
        network, alone = networks(world)
        assert_trains_alike(
            world, sharded(world, network), lambda n=network: whole_state(n), alone, **options
        )


def check_fsdp_in_mixed_precision(world):
    network, alone = networks(world)
    sharded(world, network, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert_trains_alike(world, network, lambda: whole_state(network), alone, 2e-3)


def check_fsdp_state_dicts(world):
    source, target = (sharded(world, network) for network in networks(world))
    train(world, source, slice(world.rank, None, world.size))
    target.load_state_dict(source.state_dict())
    (plain := Network().to(world.device)).load_state_dict(whole_state(source))
    z = torch.ones(2, 5, dtype=torch.complex64, device=world.device)
    torch.testing.assert_close(target(z), plain(z))
    assert list(target.state_dict()) == list(plain.state_dict())


def check_fsdp_from_the_meta_device(world):
    layer = nn.Linear(256, 256, dtype=torch.complex64, device="meta")
    dist.fully_shard(layer, mesh=init_device_mesh(world.device.type, (world.size,)))
    layer.to_empty(device=world.device).reset_parameters()
    expected = nn.Linear(256, 256, dtype=torch.complex64).weight.std().item()
    assert whole_state(layer)["weight"].std().item() == pytest.approx(expected, rel=0.02)


def check_fsdp_leaves_a_refused_module_alone(world):
    module = Mixed()
    module.scale = nn.Parameter(torch.tensor(1.0))
    with pytest.raises(ValueError, match="scalar"):
        dist.fully_shard(module, mesh=init_device_mesh(world.device.type, (world.size,)))
    assert module.weight.is_complex()


def check_an_imaginary_overflow_skips_the_step(world):
    weight = nn.Parameter(torch.ones(2, dtype=torch.complex64, device=world.device))
    optimizer, scaler = torch.optim.SGD([weight], lr=1), dist.GradScaler(world.device.type, 4.0)
    for factor, expected, scale in (torch.inf, 1, 2), (3, 1 - 3j, 2):
        optimizer.zero_grad()
        scaler.scale((weight.imag * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (weight.tolist(), scaler.get_scale()) == ([expected] * 2, scale)
