"""What must hold for either kind of split MLP on any team. Pools and ranks run these checks."""

import copy
import io
from collections import OrderedDict
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_flatten
from torch.utils.checkpoint import checkpoint

from inspan import DeviceError
from inspan.linear import MLP, GatedMLP, fuse
from inspan.linear.conversion import to_fp8
from tests.linear.oracle import (
    ACTIVATIONS,
    FUNCTIONS,
    assert_as_accurate,
    relative_error,
)


def assert_close(found, expected, tolerance=1e-10):
    """For nested results, on any devices. `torch.testing` takes seconds to load in each process."""
    (ours, structure), (theirs, expected_structure) = map(tree_flatten, (found, expected))
    assert structure == expected_structure, f"{structure}, against {expected_structure}"
    for place, (one, other) in enumerate(zip(ours, theirs, strict=True)):
        if one is not None or other is not None:
            assert (one.shape, one.dtype) == (other.shape, other.dtype), (place, one, other)
            assert torch.allclose(one.cpu(), other.cpu(), tolerance, tolerance), (place, one, other)


assert_equal = partial(assert_close, tolerance=0)


class Stock(nn.Module):
    def __init__(self, sizes, bias, activation):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(*sizes[:2], bias), nn.Linear(*sizes[1:], bias)
        self.activation = activation

    def forward(self, x):
        return self.fc2(FUNCTIONS[self.activation](self.fc1(x)))


class GatedStock(nn.Module):
    def __init__(self, sizes, bias, activation):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(*sizes[:2], bias) for _ in range(2))
        self.down_proj, self.activation = nn.Linear(*sizes[1:], bias), activation

    def forward(self, x):
        return self.down_proj(FUNCTIONS[self.activation](self.gate_proj(x)) * self.up_proj(x))


STOCK = {MLP: Stock, GatedMLP: GatedStock}
LAYERS = {MLP: ["fc1", "fc2"], GatedMLP: ["gate_proj", "up_proj", "down_proj"]}


def ends(mlp):
    """The first layer and the last."""
    first, *_, last = mlp.children()
    return first, last


class Descent:
    """SGD, without the seconds that `torch.optim` takes to load in each process."""

    def __init__(self, parameters):
        self.parameters = list(parameters)

    def zero_grad(self):
        for parameter in self.parameters:
            parameter.grad = None

    def step(self):
        for parameter in self.parameters:
            parameter.detach().sub_(parameter.grad)


def pair(
    team,
    device,
    kind=MLP,
    sizes=(6, 37, 5),
    bias=True,
    activation="gelu",
    dtype=torch.float64,
    **more,
):
    """A split MLP, and stock PyTorch's with the same weights on one device."""
    torch.manual_seed(0)
    stock = STOCK[kind](sizes, bias, activation).to(device, dtype)
    ours = kind(*sizes, bias, dtype=dtype, activation=activation, devices=team, **more)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def inputs(device, *shape, dtype=torch.float64):
    return torch.randn(shape or (7, 6), dtype=dtype).to(device).requires_grad_()


def nested(mlp, device, dtype=torch.float64):
    torch.manual_seed(1)
    before, after = (nn.Linear(*sizes).to(device, dtype) for sizes in [(3, 6), (5, 2)])
    return nn.Sequential(OrderedDict(before=before, mlp=mlp, after=after))


def whole_gradients(model):
    """Through the state of a copy whose parameters are the gradients."""
    holder = copy.deepcopy(model)
    for target, source in zip(holder.parameters(), model.parameters(), strict=True):
        target.data = torch.zeros_like(source) if source.grad is None else source.grad.clone()
    return holder.state_dict()


def results(model, x, run=lambda model, x: model(x)):
    """The output and every gradient, for a cotangent that is exact in every dtype."""
    model.zero_grad()
    x = x.detach().requires_grad_(x.requires_grad)
    y = run(model, x)
    generator = torch.Generator().manual_seed(2)
    (y * torch.randn(y.shape, generator=generator).bfloat16().to(y)).sum().backward()
    gradients = {key: value.to(x.device) for key, value in whole_gradients(model).items()}
    return {"y": y.detach(), "x": x.grad, **gradients}


def train(model, device, optimizer, before_step=lambda model: None):
    optimizer, generator = optimizer(model.parameters()), torch.Generator().manual_seed(3)
    seen = []
    for _ in range(3):
        x = torch.randn(8, 3, dtype=torch.float64, generator=generator).to(device)
        optimizer.zero_grad()
        loss = (model(x) - x[:, :2]).square().sum()
        loss.backward()
        seen += [loss.detach(), before_step(model)]
        optimizer.step()
    return seen, model.state_dict()


def check_values_and_gradients(team, device, kind):
    for index, activation in enumerate(ACTIVATIONS):
        ours, stock = pair(team, device, kind, bias=index % 2 == 0, activation=activation)
        x = inputs(device)
        assert_close(results(ours, x), results(stock, x))


def check_shapes(team, device, kind):
    ours, stock = pair(team, device, kind, sizes=(6, team.size, 1))
    strided = inputs(device, 6, 9).T[::2]
    for x in inputs(device, 6), inputs(device, 2, 3, 6), inputs(device, 0, 6), strided:
        assert_close(results(ours, x), results(stock, x))


def check_accuracy(team, device, kind, dtypes=(torch.bfloat16, torch.float16, torch.float32)):
    for dtype in dtypes:
        ours, stock = pair(team, device, kind, (64, 267, 72), dtype=dtype)
        x = inputs(device, 48, 64, dtype=dtype)
        found, eager = results(ours, x), results(stock, x)
        for key, exact in results(stock.double(), x.double()).items():
            assert_as_accurate(found[key], eager[key], exact)


def check_partial_sums_are_rounded_once(team, device, kind):
    """In bf16, 256 + 1 is 256. So ones that come to it one at a time are lost."""
    ours, stock = pair(team, device, kind, (1, team.size, 8), False, "relu", torch.bfloat16)
    for weight in stock.parameters():
        nn.init.ones_(weight)
    ends(stock)[1].weight.data[:, 0] = 256
    ours.load_state_dict(stock.state_dict())
    x = torch.ones(4, 1, dtype=torch.bfloat16, device=device)
    assert_equal(ours(x), torch.full((4, 8), 255 + team.size).bfloat16())


def check_shares_may_overflow_where_their_sum_fits(team, device, kind):
    """The first and the last member's shares are 2¹⁷ and -7/8 of that, in each pass."""
    ours, stock = pair(team, device, kind, (8, team.size, 8), False, "relu", torch.float16)
    first, second = (nn.init.zeros_(layer.weight).detach() for layer in ends(stock))
    first[[0, -1], :2] = first.new_full((2, 2), 256)
    second[0, 0], second[0, -1] = 512, -448
    if kind is GatedMLP:  # the same hidden layer, whose second factor adds to x's gradient
        first /= 16
        nn.init.zeros_(stock.up_proj.weight).data[:, 0] = 16
    ours.load_state_dict(stock.state_dict())
    x = torch.eye(1, 8).to(first).requires_grad_()
    found = ours(x)
    assert_equal(found, 2**14 * x)
    expected = 2**14 * (x + x.roll(1) + x * (kind is GatedMLP))
    assert_equal(torch.autograd.grad(found[0, 0], x)[0], expected)
    assert ours(8 * x)[0].tolist() == [torch.inf] + [0] * 7


def check_training(team, device, kind):
    for optimizer in partial(torch.optim.SGD, lr=0.02, momentum=0.9), torch.optim.AdamW:
        ours, stock = (nested(mlp, device) for mlp in pair(team, device, kind))
        assert_close(train(ours, device, optimizer), train(stock, device, optimizer))


def check_training_with_clipping(team, device, kind, orders=(2, 1, torch.inf)):
    for order in orders:

        def clip(model, order=order):
            foreach = True if order == 1 else None  # each takes other functions of torch
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01, order, foreach=foreach)
            assert norm > 0.01
            return norm

        ours, stock = (nested(mlp, device) for mlp in pair(team, device, kind))
        assert_close(train(ours, device, Descent, clip), train(stock, device, Descent, clip))


def check_each_member_holds_only_its_part(team, device, kind):
    ours, _ = pair(team, device, kind, (6, 16 * team.size, 5))
    sizes = {name: p.untyped_storage().nbytes() // 8 for name, p in ours.named_parameters()}
    *firsts, last = LAYERS[kind]
    part = {last + ".part{}_weight": 5 * 16}
    for first in firsts:
        part |= {first + ".part{}_weight": 16 * 6, first + ".part{}_bias": 16}
    ranks = [team.rank] if hasattr(team, "rank") else range(team.size)
    expected = {name.format(rank): size for rank in ranks for name, size in part.items()}
    assert sizes == expected | {f"{last}.bias": 5}


def check_state_dicts(team, device, kind):
    ours, stock = (nested(mlp, device) for mlp in pair(team, device, kind))
    state = ours.state_dict()
    assert list(state) == list(stock.state_dict())
    assert_equal(state, stock.state_dict())
    torch.save(state, file := io.BytesIO())
    plain = nested(kind(6, 37, 5, True, device, torch.float64, activation="gelu"), device)
    plain.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    x = inputs(device, 7, 3)
    for assign in False, True:
        fresh = kind(6, 37, 5, True, dtype=torch.float64, activation="gelu", devices=team)
        fresh = nested(fresh, device)
        fresh.load_state_dict(plain.state_dict(), assign=assign)
        assert_close(results(fresh, x), results(stock, x))


def check_states_that_do_not_fit(team, device, kind):
    ours, stock = pair(team, device, kind)
    state = stock.state_dict()
    first, *_, last = (f"{name}.weight" for name in LAYERS[kind])
    state[last + "s"] = state.pop(first)
    assert tuple(ours.load_state_dict(state, strict=False)) == ([first], [last + "s"])
    with pytest.raises(RuntimeError, match=rf"{last} to be whole.*\(5, 37\).*\[5, 36\]"):
        ours.load_state_dict(stock.state_dict() | {last: torch.ones(5, 36)})
    fp8 = {last: torch.ones(5, 37).to(torch.float8_e4m3fn), f"{last}_scale": torch.ones(5, 1)}
    with pytest.raises(RuntimeError, match=f"{last} is in fp8"):
        ours.load_state_dict(fp8, strict=False)
    assert_equal(ours.state_dict(), stock.state_dict())


def check_splitting_an_existing_mlp(team, device, kind):
    torch.manual_seed(4)
    plain = kind(6, 37, 5, dtype=torch.float64).eval()
    torch.manual_seed(4)
    assert_equal(kind(6, 37, 5, dtype=torch.float64, devices=team).state_dict(), plain.state_dict())
    ends(plain.to(device))[0].weight.requires_grad_(False)
    ours, x = copy.deepcopy(plain).split(team), inputs(device)
    assert_close(results(ours, x), results(plain, x))
    assert not any(module.training for module in ours.modules())


def check_frozen_parameters(team, device, kind):
    cases = [(name, False) for name in LAYERS[kind][:-1]]
    for frozen, needs_x in *cases, ("weight", False), ("bias", True), (".", True):
        ours, stock = pair(team, device, kind)
        for name, parameter in *ours.named_parameters(), *stock.named_parameters():
            parameter.requires_grad_(frozen not in name)
        x = inputs(device).requires_grad_(needs_x)
        assert_close(results(ours, x), results(stock, x))
        assert all((p.grad is not None) == p.requires_grad for p in ours.parameters())


def check_modes_without_gradients(team, device, kind):
    ours, stock = pair(team, device, kind)
    for mode in torch.inference_mode, torch.no_grad:
        with mode():
            y = ours(x := inputs(device))
            assert_close(y, stock(x))
            assert_equal(ours.state_dict(), stock.state_dict())
        assert not y.requires_grad


def check_graphs_that_are_used_in_other_ways(team, device, kind):
    def two_forwards(model, x):
        return model(x) * model(2 * x).relu_()

    def two_backwards(model, x):
        (y := model(x)).sum().backward(retain_graph=True)
        return y

    def checkpointed(model, x, reentrant):
        return checkpoint(lambda x: model(x).sin(), x, use_reentrant=reentrant)

    ours, stock = pair(team, device, kind)
    x = inputs(device)
    checkpoints = (partial(checkpointed, reentrant=each) for each in (False, True))
    for run in two_forwards, two_backwards, *checkpoints:
        assert_close(results(ours, x, run), results(stock, x, run))


def check_autocast(team, device, kind):
    def under_autocast(model, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return model(x)

    ours, stock = pair(team, device, kind, (64, 267, 72), dtype=torch.float32)
    x = inputs(device, 48, 64, dtype=torch.float32)
    found, eager = results(ours, x, under_autocast), results(stock, x, under_autocast)
    for key, exact in results(stock.double(), x.double()).items():
        assert_as_accurate(found[key], eager[key], exact)


def check_fp8(team, device, kind):
    ours, stock = pair(team, device, kind, (64, 256, 64), dtype=torch.bfloat16, precision="fp8")
    x = inputs(device, 32, 64, dtype=torch.bfloat16)
    bound = 0.06 * (len(LAYERS[kind]) / 2) ** 0.5  # the layers' errors add in squares
    assert 0.02 < relative_error(ours(x), stock.double()(x.double())) < bound


def check_conversions_and_copies(team, device, kind):
    ours, stock = pair(team, device, kind, dtype=torch.float32)
    x = inputs(device)
    results(ours, x.float())
    duplicate = copy.deepcopy(ours.half().double())
    for parameter in ours.parameters():
        nn.init.zeros_(parameter)
    fused = fuse(nn.Sequential(duplicate, nn.ReLU()), report=None)
    assert_close(results(fused, x), results(nn.Sequential(stock.half().double(), nn.ReLU()), x))


def check_refusals(team, device, kind):
    ours, stock = pair(team, device, kind)
    x = inputs(device)
    hooked, plain = copy.deepcopy(ours), kind(6, 37)
    for mlp in hooked, plain:
        ends(mlp)[1].register_forward_hook(lambda *_: None)
    first, last = ends(ours)
    quantised = kind(6, 37)
    to_fp8(ends(quantised)[1])
    batch = torch.ones(2, 7, 5).to(x)
    gradient = partial(torch.autograd.grad, inputs=x)
    for error, words, call in [
        (ValueError, r"\(\.\.\., 6\), but got \(7, 5\)", lambda: ours(x[:, :5])),
        (TypeError, "x is torch.float32 and a parameter is torch.float64", lambda: ours(x.float())),
        (TypeError, "but got a list", lambda: ours([1.0] * 6)),
        (NotImplementedError, "torch.func", lambda: torch.func.vmap(ours)(x)),
        (NotImplementedError, "second", lambda: gradient(ours(x).sum(), create_graph=True)),
        (
            NotImplementedError,
            "batched",
            lambda: gradient(ours(x), grad_outputs=batch, is_grads_batched=True),
        ),
        (NotImplementedError, "precision='fp8'", ours.quantize),
        (DeviceError, "stays on its devices", lambda: ours.to("meta")),
        (ValueError, "keep_vars", lambda: ours.state_dict(keep_vars=True)),
        (AttributeError, "no whole weight", lambda: first.weight),
        (AttributeError, "no whole weight", lambda: setattr(last, "weight", ends(stock)[1].weight)),
        (RuntimeError, "cannot run alone", lambda: first(x)),
        (RuntimeError, "have hooks", lambda: hooked(x)),
        (RuntimeError, "has a hook", lambda: plain.split(team)),
        (NotImplementedError, "only in fp8", lambda: quantised.split(team)),
        (RuntimeError, "split already", lambda: ours.split(team)),
        (ValueError, "fewer devices", lambda: kind(6, team.size - 1, devices=team)),
        (TypeError, "on meta", lambda: kind(6, 37, device="meta", devices=team)),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert_close(ours(x), stock(x))


def check_a_weight_that_changes_before_backward(team, device, kind):
    ours, _ = pair(team, device, kind)
    y = ours(inputs(device))
    nn.init.zeros_(next(ours.parameters()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
