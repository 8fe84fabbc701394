"""The way of DDP's buckets on the back end "inspan": through Python, or straight to the carrier.

Without NCCL, Gloo stands in for it, and the host for a GPU.
"""

import copy
import pickle
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as td
from torch._C._distributed_c10d import Reducer as TorchsReducer
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import inspan.distributed as dist
from inspan.core import transfer
from inspan.distributed.backend.process_group import InspanGroup
from inspan.distributed.runtime.communicator import communicator_of
from inspan.distributed.transports.builtin import GpuTransport
from tests.distributed.ranks.frameworks import (
    Mixed,
    adam,
    assert_as_one_process,
    batches,
    share,
    train,
)

STARTS_THROUGH_TORCH = True
DESTROYED = []


@contextmanager
def on_gpus(world, group=None, check=False):
    communicator = communicator_of(group)
    transports = communicator.gpu_transports
    if world.backend != "nccl":
        transports = {"cpu": GpuTransport(communicator.group(), "nccl", "cpu")}
    with mock.patch.multiple(communicator, gpu_transports=transports, check=check):
        yield communicator


def calls_in_python(model, steps, group=None, optimizer=None):
    """Trains, and counts the group's calls after the first step, which may have to connect."""
    communicator, optimizer = communicator_of(group), optimizer or adam(model)
    train(model, steps[:1], optimizer)
    begun = communicator._begun
    train(model, steps[1:], optimizer)
    return communicator._begun - begun


def wrapped(world, group=None, bucket_cap_mb=1e-4, **options):
    model = Mixed().to(world.device)
    options |= {"process_group": group, "bucket_cap_mb": bucket_cap_mb}
    return DistributedDataParallel(model, **options)


def check_buckets_do_not_enter_python(world):
    for option in None, "find_unused_parameters", "gradient_as_bucket_view", "static_graph":
        with on_gpus(world):
            model = wrapped(world, **{option: True} if option else {})
            assert calls_in_python(model, share(world)) == 0, option
        assert_as_one_process(model.module.state_dict())
        assert isinstance(model.reducer, td.Reducer)
        assert model._get_ddp_logging_data()["backend_name"] == "inspan"


def check_copied_composed_and_compiled_models(world):
    for make in (
        lambda: copy.deepcopy(wrapped(world)),
        lambda: pickle.loads(pickle.dumps(wrapped(world))),
        lambda: replicate(Mixed().to(world.device)),
        lambda: torch.compile(wrapped(world, bucket_cap_mb=None), backend="aot_eager"),
    ):
        with on_gpus(world):
            model = make()
            assert calls_in_python(model, share(world)) == 0
        assert_as_one_process(getattr(model, "module", model).state_dict())


def check_buckets_are_compared_whenever_there_is_a_check(world):
    with on_gpus(world) as communicator:
        model = wrapped(world)
        for communicator.check in False, True, False:
            assert bool(calls_in_python(model, share(world))) == communicator.check


def check_buckets_on_the_host_enter_python(world):
    model = Mixed()
    with mock.patch.object(communicator_of(None), "check", False):
        assert calls_in_python(DistributedDataParallel(model), share(world).cpu())
    assert_as_one_process(model.state_dict())


def check_buckets_that_the_carrier_cannot_sum_enter_python(world):
    with on_gpus(world), mock.patch.object(GpuTransport, "summable", {torch.float32}):
        td.all_reduce(torch.ones(1, device=world.device))  # The carrier connects.
        model = wrapped(world)
        assert calls_in_python(model, share(world))
    assert_as_one_process(model.module.state_dict())


def check_a_complex_bucket_reaches_the_group_as_real_numbers(world):
    """The carrier would give a complex one back as its real view, which DDP would misread."""
    dtypes, allreduce = set(), InspanGroup.allreduce

    def spy(group, tensors, *options):
        dtypes.add(tensors[0].dtype)
        return allreduce(group, tensors, *options)

    with mock.patch.object(InspanGroup, "allreduce", spy):
        train(DistributedDataParallel(Mixed()), share(world).cpu())
    assert dtypes == {torch.float64}


def check_hooks_keep_their_group(world):
    for hook in default_hooks.allreduce_hook, dist.allreduce_hook:
        with on_gpus(world):
            (model := wrapped(world)).register_comm_hook(None, hook)
            assert calls_in_python(model, share(world))
        assert_as_one_process(model.module.state_dict())


def check_accumulated_gradients(world):
    with on_gpus(world):
        model = wrapped(world)
        optimizer = adam(model)
        for step in share(world):
            optimizer.zero_grad()
            with model.no_sync():
                (model(step) / 2).backward()
            (model(step) / 2).backward()
            optimizer.step()
    assert_as_one_process(model.module.state_dict())


def check_uneven_inputs(world):
    """A joined rank sums the map of used parameters on the group, and the others on its carrier."""
    steps = [*share(world)[:-1], *batches(world.device)[-1:][: world.rank == 0]]
    for finds_unused in False, True:
        with on_gpus(world):
            model = wrapped(world, find_unused_parameters=finds_unused)
            with model.join(divide_by_initial_world_size=False):
                train(model, steps)
        assert_as_one_process(model.module.state_dict())


def check_other_groups_and_a_change_of_group(world):
    plain, other = td.new_group(backend=world.backend), td.new_group()
    reducer = wrapped(world, plain).reducer
    assert (type(reducer), isinstance(reducer, td.Reducer)) == (TorchsReducer, True)
    with mock.patch.object(td, "Reducer", subclass := type("Mine", (td.Reducer,), {})):
        assert type(wrapped(world, plain).reducer) is subclass
    assert (issubclass(TorchsReducer, td.Reducer), isinstance(reducer, subclass)) == (True, False)
    with on_gpus(world), on_gpus(world, other, check=True) as communicator:
        optimizer = adam(model := wrapped(world))
        for group, step in zip((td.group.WORLD, plain, other), share(world), strict=True):
            model._update_process_group(group)
            train(model, [step], optimizer)
        assert communicator._begun
        assert_as_one_process(model.module.state_dict())
        assert calls_in_python(model, share(world), other)
    settle(world)
    destroy(plain), destroy(other)


def destroy(group):
    """It is kept, or torch's reducer would free it under the GIL, which Gloo may be awaiting."""
    td.destroy_process_group(group)
    DESTROYED.append(group)


def settle(world):
    """No rank ends a group while another's kernels still need it."""
    transfer.finish(world.device)
    td.barrier()


@contextmanager
def bypassed_group(world):
    with on_gpus(world, group := td.new_group()):
        model = wrapped(world, group)
        assert calls_in_python(model, share(world), group) == 0
        settle(world)
        yield group, model


def check_a_step_on_a_destroyed_group_raises(world):
    with bypassed_group(world) as (group, model):
        destroy(group)
        with pytest.raises((RuntimeError, ValueError), match="destroyed"):
            train(model, share(world))


def check_a_step_on_a_failed_group_raises(world):
    with bypassed_group(world) as (group, model):
        communicator_of(group).fail("A call")
        with pytest.raises(RuntimeError, match="can no longer be used"):
            train(model, share(world))


def check_a_group_that_fails_before_it_has_connected_refuses_the_backward_pass(world):
    with on_gpus(world, group := td.new_group()) as communicator:
        model = wrapped(world, group, init_sync=False)
        loss = model(share(world)[0])
        settle(world)
        communicator.fail("A call")
        with pytest.raises(RuntimeError, match="can no longer be used"):
            loss.backward()


def check_a_carrier_that_is_aborted_within_a_step_raises(world):
    if world.backend != "nccl":  # Gloo ignores an abort.
        return
    with bypassed_group(world) as (group, model):
        loss = model(share(world)[0])
        communicator_of(group).fail("A call")
        with pytest.raises(RuntimeError, match="aborted"):
            loss.backward()
