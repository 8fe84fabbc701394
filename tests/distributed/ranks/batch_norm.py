"""`ComplexBatchNorm` on several ranks, against an oracle that sees the whole batch."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import inspan.distributed as dist
from inspan.distributed import collectives
from tests.distributed.ranks.training import networks, train
from tests.distributed.training.whitening import correlated, randomised, statistics, whitened


def compare(world, sizes, z, tolerance=1e-10, wrap=lambda layer: layer, group=None):
    """Each rank of `group` has its number of the rows of `z`."""
    rank, z = dist.get_rank(group), z[: sum(sizes)].to(world.device).requires_grad_()
    layer = dist.ComplexBatchNorm(z.shape[1], momentum=None, process_group=group, dtype=z.dtype)
    layer = randomised(layer).to(world.device)
    cotangent = correlated(*z.shape, dtype=z.dtype, seed=1).to(world.device)
    y = wrap(layer)(z.split(sizes)[rank])
    found = torch.autograd.grad(y, [z, *layer.parameters()], cotangent.split(sizes)[rank])
    for gradient in found:
        dist.all_reduce(gradient, group=group)
    whole = whitened(z, layer.weight, layer.bias).to(z.dtype)
    expected = torch.autograd.grad(whole, [z, *layer.parameters()], cotangent)
    assert_close([y, found], [whole.split(sizes)[rank], expected], rtol=tolerance, atol=tolerance)
    running = [layer.running_mean.double(), layer.running_var.double()]
    assert_close(running, statistics(z, correction=1), rtol=tolerance, atol=tolerance)


def check_uneven_and_empty_batches(world):
    others = world.size - 1
    for sizes in [4] * world.size, [7] + [1] * others, [0] * others + [5]:
        compare(world, sizes, correlated(20, 3, 2))
        compare(world, sizes, correlated(20, 3, dtype=torch.complex64), 1e-4)


def check_large_means(world):
    sizes = [30 + rank for rank in range(world.size)]
    compare(world, sizes, correlated(200, 2, dtype=torch.complex64) + 1e5j, 1e-4)
    compare(world, sizes, correlated(200, 2) + 1e8, 1e-5)
    compare(world, sizes, correlated(200, 2) + torch.arange(200)[:, None] // 30 * (30 + 10j))


def check_second_derivatives(world):
    z = correlated(4 * world.size, 2).to(world.device).requires_grad_()
    weights = correlated(*z.shape, seed=1).to(world.device)

    def curvature(function, share):
        loss = (function(z[share]) * weights[share]).real.pow(3).sum()
        (first,) = torch.autograd.grad(loss, z, create_graph=True)
        return torch.autograd.grad(first.abs().square().sum(), z)[0][world.rank :: world.size]

    layer = dist.ComplexBatchNorm(2, affine=False, device=world.device)
    found = curvature(layer, slice(world.rank, None, world.size))
    assert_close(found, curvature(whitened, slice(None)))


def check_batches_too_small_for_a_covariance_are_not_tracked(world):
    layer = dist.ComplexBatchNorm(2, momentum=None, device=world.device)
    before = {key: value.clone() for key, value in layer.state_dict().items()}
    for size in 0, int(world.rank == 1):
        z = correlated(size, 2).to(world.device).requires_grad_()
        (y := layer(z)).real.sum().backward()
        assert not y.any()
        assert not z.grad.any()
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


def check_one_all_reduce_each_way_and_none_in_eval(world):
    z = correlated(3, 2).to(world.device).requires_grad_()
    layer = dist.ComplexBatchNorm(2, track_running_stats=False, device=world.device)
    with mock.patch.object(collectives, "all_reduce", wraps=collectives.all_reduce) as spy:
        y = layer(z)
        counts = [spy.call_count]
        y.abs().sum().backward()
        counts.append(spy.call_count)
        layer.eval()(z).abs().sum().backward()
    assert [*counts, spy.call_count] == ([1, 2, 2] if world.size > 1 else [0, 0, 0])


def check_a_subgroup(world):
    members = list(range(world.size))[-2:]
    group = dist.new_group(members)
    if world.rank in members:
        compare(world, [3, 6][: len(members)], correlated(9, 2), group=group)
    else:
        with pytest.raises(ValueError, match="has this rank"):
            dist.ComplexBatchNorm(2, process_group=group)(correlated(3, 2))


def check_bad_input_on_one_rank_is_an_error_on_all(world):
    layer = dist.ComplexBatchNorm(2)
    with pytest.raises(dist.MismatchError if world.size > 1 else ValueError, match=r"\[N, 2, "):
        layer(correlated(4, 2 if world.rank else 3))
    compare(world, [4] * world.size, correlated(20, 2))


def check_compiled_as_one_graph(world):
    wrap = partial(torch.compile, backend="aot_eager", fullgraph=True)
    compare(world, [*range(world.size - 1), 6], correlated(20, 2, 3), wrap=wrap)
    layer, z = dist.ComplexBatchNorm(2, device=world.device), correlated(3, 2).to(world.device)
    assert_close(wrap(layer.eval())(z), layer(z))


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 5, bias=False, dtype=torch.complex64)
        self.norm = dist.ComplexBatchNorm(5)

    def forward(self, z):
        return self.norm(self.layer(z)).abs().mean(1, keepdim=True)


def check_training(world):
    mesh = dist.init_device_mesh(world.device.type, (world.size,))
    alone, _ = networks(world, Normalised)
    alone.norm.process_group = dist.new_subgroups(1)[0]
    train(world, alone, slice(None))
    half = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for wrap, tolerance in (
        (DistributedDataParallel, 1e-5),
        (lambda model: torch.compile(DistributedDataParallel(model), backend="aot_eager"), 1e-5),
        (partial(dist.fully_shard, mesh=mesh), 1e-5),
        (partial(dist.fully_shard, mesh=mesh, mp_policy=half), 3e-3),
    ):
        network, _ = networks(world, Normalised)
        train(world, wrap(network), slice(world.rank, None, world.size))
        state = network.state_dict()
        state |= {key: it.full_tensor() for key, it in state.items() if hasattr(it, "full_tensor")}
        assert_close(state, alone.state_dict(), rtol=0, atol=tolerance)


def check_from_the_meta_device(world):
    layer = dist.ComplexBatchNorm(4, device="meta")
    dist.fully_shard(layer, mesh=dist.init_device_mesh(world.device.type, (world.size,)))
    layer.to_empty(device=world.device).reset_parameters()
    z = correlated(5, 4, dtype=torch.complex64).to(world.device)
    assert_close(layer(z), dist.ComplexBatchNorm(4, device=world.device)(z))
