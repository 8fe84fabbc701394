"""`ZeroRedundancyOptimizer`, against a plain optimizer that gets the same gradients."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed import optim
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import inspan.distributed as dist
from tests.distributed.ranks.training import Scaled, networks

DTYPES = torch.float32, torch.complex64, torch.float64, torch.complex128, torch.bfloat16
assert_equal = partial(assert_close, rtol=0, atol=0, check_device=False)


def parameters(world):
    torch.manual_seed(0)
    shapes = (), (0,), (7,), (2, 3, 2, 2), (5, 6)
    tensors = [torch.randn(shape, dtype=dtype) for dtype in DTYPES for shape in shapes]
    tensors = [each.to(world.device) for each in tensors]
    tensors[8], tensors[9] = tensors[8].to(memory_format=torch.channels_last), tensors[9][:, ::2]
    return [nn.Parameter(each) for each in tensors]


def step(optimizer, seed):
    generator = torch.Generator().manual_seed(seed)
    for group in optimizer.param_groups:
        for each in group["params"]:
            gradient = torch.randn(each.shape, dtype=each.dtype, generator=generator)
            each.grad = gradient.to(each.device) if each.requires_grad else None
    optimizer.step()
    optimizer.zero_grad()


def both(world, kind=torch.optim.Adam, select=lambda given: given, **options):
    ours, plain = parameters(world), parameters(world)
    kind = partial(kind, foreach=False)  # On a GPU, the rounding would depend on the shares.
    zero = dist.ZeroRedundancyOptimizer(select(ours), kind, lr=0.1, **options)
    return ours, zero, plain, kind(select(plain), lr=0.1)


def assert_steps_alike(ours, zero, plain, optimizer, seeds=(0, 1)):
    before = copy.deepcopy(plain)
    for seed in seeds:
        step(zero, seed)
        step(optimizer, seed)
    assert not all(map(torch.equal, before, plain))
    assert_equal(ours, plain)


def check_every_mix_of_parameters(world):
    for has_buckets in False, True:
        for kind in torch.optim.AdamW, partial(torch.optim.SGD, momentum=0.9):
            ours, *rest = both(world, kind, parameters_as_bucket_view=has_buckets)
            assert_steps_alike(ours, *rest)
            assert ours[8].is_contiguous(memory_format=torch.channels_last)
    with mock.patch("inspan.distributed.training.zero._PACK_BYTES", 100):
        assert_steps_alike(*both(world))


def check_the_state_is_shared_out_by_bytes(world):
    sizes = [(8, torch.complex128)] * (world.size - 1) + [(16, torch.bfloat16)] * 4
    given = [nn.Parameter(torch.ones(n, dtype=dtype, device=world.device)) for n, dtype in sizes]
    step(zero := dist.ZeroRedundancyOptimizer(given, torch.optim.Adam), 0)
    assert sum(each["exp_avg"].nbytes for each in zero.state.values() if each) == 128


def check_groups_schedules_and_freezing(world):
    def groups(given):
        return [{"params": iter(given[2:8])}, {"params": given[8], "lr": 0.3}]

    for has_buckets in False, True:
        ours, zero, plain, optimizer = case = both(
            world, select=groups, parameters_as_bucket_view=has_buckets
        )
        for given, each in (ours, zero), (plain, optimizer):
            given[12].requires_grad_(False)
            each.add_param_group({"params": iter(given[9:]), "eps": 0.1})
        schedules = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in (zero, optimizer)]
        assert_steps_alike(*case)
        for given, schedule in zip((ours, plain), schedules, strict=True):
            schedule.step()
            given[12].requires_grad_()
            given[4].requires_grad_(False)
        assert_steps_alike(*case)


def check_state_dicts_move_to_and_from_a_plain_optimizer(world):
    _, zero, plain, optimizer = case = both(world)
    assert_steps_alike(*case)
    zero.consolidate_state_dict(to=world.size - 1)
    if world.rank == world.size - 1:
        assert_equal(zero.state_dict()["state"], optimizer.state_dict()["state"])
    else:
        with pytest.raises(RuntimeError, match="consolidate_state_dict"):
            zero.state_dict()
    assert_steps_alike(*case)
    saved = zero.state_dict()  # not the one that was consolidated
    assert_equal(saved["state"], optimizer.state_dict()["state"])
    assert saved["param_groups"] == optimizer.state_dict()["param_groups"]

    resumed = dist.ZeroRedundancyOptimizer(ours := copy.deepcopy(plain), torch.optim.Adam, lr=9)
    resumed.load_state_dict(saved)
    assert_equal(saved["state"], optimizer.state_dict()["state"])
    assert sum(map(bool, resumed.state.values())) == len(resumed.optim.param_groups[0]["params"])
    assert_steps_alike(ours, resumed, plain, optimizer)


def check_a_large_state_and_ranks_with_no_share(world):
    given = nn.Parameter(torch.ones(1 << 16, dtype=torch.complex64, device=world.device))
    zero = dist.ZeroRedundancyOptimizer([given], torch.optim.SGD, lr=1, momentum=0.5)
    step(zero, 0)
    assert_close(zero.state_dict()["state"][0]["momentum_buffer"], 1 - given.detach().cpu())


def check_a_rank_that_asks_for_the_state_alone_gets_an_error(world):
    _, zero, *_ = both(world)
    if world.size > 1:
        with pytest.raises(dist.MismatchError):
            world.run(
                lambda group: group.all_reduce(torch.ones(1)) if group.rank else zero.state_dict()
            )


def check_a_subgroup(world):
    members = list(range(world.size))[-2:]
    group = dist.new_group(members)
    if world.rank not in members:
        with pytest.raises(ValueError, match="has this rank"):
            both(world, process_group=group)
        return
    _, zero, _, optimizer = case = both(world, process_group=group)
    assert_steps_alike(*case)
    assert_equal(zero.state_dict()["state"], optimizer.state_dict()["state"])


def check_ranks_that_run_out_of_data_fare_as_with_torchs(world):
    def trained(kind):
        model = DistributedDataParallel(networks(world, partial(nn.Linear, 3, 2))[0])
        zero = kind(model.parameters(), torch.optim.Adam, lr=0.1)
        with Join([model, zero]):
            for x in torch.randn(world.rank + 1, 3):
                zero.zero_grad()
                model(x.to(world.device)).square().sum().backward()
                zero.step()
        return model.state_dict()

    assert_equal(trained(dist.ZeroRedundancyOptimizer), trained(optim.ZeroRedundancyOptimizer))


def check_overlap_with_ddp(world):
    from torch.distributed.algorithms.ddp_comm_hooks.ddp_zero_hook import hook_with_zero_step

    network, alone = networks(world, Scaled)
    model = DistributedDataParallel(network)
    options = {"lr": 0.02, "overlap_with_ddp": True}
    zero = dist.ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, **options)
    with mock.patch("torch.distributed.get_backend", return_value="nccl"):  # the hook's condition
        model.register_comm_hook(None, hook_with_zero_step(dist.allreduce_hook, model, zero))
    optimizer = torch.optim.Adam(alone.parameters(), lr=0.02)
    z = torch.randn(world.size, 4, 5, dtype=torch.complex64).to(world.device)
    for index in range(5):
        model.zero_grad()
        model(z[world.rank]).square().mean().backward()
        if index >= 2:  # Torch's hook waits until DDP has rebuilt its buckets.
            optimizer.zero_grad()
            alone(z).square().mean().backward()
            optimizer.step()
    assert_close(network.state_dict(), alone.state_dict())


def check_refusals(world):
    mesh = dist.init_device_mesh(world.device.type, (world.size,))
    for given, error, words in (
        (dist.fully_shard(nn.Linear(4, 4), mesh=mesh).parameters(), ValueError, "fully_shard"),
        ([torch.ones(2), torch.ones(2).to_sparse()], ValueError, "dense"),
        ([{"params": [1.0]}], TypeError, "tensors"),
        (torch.ones(2), TypeError, "iterable"),
    ):
        with pytest.raises(error, match=words):
            dist.ZeroRedundancyOptimizer(given, torch.optim.SGD)
    with pytest.raises(ValueError, match="contiguous"):
        both(world, overlap_with_ddp=True)
    with pytest.raises(ValueError, match="Expected a rank"):
        both(world)[1].consolidate_state_dict(world.size)
