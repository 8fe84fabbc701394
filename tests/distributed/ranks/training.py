"""Training on several ranks, against one process that sees the whole batch."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import inspan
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


class Scaled(Network):
    """It has a real scalar, and a complex one that a child shares."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.7))
        self.second.phase = self.phase = nn.Parameter(torch.tensor(0.6 + 0.8j))

    def forward(self, z):
        assert self.scale.shape == self.phase.shape == ()
        return super().forward(z * self.phase) * self.scale + self.second.phase.imag / 4


def networks(world, kind=Network):
    torch.manual_seed(0)
    network = kind().to(world.device)
    return network, copy.deepcopy(network)


def train(world, model, share, optimizer=torch.optim.SGD, scaler=None, clip=None):
    generator = torch.Generator().manual_seed(1)
    optimizer = optimizer(model.parameters(), lr=0.02 if optimizer is torch.optim.Adam else 0.4)
    scaler = scaler or dist.GradScaler(world.device.type, enabled=False)
    for _ in range(4):
        z = torch.randn(12, 5, dtype=torch.complex64, generator=generator).to(world.device) / 2
        optimizer.zero_grad()
        scaler.scale((model(z[share]) - z[share, :1].real).square().mean()).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        scaler.step(optimizer)
        scaler.update()


def assert_trains_alike(world, wrapped, state_of, alone, tolerance=1e-5, **options):
    before = copy.deepcopy(alone.state_dict())
    train(world, wrapped, slice(world.rank, None, world.size), **options)
    train(world, alone, slice(None), **options | {"scaler": None})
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


def check_fsdp_with_scalars(world):
    half = MixedPrecisionPolicy(torch.float16, torch.float32)
    for shard_options, tolerance, options in (
        ({}, 1e-5, {"optimizer": torch.optim.Adam}),
        ({"reshard_after_forward": True}, 1e-5, {"scaler": dist.GradScaler(world.device.type)}),
        ({"shard_placement_fn": lambda p: Shard(-p.dim())}, 1e-5, {"clip": 0.2}),
        ({"mp_policy": half}, 3e-4, {}),
    ):
        network, alone = networks(world, Scaled)
        sharded(world, network, **shard_options)
        state = partial(whole_state, network)
        assert_trains_alike(world, network, state, alone, tolerance, **options)


def check_fsdp_with_scalars_accumulates_gradients(world):
    """It also takes the paths that a GPU does by default, where shards and scalars share a call."""
    network, alone = networks(world, Scaled)
    sharded(world, network, reshard_after_forward=2 if world.size == 4 else False)
    z = torch.randn(3, world.size, 2, 5, dtype=torch.complex64).to(world.device)
    for model, share in (network, world.rank), (alone, slice(None)):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, eps=0.1, foreach=True)
        for index, batch in enumerate(z):
            network.set_requires_gradient_sync(index == 2)
            model(batch[share]).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2, foreach=True)
        optimizer.step()
    torch.testing.assert_close(whole_state(network), alone.state_dict())


def check_fsdp_with_scalars_compiled(world):
    network, alone = networks(world, Scaled)
    compiled = torch.compile(sharded(world, network), backend="aot_eager")
    assert_trains_alike(world, compiled, partial(whole_state, network), alone)


def check_fsdp_with_scalars_on_replicas(world):
    for shape in (world.size, 1), (1, world.size):
        mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=("replicas", "shards"))
        network, alone = networks(world, Scaled)
        dist.fully_shard(network, mesh=mesh)
        assert_trains_alike(world, network, partial(whole_state, network), alone, clip=0.2)


def check_fsdp_takes_the_first_ranks_scalar_and_can_thaw_it(world):
    network, alone = networks(world, Scaled)
    network.scale.requires_grad_(False).add_(world.rank)
    sharded(world, network)(torch.ones(1, 5, dtype=torch.complex64, device=world.device)).backward()
    assert network.scale.grad is None
    network.scale.requires_grad_()
    assert_trains_alike(world, network, partial(whole_state, network), alone)


def check_fsdp_resets_scalars_in_their_own_shape(world):
    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.empty((), dtype=torch.complex64, device="meta"))

        def reset_parameters(self):
            self.gain.fill_(2j + self.gain.dim())

        def forward(self, x):
            return x * self.gain

    layer = dist.fully_shard(Gain(), mesh=init_device_mesh(world.device.type, (world.size,)))
    layer.to_empty(device=world.device).reset_parameters()
    assert layer(torch.tensor(3.0, device=world.device)).tolist() == 6j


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


class Penalised(Network):
    def forward(self, z):
        penalty = sum(p.abs().sum() / p.shape[-1] for p in self.parameters() if p.is_complex())
        return super().forward(z) + penalty / 20


def check_fsdp_shows_complex_parameters_inside_forward(world):
    mesh = init_device_mesh(world.device.type, (world.size,))
    for dtype, tolerance in (None, 1e-5), (torch.bfloat16, 2e-3):
        network, alone = networks(world, Penalised)
        dist.fully_shard(network, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
        assert_trains_alike(world, network, partial(whole_state, network), alone, tolerance)


class Calling(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Mixed()
        self.more = nn.ParameterDict({"gain": torch.randn(5, dtype=torch.complex64)})
        self.layer.scale, self.more["phase"] = nn.Parameter(torch.tensor(2.0)), torch.tensor(1j)

    def forward(self, function):
        return function(self)


def check_fsdp_shows_one_parameter_by_every_route(world):
    z = torch.full((5,), 1 - 2j, device=world.device)

    def routes(model):
        layer, weight = model.layer, model.layer.weight
        doubled = {name: 2 * each for name, each in layer.named_parameters()}
        with torch.no_grad():
            layer.weight.mul_(2)
            layer.scale.clamp_(max=1.5)
        return (
            torch.func.grad(lambda x: layer(x * z).abs().sum())(z.real.clone()),
            torch.func.functional_call(layer, doubled, (z,)),
            layer(z),
            torch.autograd.grad(layer(z).abs().sum() * layer.scale, list(layer.parameters())),
            [each * 1 for each in model.more.values()],
            model.get_parameter("layer.bias") * 1,
            [(each is weight, each.shape) for each in model.parameters()],
            [isinstance(each, nn.Parameter) for each in model.parameters()],
            copy.deepcopy(layer)(z),
        )

    network, alone = networks(world, Calling)
    dist.fully_shard(network, mesh=init_device_mesh(world.device.type, (world.size,)))
    torch.testing.assert_close(network(routes), alone(routes))


def check_fsdp_with_selective_checkpoints(world):
    saving = partial(create_selective_checkpoint_contexts, [torch.ops.aten.view_as_complex.default])

    class Recomputing(Penalised):
        def forward(self, z):
            z = z * self.first.weight[0].abs()
            return checkpoint(super().forward, z, use_reentrant=False, context_fn=saving)

    network, alone = networks(world, Recomputing)
    mesh = init_device_mesh(world.device.type, (world.size,))
    dist.fully_shard(network, mesh=mesh, reshard_after_forward=True)
    assert_trains_alike(world, network, partial(whole_state, network), alone)


def check_fsdp_compiled(world):
    network, alone = networks(world, Penalised)
    network.first.compile(backend="aot_eager", fullgraph=True)
    dist.fully_shard(network, mesh=init_device_mesh(world.device.type, (world.size,)))
    compiled = torch.compile(network, backend="aot_eager")
    assert_trains_alike(world, compiled, partial(whole_state, network), alone)


def check_fsdp_of_classes_that_watch_their_subclasses(world):
    registry = {}

    class Listed(nn.Module):
        def __init_subclass__(cls, key):
            registry[key] = cls

    class Inner(Listed, Mixed, key="inner"):
        pass

    class Outer(Listed, Network, key="outer"):
        def __init__(self):
            super().__init__()
            self.first = Inner()

    network, alone = networks(world, Outer)
    assert_trains_alike(world, sharded(world, network), partial(whole_state, network), alone)
    assert registry == {"inner": Inner, "outer": Outer}


def check_fsdp_places_shards_by_the_complex_shape(world):
    layer = nn.Linear(4 * world.size, 1, bias=False, dtype=torch.complex64, device=world.device)
    mesh = init_device_mesh(world.device.type, (world.size,))
    for place in lambda p: Shard(p.dim() - 1), lambda p: Shard(-1):
        copied = dist.fully_shard(copy.deepcopy(layer), mesh=mesh, shard_placement_fn=place)
        assert copied.state_dict()["weight"].to_local().shape == (1, 4)


def check_fsdp_refuses_a_tie_between_two_calls(world):
    if torch.__version__ < "2.13":  # 2.11 does not look for one, in real parameters either
        return
    network, _ = networks(world)
    dist.fully_shard(network.tied, mesh=init_device_mesh(world.device.type, (world.size,)))
    with pytest.raises(ValueError, match="shared with a parameter already managed"):
        sharded(world, network)(torch.ones(1, 5, dtype=torch.complex64, device=world.device))


def check_fsdp_leaves_a_refused_model_as_it_was(world):
    def description(model):
        hooks = [(len(m._forward_pre_hooks), len(m._forward_hooks)) for m in model.modules()]
        kinds = [(type(m), sorted(vars(m))) for m in model.modules()]
        return hooks, kinds, [id(p) for p in model.parameters()]

    def failing(error):
        def place(parameter):
            if parameter is network.head.bias:  # a late one, so others are sharded already
                raise error

        return {"shard_placement_fn": place}

    network, alone = networks(world, Scaled)
    mesh, before = init_device_mesh(world.device.type, (world.size,)), description(network)
    for options, error in (
        ({"reshard_after_forward": "yes"}, ValueError),
        ({"unknown": 1}, TypeError),
        (failing(KeyboardInterrupt), KeyboardInterrupt),
        (failing(MemoryError), inspan.OutOfMemoryError),
        ({"shard_placement_fn": lambda p: Shard(p.dim() if p.shape == (1,) else 0)}, Exception),
    ):
        with pytest.raises(error):
            dist.fully_shard(network, mesh=mesh, **options)
        assert description(network) == before
    assert_trains_alike(world, sharded(world, network), partial(whole_state, network), alone)


def check_an_imaginary_overflow_skips_the_step(world):
    weight = nn.Parameter(torch.ones(2, dtype=torch.complex64, device=world.device))
    optimizer, scaler = torch.optim.SGD([weight], lr=1), dist.GradScaler(world.device.type, 4.0)
    for factor, expected, scale in (torch.inf, 1, 2), (3, 1 - 3j, 2):
        optimizer.zero_grad()
        scaler.scale((weight.imag * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (weight.tolist(), scaler.get_scale()) == ([expected] * 2, scale)
