"""Random `forward` methods, with branches, loops, aliases and writes in place."""

import copy
import random
import runpy

import pytest
import torch

from inspan.linear import fuse
from tests.linear.fusing.watching import noise

HEADER = """
import torch
from torch import nn
from torch.nn import functional as F

def geglu(gate, up):
    return F.gelu(gate) * up

def reglu(x):
    up, gate = x.chunk(2, -1)
    return gate.relu() * up

def write(target, other):
    return target.add_(other)

class Base(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.p, self.q, self.r = (nn.Linear(8, 8) for _ in range(3))
        self.wide, self.norm, self.same = nn.Linear(8, 16), nn.LayerNorm(8), nn.Identity()
        self.act, self.in_place, self.drop = nn.GELU(), nn.ReLU(inplace=True), nn.Dropout()
        self.steps = nn.ModuleList([nn.SiLU(), nn.Linear(8, 8), nn.ReLU(True), nn.Linear(8, 8)])
        self.inner = inner or nn.Linear(8, 8)
"""
NAMES = "abc"
LAYERS = "self.p({})", "self.q({})", "self.r({})", "self.inner({})"
UNARY = (
    *("self.act({})", "self.in_place({})", "self.drop({})", "self.same({})", "self.norm({})"),
    *("F.silu({})", "F.relu({}, inplace=True)", "{}.relu_()", "{}.neg_()", "{}.view(-1, 8)"),
    "reglu(self.wide({}))",
)


def expression(rng, depth):
    kind = rng.random()
    if depth == 0 or kind < 0.15:
        return rng.choice(NAMES)
    if kind < 0.5:
        return rng.choice(LAYERS).format(expression(rng, rng.choice([0, 0, depth - 1])))
    if kind < 0.75:
        return rng.choice(UNARY).format(expression(rng, depth - 1))
    return f"({expression(rng, depth - 1)} {rng.choice('*+')} {expression(rng, depth - 1)})"


def block(rng, depth, last=None):
    lines = []
    for _ in range(rng.randint(1, 4)):
        kind, (one, other) = rng.random(), rng.sample(NAMES, 2)
        if kind < 0.1:
            shared = rng.choice(NAMES)
            for name in rng.choices(NAMES, k=rng.randint(2, 3)):
                layer = rng.choice(LAYERS).format(shared)
                lines.append(f"{name} = {rng.choice(['{}', '{}', *UNARY]).format(layer)}")
        elif kind < 0.18:
            shared, function = rng.choice(NAMES), rng.choice(["geglu", "geglu", "write"])
            pair = ", ".join(layer.format(shared) for layer in rng.choices(LAYERS, k=2))
            named = [f"{one}, {other} = {pair}", f"{one} = {function}({one}, {other})"]
            lines += rng.choice(
                [named, [*named, f"{other} = {one}"], [f"{one} = {function}({pair})"]]
            )
        elif kind < 0.55 or depth == 0:
            lines.append(f"{one} = {expression(rng, 3)}")
        elif kind < 0.62:
            lines.append(f"{one} += {expression(rng, 2)}")
        elif kind < 0.72:
            lines.append(f"{one}, {other} = self.wide({expression(rng, 1)}).chunk(2, -1)")
            sliced = [
                f"{one} = self.wide({other})",
                f"{one}, {other} = {one}[..., :8], {one}[..., 8:]",
            ]
            lines[-1:] = rng.choice([lines[-1:], sliced])
            lines += rng.choice([[], [f"{one} = {other} = self.act({one}) * {other}"]])
            lines += rng.choice([[], [f"{one} = self.act({one}) * {other}", f"{other} = {one}"]])
        elif kind < 0.88:
            jump = rng.choice([None, None, f"return {expression(rng, 2)}", last])
            lines += [f"if self.flags[{rng.randrange(2)}]:", *block(rng, depth - 1)]
            lines += [f"    {jump}"] if jump else []
            lines += rng.choice([[], ["else:", *block(rng, depth - 1)]])
        else:
            lines += ["for step in self.steps:", f"    {one} = step({one})"]
            lines += rng.choice([[], block(rng, depth - 1, rng.choice(["break", "continue"]))])
    return [f"    {line}" for line in lines]


def source(rng):
    text = HEADER
    for name in "Inner", "Outer":
        body = ["    b, c = self.start.clone()", *block(rng, 2), f"    return {expression(rng, 3)}"]
        lines = [f"class {name}(Base):", "def forward(self, a):", *body]
        text += "\n" + "\n    ".join(lines) + "\n"
    return text


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in range(1, 9))]
)
@torch.no_grad()
def test_they_keep_their_results_on_every_branch(tmp_path, calls, seed):
    rng = random.Random(seed)
    for number in range(40):
        (path := tmp_path / f"program{number}.py").write_text(text := source(rng))
        classes = runpy.run_path(str(path))
        original = classes["Outer"](classes["Inner"]()).bfloat16().eval()
        original.start, original.inner.start, x = noise(2, 4, 8), noise(2, 4, 8), noise(4, 8)
        original.flags = original.inner.flags = {}
        model = fuse(copy.deepcopy(original), report=None)
        for flags in (0, 0), (0, 1), (1, 0), (1, 1):
            results = []
            for each in model, original:
                each.flags.update(enumerate(flags))
                results.append([each(given := x.clone()), given])
            torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True, msg=text)
    assert {"gelu", "relu", "gated gelu", "gated relu", "residual", "group of 2"} <= set(calls)
