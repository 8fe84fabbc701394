"""Inspan's layers under DDP and FSDP2."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from inspan.linear import MLP, GatedMLP, Linear, fuse, unfuse
from inspan.linear.backends.cuda import host_time
from inspan.linear.conversion import to_fp8
from tests.linear.fusing.watching import watch_calls
from tests.linear.oracle import relative_error
from tests.linear.parallel.splitting import GatedStock, Stock, inputs, nested, pair


def sharded(world, **options):
    def wrap(model):
        mesh = init_device_mesh(world.device.type, (world.size,))
        fully_shard(model[0], mesh=mesh, **options)
        return fully_shard(model, mesh=mesh, **options)

    return wrap


def assert_trains_data_parallel(world, wrap, tolerance, dtype=torch.float64, autocast=False):
    """Compares how far the weights move with stock PyTorch's, on the whole batch in float64."""
    torch.manual_seed(0)
    ours = nn.Sequential(Linear(16, 24, activation="silu"), MLP(24, 40, 16)).to(world.device, dtype)
    first = nn.Linear(16, 24)
    first.register_forward_hook(lambda module, x, z: nn.functional.silu(z))
    stock = nn.Sequential(first, Stock((24, 40, 16), True, "gelu")).to(world.device, torch.float64)
    stock.load_state_dict(ours.state_dict())
    before = copy.deepcopy(stock.state_dict())
    batches = torch.randn(3, 16 * world.size, 16).to(world.device, dtype)
    shares = batches[:, world.rank :: world.size]
    for model, its_batches in (wrap(ours), shares), (stock, batches.double()):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for x in its_batches:
            optimizer.zero_grad()
            with torch.autocast(world.device.type, torch.bfloat16, enabled=autocast):
                y = model(x)
            (y - x).square().mean().backward()
            optimizer.step()
    for key, value in ours.state_dict().items():
        whole = value.full_tensor() if hasattr(value, "full_tensor") else value
        moved = stock.state_dict()[key] - before[key]
        assert relative_error(whole - before[key], moved) < tolerance, key


def check_linear_under_ddp(world):
    assert_trains_data_parallel(world, DistributedDataParallel, 1e-10)
    assert_trains_data_parallel(world, DistributedDataParallel, 0.02, torch.float32, autocast=True)


def check_linear_under_fsdp(world):
    assert_trains_data_parallel(world, sharded(world), 1e-10)
    fused = sharded(world, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert_trains_data_parallel(world, fused, 0.02, torch.float32)


def check_a_quantised_layer_under_ddp_and_fsdp(world):
    """Its buffers are broadcast, and never sharded or cast. The layers around it train."""
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for wrap in DistributedDataParallel, sharded(world), sharded(world, mp_policy=policy):
        torch.manual_seed(0)
        ours = nn.Sequential(GatedMLP(16, 32), nn.Linear(16, 16)).to(world.device)
        to_fp8(ours[0].up_proj)
        stock = nn.Sequential(GatedStock((16, 32, 16), False, "silu"), nn.Linear(16, 16))
        state = ours.state_dict()
        scales = state.pop("0.up_proj.weight_scale")
        state["0.up_proj.weight"] = (state["0.up_proj.weight"].float() * scales).squeeze(1)
        stock.to(world.device, torch.float64).load_state_dict(state)
        x = torch.randn(4 * world.size, 16).to(world.device)
        wrapped = wrap(ours)
        wrapped(x[world.rank :: world.size]).square().mean().backward()
        stock(x.double()).square().mean().backward()
        for name, parameter in ours.named_parameters():
            found = parameter.grad
            whole = found.full_tensor() if hasattr(found, "full_tensor") else found
            assert relative_error(whole, stock.get_parameter(name).grad) < 0.02, name
        assert torch.equal(ours.state_dict()["0.up_proj.weight_scale"], scales)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(16), Gated()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 32), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def check_a_fused_model_under_ddp_and_fsdp(world):
    shard = sharded(world, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    for wrap, fused_calls in (
        (lambda model: DistributedDataParallel(fuse(model, report=None)), 2),
        (lambda model: fuse(DistributedDataParallel(model), report=None), 2),
        (lambda model: shard(fuse(model, report=None)), 2),
        (lambda model: fuse(shard(model), report=None), 2),
        (lambda model: unfuse(shard(fuse(model, report=None))), 0),
        # FSDP2 keeps one subclass for a class, whether or not the module that it met was fused.
        (shard, 0),
        (lambda model: shard(fuse(model, report=None)), 2),
    ):
        torch.manual_seed(0)
        ours = nn.Sequential(Block(), Block()).to(world.device)
        stock, x = copy.deepcopy(ours).double(), torch.randn(8 * world.size, 16).to(world.device)
        wrapped = wrap(ours)
        with pytest.MonkeyPatch.context() as patch, torch.autocast(x.device.type, torch.bfloat16):
            patch.setattr(host_time, "INDIRECT_CALL_SECONDS", 0)  # so that a GPU fuses this size
            calls = watch_calls(patch)
            y = wrapped(x[world.rank :: world.size])
        assert calls.count("gated silu") == fused_calls
        y.float().square().mean().backward()
        stock(x.double()).square().mean().backward()
        for name, parameter in ours.named_parameters():
            found = parameter.grad
            whole = found.full_tensor() if hasattr(found, "full_tensor") else found
            assert relative_error(whole, stock.get_parameter(name).grad) < 0.02, name


def check_a_slice_of_a_fused_and_sharded_sequence(world):
    layers = nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16)
    model = sharded(world)(fuse(nn.Sequential(*layers).to(world.device), report=None))
    assert (type(model[:2]), len(model[:2])) == (nn.Sequential, 2)


def check_fsdp_refuses_a_split_mlp(world):
    model = nested(pair(world, world.device, MLP, (6, 16 * world.size, 5))[0], world.device)
    with pytest.raises(RuntimeError, match="FSDP cannot"):
        sharded(world)(model)(inputs(world.device, 4, 3))
