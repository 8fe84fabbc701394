"""Ways to write a `forward`. On the CPU, fused calls in bf16 round exactly as torch's own do."""

import copy
from contextlib import suppress
from functools import wraps

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.linear.fusing.watching import fused, noise

CASES = {}


def case(*expected):
    def register(function):
        CASES[function.__name__] = function, list(expected)
        return function

    return register


class Halves(nn.Module):
    def forward(self, x):
        value, gate = x.chunk(2, dim=-1)
        return value * functional.gelu(gate)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(8, 8)

    def forward(self, x, scale=1):
        y = self.out(x * scale)
        return y, scale


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3))
        self.wide, self.norm = nn.Linear(8, 16), nn.LayerNorm(8)
        self.act, self.in_place, self.drop = nn.SiLU(), nn.ReLU(inplace=True), nn.Dropout()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.net = nn.Sequential(nn.Linear(8, 16), Halves(), nn.Linear(8, 8))
        self.attention = Attention()
        self.__secret = nn.Linear(8, 8)

    def method(self, x):
        return functional.gelu(x, approximate="tanh")

    def helper(self, x):
        return self.c(x)

    @case("relu")
    def a_private_layer(self, x, flag):
        return self.__secret(self.a(x).relu())


def doubling(function):
    @wraps(function)
    def wrapper(*arguments, **keywords):
        return 2 * function(*arguments, **keywords)

    return wrapper


@case("gated silu")
def gated(self, x, flag):
    return self.c(self.act(self.a(x)) * self.b(x))


@case("gated silu", "residual")
def gated_in_steps(self, x, flag):
    up = self.b(x)
    gate: torch.Tensor = self.a(x)
    gate = functional.silu(gate)
    return x + self.c(self.drop(up * gate))


@case("gated silu")
def chunked(self, x, flag):
    first, second = torch.chunk(self.wide(x), 2, dim=-1)
    return self.act(first) * second if flag else first * self.act(second)


@case("gated gelu_tanh")
def split(self, x, flag):
    first, second = self.wide(x).split(8, -1)
    return first * self.method(second)


@case()
def chunked_by_rows(self, x, flag):
    first, second = self.wide(x).chunk(2, 0)
    return self.act(first) * second


@case()
def one_half_is_read_twice(self, x, flag):
    first, second = self.wide(x).chunk(2, -1)
    return self.act(first) * second, second


@case("gated gelu")
def gated_by_a_module(self, x, flag):
    return self.net(x)


@case("silu")
def gate_and_value_have_other_inputs(self, x, flag):
    y = x.flip(0)
    return self.act(self.a(x)) * self.b(y)


@case("quick_gelu", "relu_squared", "relu_squared")
def formulas(self, x, flag):
    h = self.a(x)
    h = h * torch.sigmoid(1.702 * h)
    return torch.relu(self.c(functional.relu(self.b(h)).square())) ** 2


@case("relu", "relu")
def a_loop_with_an_index(self, x, flag):
    for index, layer in enumerate(self.layers):
        x = functional.relu(layer(x)) if index < len(self.layers) - 1 else layer(x)
    return x


@case("group of 3")
def siblings(self, x, flag):
    shape = x.shape[0], 2, -1
    q = self.a(x).view(shape).transpose(0, 1)
    k = self.norm(self.b(x)) * 2
    return q, k, self.c(x)


@case("group of 3")
def siblings_in_a_comprehension(self, x, flag):
    q, k, v = (f(x).unflatten(-1, (2, -1)) for f in (self.a, self.b, self.c))
    return q.mul_(2), k, v


@case("residual", "residual", "residual")
def residuals_across_calls(self, x, flag):
    y, _ = self.attention(x=x, scale=2)
    x = x + y
    x = self.attention(self.norm(x))[0] + x
    return self.helper(x) + x


@case()
def a_tuple_that_is_kept(self, x, flag):
    outputs = self.attention(x)
    return x + outputs[0], outputs


@case()
def a_residual_with_other_strides(self, x, flag):
    return (x.T.contiguous().T + self.a(x)).stride()


@case("relu")
def in_a_context(self, x, flag):
    with torch.no_grad():
        h = self.a(x)
        y = self.b(h).relu()
    return self.act(h), y


@case("silu")
@doubling
def decorated(self, x, flag):
    return self.act(self.a(x))


@case("silu")
def with_an_assertion(self, x, flag):
    assert x.dim() == 2, "a matrix"
    return self.act(self.a(x))


@case()
def a_second_reader(self, x, flag):
    h = self.a(x)
    return self.act(h), h


@case()
def a_second_reader_on_one_branch(self, x, flag):
    h = self.a(x)
    y = self.in_place(h)
    if flag:
        return y + h
    return y


@case()
def a_second_reader_in_the_next_iteration(self, x, flag):
    h, total = self.a(x), 0
    for _ in range(2):
        total = total + self.in_place(h)
        h.sub_(1)
    return total


@case()
def a_second_reader_after_a_break(self, x, flag):
    h = x
    for layer in self.layers:
        h = layer(x)
        y = self.in_place(h)
        if flag:
            break
        h = x
    return h, y


@case()
def a_reader_in_a_closure(self, x, flag):
    def later():
        return h

    h = self.a(x)
    return self.act(h), later()


@case()
def a_reader_through_locals(self, x, flag):
    h = self.a(x)
    return self.in_place(h), locals()["h"]


@case()
def a_reader_in_a_handler(self, x, flag):
    h = self.a(x)
    try:
        return self.wide(self.wide(self.in_place(h)))
    except (RuntimeError, ValueError):
        return h


@case()
def a_swallowed_error(self, x, flag):
    with suppress(RuntimeError, ValueError):
        x = self.wide(x)
        x = self.act(self.a(x))
    return x


@case()
def the_input_changes_first(self, x, flag):
    h = self.a(x)
    x += 1
    return self.act(h)


@case("silu")
def the_input_changes_between_gate_and_value(self, x, flag):
    return self.act(self.a(x)) * self.b(self.in_place(x))


@case()
def the_input_changes_between_siblings(self, x, flag):
    alias = x.view(-1)
    q = self.a(x).flatten()
    alias = self.in_place(alias)
    return q, self.b(x), alias


@case()
def the_weight_changes_first(self, x, flag):
    h = self.a(x)
    self.a.weight.data.neg_()
    return self.act(h)


@case()
def a_mode_changes_first(self, x, flag):
    h = self.a(x)
    with torch.no_grad():
        return self.act(h), x.requires_grad


@case("silu")
def a_variable_that_one_branch_sets(self, x, flag):
    if flag:
        h = self.a(x)
    y = self.act(self.b(x))
    return (y, h) if flag else y


def assert_same(found, expected):
    if isinstance(expected, tuple):
        assert type(found) is tuple
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        assert (found.requires_grad, found.stride()) == (expected.requires_grad, expected.stride())
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    else:
        assert found == expected


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_it_fuses_what_it_can_and_keeps_the_results(calls, name, flag, is_nested):
    forward, expected = CASES[name]
    original = type("Model", (Base,), {"forward": forward})().bfloat16().eval()
    model, x = copy.deepcopy(original), noise(4, 8)
    fused(nn.Sequential(model) if is_nested else model)
    assert_same(model(x.clone(), flag), original(x.clone(), flag))
    assert calls == expected


def test_an_error_points_at_the_users_line():
    model = type("Model", (Base,), {"forward": gated})().bfloat16()
    fused(model)
    with pytest.raises(ValueError, match="shape") as raised:
        model(noise(4, 7), False)
    (entry,) = (each for each in raised.traceback if each.name == "gated")
    assert "self.act(self.a(x))" in str(entry.statement)
