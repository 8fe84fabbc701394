"""Training that stops, and resumes in another wrapper, against one process that never stops."""

import copy
import io
import itertools
import pickle
import tempfile
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import inspan.distributed as dist
from tests.distributed.ranks.training import Scaled, sharded
from tests.distributed.release_0_1_0 import make_sharded

FULL = StateDictOptions(full_state_dict=True)
FROM_RANK_0 = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
ON_RANK_0 = StateDictOptions(full_state_dict=True, cpu_offload=True)
ADAM = partial(torch.optim.Adam, amsgrad=True)


def start(world, wrapper, kind=ADAM, seed=0):
    torch.manual_seed(seed)
    model = Scaled().to(world.device)
    if wrapper != "alone":
        model = sharded(world, model) if wrapper == "fsdp" else DistributedDataParallel(model)
    groups = [{"params": list(model.parameters())[each::2]} for each in range(2)]
    kind = (
        partial(dist.ZeroRedundancyOptimizer, optimizer_class=kind) if wrapper == "zero" else kind
    )
    return model, kind(groups, lr=0.02 + seed)


def train(world, model, optimizer, seeds):
    share = slice(None) if type(model) is Scaled else slice(world.rank, None, world.size)
    for seed in seeds:
        z = torch.randn(12, 5, dtype=torch.complex64, generator=torch.Generator().manual_seed(seed))
        model(z[share].to(world.device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_resumes(world, move, source, target, kind=ADAM):
    """`move` brings a run's state to another, whose weights and learning rate differ."""
    first, second = start(world, source, kind), start(world, target, kind, seed=1)
    train(world, *first, range(2))
    move(world, first, second)
    train(world, *second, range(2, 4))
    train(world, *(alone := start(world, "alone", kind)), range(4))
    (weights, state), expected = (get_state_dict(*run, options=FULL) for run in (second, alone))
    found, expected = [weights, state["state"]], [expected[0], expected[1]["state"]]
    assert_close(found, expected, rtol=1e-5, atol=1e-6, check_device=False)


def load(run, state, options=None):
    set_state_dict(*run, model_state_dict=state[0], optim_state_dict=state[1], options=options)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def whole(world, first, second):
    load(second, through_a_file(get_state_dict(*first, options=FULL)), FULL)


def from_rank_0(world, first, second):
    state = get_state_dict(*first, options=ON_RANK_0)
    weights, moments = ({}, {}) if world.rank else through_a_file(state)
    set_model_state_dict(second[0], weights, options=FROM_RANK_0)
    set_optimizer_state_dict(*second, moments, options=FROM_RANK_0)


@contextmanager
def shared_folder(world):
    with tempfile.TemporaryDirectory() as own:
        yield world.run(lambda group: own)[0]
        dist.barrier()


def read_folder(run, folder, options=None):
    state = dict(zip(("model", "optimizer"), get_state_dict(*run, options=options), strict=True))
    dcp.load(state, checkpoint_id=folder)
    load(run, list(state.values()), options)


def through_a_folder(world, first, second, options=None):
    weights, state = get_state_dict(*first, options=options)
    with shared_folder(world) as folder:
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)
        read_folder(second, folder, options)


def check_every_route_between_ddp_and_fsdp(world):
    pairs = ("ddp", "fsdp"), ("fsdp", "ddp"), ("fsdp", "fsdp"), ("zero", "fsdp"), ("fsdp", "zero")
    for move, pair in itertools.product((whole, from_rank_0, through_a_folder), pairs):
        assert_resumes(world, move, *pair)


def check_other_optimizers(world):
    """NAdam has scalars of its own, which must not be taken for a scalar parameter's moments."""
    for kind in torch.optim.NAdam, partial(torch.optim.SGD, momentum=0.9):
        assert_resumes(world, whole, "ddp", "fsdp", kind)
        assert_resumes(world, through_a_folder, "fsdp", "ddp", kind)


def check_a_flattened_optimizer_state(world):
    move = partial(through_a_folder, options=StateDictOptions(flatten_optimizer_state_dict=True))
    for pair in ("zero", "fsdp"), ("fsdp", "zero"):
        assert_resumes(world, move, *pair)


def check_an_optimizer_that_has_taken_no_step_loads_each_ranks_own_file(world):
    def move(world, first, second):
        for source, target in zip(first, second, strict=True):
            target.load_state_dict(through_a_file(source.state_dict()))

    assert_resumes(world, move, "fsdp", "fsdp")


def check_a_copy_of_an_optimizer_has_the_same_layout(world):
    train(world, *(run := start(world, "fsdp")), [0])
    saved, named = run[1].state_dict(), get_state_dict(*run)[1]
    names = [name for group in named["param_groups"] for name in group["params"]]
    originals = saved | {"state": {at: named["state"][name] for at, name in enumerate(names)}}
    for duplicate in copy.copy, copy.deepcopy:
        twin = duplicate(run[1])
        assert_close(local_state(twin.state_dict()), local_state(saved))
        twin.load_state_dict(copy.deepcopy(originals))
        assert_close(local_state(twin.state_dict()), local_state(saved))


def local_state(state_dict):
    return tree_map_only(DTensor, DTensor.to_local, state_dict["state"])


def check_an_optimizers_own_state_dict_is_real_as_in_release_0_1_0(world):
    train(world, *(run := start(world, "fsdp")), [0])
    assert any(each["exp_avg"].is_complex() for each in get_state_dict(*run)[1]["state"].values())
    saved = run[1].state_dict()
    assert not any(each["exp_avg"].is_complex() for each in saved["state"].values())
    (other := start(world, "fsdp"))[1].load_state_dict(saved)
    assert_close(local_state(other[1].state_dict()), local_state(saved))


def check_other_models_optimizers_are_left_alone(world):
    start(world, "fsdp")
    model, optimizer = start(world, "alone")
    # In a copy of this cycle, the optimizer is rebuilt before its groups are.
    next(model.parameters()).owner = optimizer
    pickled = pickle.loads(pickle.dumps(optimizer.param_groups))[0]["params"][0].owner
    for each in optimizer, copy.copy(optimizer), pickled:
        assert not each._optimizer_state_dict_post_hooks
        assert not each._optimizer_load_state_dict_pre_hooks


def check_a_state_dict_shares_the_models_memory(world):
    """`dcp.load` fills it in place, and many programs load no further."""
    (source, _), (target, optimizer) = start(world, "ddp"), start(world, "fsdp", seed=1)
    held = target.state_dict()
    train(world, target, optimizer, [0])
    with shared_folder(world) as folder:
        dcp.save(source.module.state_dict(), checkpoint_id=folder)
        dcp.load(held, checkpoint_id=folder)
    assert_close(get_model_state_dict(target, options=FULL), source.module.state_dict())


def check_broadcast_into_a_model_on_the_meta_device(world):
    class Untied(Scaled):
        def __init__(self):
            super().__init__()
            # As [2, 2], its real parts have a shape to which the complex tensor could broadcast.
            self.pair = torch.nn.Parameter(torch.randn(2, dtype=torch.complex64))
            self.tied.weight, self.phase = copy.deepcopy([self.tied.weight, self.phase])

    torch.manual_seed(0)
    plain, z = Untied().to(world.device), torch.randn(3, 5, dtype=torch.complex64).to(world.device)
    for is_allocated in False, True:
        with torch.device("meta"):
            model = Untied()
        sharded(world, model)
        if is_allocated:
            model.to_empty(device=world.device)
        weights = {} if world.rank else copy.deepcopy(plain.state_dict())
        set_model_state_dict(model, weights, options=FROM_RANK_0)
        assert_close(get_model_state_dict(model, options=FULL), plain.state_dict())
        assert_close(model(z), plain(z))


def check_what_release_0_1_0_saved(world):
    folder = make_sharded.FOLDER
    for read in (
        lambda run: read_folder(run, folder / "sharded"),
        lambda run: read_folder(run, folder / "sharded", FULL),
        lambda run: load(run, torch.load(folder / "sharded_whole.pt"), FULL),
        lambda run: load(run, torch.load(folder / "sharded_whole.pt"), FROM_RANK_0),
    ):
        read(run := make_sharded.start(world))
        found = make_sharded.step(*run, world.device)
        assert_close(found.cpu(), torch.load(folder / "sharded_next_output.pt"))
