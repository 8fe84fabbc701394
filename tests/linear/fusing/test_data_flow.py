"""Ways to write a `forward`. On the CPU, fused calls in bf16 round exactly as torch's own do."""

import copy
from contextlib import suppress
from functools import wraps
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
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


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.randn(4, 8))

    def forward(self, delta):
        return self.state.add_(delta).norm()


class Loader:
    def __iter__(self):
        buffer = torch.empty(4, 8).bfloat16()
        for value in range(3):
            yield buffer.fill_(value)


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3))
        self.wide, self.norm = nn.Linear(8, 16), nn.LayerNorm(8)
        self.act, self.in_place, self.drop = nn.SiLU(), nn.ReLU(inplace=True), nn.Dropout()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        self.net = nn.Sequential(nn.Linear(8, 16), Halves(), nn.Linear(8, 8))
        self.attention = Attention()
        self.memory, self.loader, self.queues = Memory(), Loader(), [[], [1, 2]]
        self.__secret = nn.Linear(8, 8)

    def follow(self, rate):
        return self.b.weight.data.lerp_(self.a.weight.data, rate).norm()

    def split(self, x, reverse=False, dim=-1):
        return x.chunk(2, dim)[:: -1 if reverse else 1]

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
    x = self.norm(x)
    shape = x.shape[0], 2, -1
    q = self.a(x).view(shape).transpose(0, 1)
    k = self.norm(self.b(x)) * 2
    v = self.c(x)
    return torch.cat([q.flatten(), k.flatten(), v.flatten()])


@case("group of 3")
def siblings_in_a_comprehension(self, x, flag):
    x = self.norm(x)
    q, k, v = (f(x).unflatten(-1, (2, -1)) for f in (self.a, self.b, self.c))
    return functional.scaled_dot_product_attention(q.mul_(2), k, v)


@case()
def heads_that_go_backward_in_turn(self, x, flag):
    x = x.requires_grad_(flag).view(-1, 8)
    actor, critic = self.a(x), self.b(x)
    actor.sum().backward()
    critic.sum().backward()
    return self.a.weight.grad, self.b.weight.grad


@case()
def a_method_changes_a_weight_between_siblings(self, x, flag):
    x = self.norm(x)
    online = self.a(x).view(-1)
    drift = self.follow(0.5)
    return online + self.b(x).view(-1), drift


@case()
def a_module_changes_the_input_between_siblings(self, x, flag):
    with torch.no_grad():
        state = self.memory.state
        size = self.memory(self.a(state))
        return self.b(state), size


@case("gated silu")
def sliced(self, x, flag):
    h = self.wide(x)
    if flag:
        half = h.size(-1) // 2
        return self.act(h[..., :half]) * h[..., half:]
    value = h[..., : h.shape[-1] // 2]
    gate = h[..., h.shape[-1] // 2 :]
    return self.act(gate) * value


@case("relu")
def a_slice_that_changes_in_place(self, x, flag):
    h = self.wide(x)
    gate, value = h[..., :8], h[..., 8:]
    gate.clamp_(max=0.5)
    return self.act(gate) * value, self.a(x).relu()


@case()
def sliced_unevenly(self, x, flag):
    h = self.wide(x)
    return self.act(h[..., :15]) * h[..., 15:]


@case("gated silu")
def split_by_a_list(self, x, flag):
    gate, value = torch.split(self.wide(x), [8, 8], dim=-1)
    return self.act(gate) * value


@case()
def halves_made_contiguous(self, x, flag):
    k, v = self.wide(x).chunk(2, dim=-1)
    return k.contiguous(), self.drop(v)


@case("relu")
def a_method_that_is_named_split(self, x, flag):
    first, second = self.split(x, dim=1)
    return self.a(torch.cat([first, 2 * second], -1)).relu()


@case("relu")
def a_comprehension_and_a_del(self, x, flag):
    h = self.a(x)
    h = h.relu()
    x = self.b(h)
    del h
    return tuple([x[i] for i in range(2)])


@case("relu")
def the_users_own_lists(self, x, flag):
    self.queues[0].append(x)
    return self.a(x).relu() + self.queues[0].pop(), self.queues[1].pop(0)


@case("relu")
def methods_of_the_modules_own_tensors(self, x, flag):
    state, scale = self.memory.state.to(x), self.norm.weight.view(1, -1)
    return self.a(x).relu() * state.add(scale)


@case()
def a_loop_over_a_loader(self, x, flag):
    total = 0
    for frame in self.loader:
        total = total + self.act(x)
        x = self.a(frame)
    return total


@case()
def a_second_reader_after_a_swallowed_error(self, x, flag):
    h = self.a(x)
    y = self.act(h)
    with suppress(KeyError):
        h = {}["h"]
    return y, h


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


def swiglu(gate, up):
    return functional.silu(gate) * up


def reglu_of_the_second(up, gate):
    return up * gate.relu()


def swiglu_of_halves(x):
    middle = x.shape[-1] // 2
    return functional.silu(x[..., :middle]) * x[..., middle:]


def swiglu_of_rows(x):
    gate, up = x.chunk(2, 0)
    return functional.silu(gate) * up


def both_activated(gate, up):
    return functional.silu(gate) * up.relu()


class Moments(NamedTuple):
    mean: torch.Tensor
    variance: torch.Tensor


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, left, right):
        return left * right

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient


@case("gated silu", "gated relu")
def gates_in_functions(self, x, flag):
    y = swiglu(self.a(x), self.b(x))
    up, gate = self.c(y), self.a(y)
    return reglu_of_the_second(up, gate)


@case("gated silu", "gated silu")
def halves_in_functions(self, x, flag):
    y = swiglu_of_halves(self.wide(x))
    gate, up = self.wide(y).tensor_split(2, dim=-1)
    return swiglu(gate, up)


@case("gated silu")
def gate_and_value_in_one_statement(self, x, flag):
    gate, up = self.a(x), self.b(x)
    x = self.act(gate) * up
    x, other = self.a(x), self.b(x)
    return x, other


@case(*["group of 2"] * 3, "silu")
def functions_that_are_no_gates(self, x, flag):
    y = both_activated(self.a(x), self.b(x))
    y = torch.add(self.a(y), self.b(y))
    y = Product.apply(self.a(y), self.b(y))
    moments = Moments(self.a(y), self.b(y))
    return swiglu_of_rows(self.wide(y)), self.act(self.c(moments.mean))


@case("group of 2")
def a_gate_of_two_inputs_and_one_with_a_second_reader(self, x, flag):
    gate = self.a(x)
    up = self.b(self.norm.weight)
    y = swiglu(gate, up)
    gate, up = self.a(y), self.b(y)
    return swiglu(gate, up), up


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


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, (_, calls) in CASES.items() if calls])
def test_what_compiles_to_one_graph_still_does(name):
    original = type("Model", (Base,), {"forward": CASES[name][0]})().bfloat16().eval()
    model, x, counts = copy.deepcopy(original), noise(4, 8), []
    fused(model)
    for each in copy.deepcopy(original), model:
        torch.compiler.reset()
        counter = CompileCounter()
        result = torch.compile(each, backend=counter, dynamic=True)(x.clone(), True)
        counts.append(counter.frame_count)
    assert_same(result, original(x.clone(), True))
    assert counts[1] == counts[0]


def test_an_error_points_at_the_users_line():
    model = type("Model", (Base,), {"forward": gated})().bfloat16()
    fused(model)
    with pytest.raises(ValueError, match="shape") as raised:
        model(noise(4, 7), False)
    (entry,) = (each for each in raised.traceback if each.name == "gated")
    assert "self.act(self.a(x))" in str(entry.statement)


def test_a_gate_of_halves_is_not_fused_at_an_odd_width(calls):
    model, x = nn.Sequential(nn.Linear(8, 3), Halves()).bfloat16(), noise(4, 8)
    expected = model(x)
    fused(model)
    assert_same(model(x), expected)
    assert calls == []
