"""A split MLP on the ranks of a job: the checks of any team, and those that only ranks need."""

import copy

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from inspan.linear import MLP, operators
from tests.distributed.jobs import checks_of
from tests.linear.oracle import relative_error
from tests.linear.parallel import splitting
from tests.linear.parallel.splitting import STOCK, assert_close, assert_equal, inputs, nested, pair


def for_each_kind(check):
    def run(world):
        for kind in STOCK:
            check(world, kind)

    return run


def on_ranks(check):
    return for_each_kind(lambda world, kind: check(world, world.device, kind))


globals().update({name: on_ranks(getattr(splitting, name)) for name in checks_of(splitting)})


def is_last(world):
    return world.rank == world.size - 1


@for_each_kind
def check_different_seeds_give_the_weights_of_rank_0(world, kind):
    torch.manual_seed(world.rank)
    ours = kind(6, 37, 5, True, devices=world)
    torch.manual_seed(0)
    assert_equal(ours.state_dict(), STOCK[kind]((6, 37, 5), True, "gelu").state_dict())


@for_each_kind
def check_ranks_that_differ_all_fail(world, kind):
    ours, stock = pair(world, world.device, kind)
    other, _ = pair(world, world.device, kind)
    x, odd = inputs(world.device, 200, 6), is_last(world)
    one_row = x.detach().clone()
    one_row[17] *= -1
    first = torch.tensor([0], device=world.device)
    state = {key: value + odd for key, value in stock.state_dict().items()}
    values, calls = f"rank {world.size - 1} has others than rank 0.*", "same calls(?s:.*)"
    for words, call in [
        (values + "forward", lambda: ours(one_row.requires_grad_() if odd else x)),
        (values + "forward", lambda: ours(x.flip(0) if odd else x)),
        (values + "forward", lambda: ours((x.flip(0) if odd else x).index_fill(1, first, 1e5))),
        (values + "backward", lambda: (ours(x).sum() * (1 + odd)).backward()),
        (values + "load_state_dict", lambda: ours.load_state_dict(state)),
        (calls + r"\[199, 6\]", lambda: ours(x[odd:])),
        (calls + "only parameter", lambda: ours(x.detach() if odd else x)),
        (calls + "state_dict", lambda: ours.state_dict() if odd else ours(x)),
        (calls + "forward", lambda: (other if odd else ours)(x)),
        (calls + r"\[38, 6\]", lambda: kind(6, 37 + odd, devices=world)),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    assert_close(ours(x), stock(x))


def check_inputs_may_differ_by_rounding(world):
    ours, stock = pair(world, world.device, dtype=torch.bfloat16)
    x = inputs(world.device, 200, 6, dtype=torch.bfloat16)
    rounded_up = x * (1 + 2**-7 * is_last(world))
    assert relative_error(ours(rounded_up), stock.double()(x.double())) < 0.02


def check_an_error_on_one_rank_reaches_all(world):
    ours, stock = pair(world, world.device)
    x, odd = inputs(world.device), is_last(world)
    with pytest.raises(ValueError if odd else RuntimeError, match="Expected x of shape"):
        ours(x[:, odd:])

    def exhausted(*_, **__):
        raise torch.OutOfMemoryError("no room")

    y = ours(x)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("linear", "GEMM_ACTIVATION_BACKWARD") * odd:
            patch.setattr(operators, name, exhausted)
        for call in lambda: ours(x), y.sum().backward:
            with pytest.raises(RuntimeError, match="no room"):
                call()
    assert_close(ours(x), stock(x))


@for_each_kind
def check_an_overflow_in_one_part_skips_the_step_on_all(world, kind):
    ours, stock = pair(world, world.device, kind, dtype=torch.float32)
    optimizer = torch.optim.SGD(ours.parameters(), lr=1)
    scaler = torch.amp.GradScaler(world.device.type, 4.0)
    scaler.scale(ours(inputs(world.device, dtype=torch.float32)).sum()).backward()
    if is_last(world):
        next(ours.parameters()).grad[0, 0] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    assert_equal(ours.state_dict(), stock.state_dict())


def check_gradients_copy_as_plain_tensors(world):
    ours, _ = pair(world, world.device)
    ours(inputs(world.device)).sum().backward()
    gradient = next(ours.parameters()).grad
    for duplicate in copy.deepcopy(gradient), copy.copy(gradient), gradient.clone():
        assert type(duplicate) is torch.Tensor
        assert torch.equal(duplicate, gradient)


def check_ddp_refuses_an_mlp_on_ranks(world):
    model = nested(pair(world, world.device, MLP, (6, 16 * world.size, 5))[0], world.device)
    with pytest.raises(RuntimeError, match="DistributedDataParallel cannot"):
        DistributedDataParallel(model)(inputs(world.device, 4, 3))


def check_ddp_over_an_mlp_on_each_ranks_own_pool(world):
    ours, stock = pair([world.device] * 2, world.device)
    x = inputs(world.device, 4 * world.size, 6)
    wrapped = DistributedDataParallel(ours)
    wrapped(x[world.rank :: world.size]).square().mean().backward()
    stock(x).square().mean().backward()
    assert_close(splitting.whole_gradients(ours), splitting.whole_gradients(stock))
