"""Values and gradients, on every back end and provider."""

import itertools
import random
from functools import partial

import pytest
import torch

from inspan.linear import linear
from tests.linear.calls import two_layers
from tests.linear.oracle import (
    ACTIVATIONS,
    FUNCTIONS,
    compare,
    operands,
    random_size,
    restrided,
    stock,
)


def check(tensors, activation=None):
    compare(partial(linear, activation=activation), partial(stock, activation=activation), tensors)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("size", [(136, 200, 264), (67, 45, 131)], ids=["aligned", "odd"])
def test_every_activation(device, dtype, activation, size):
    check(operands(*size, device, dtype), activation)


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_and_strides(device, seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.float16, torch.bfloat16])
    tensors = operands(*(random_size(rng) for _ in range(3)), device, dtype)
    x, weight, bias = (restrided(tensor, rng) for tensor in tensors)
    check([x, weight, rng.choice([bias, bias, None])], rng.choice(ACTIVATIONS))


@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
@pytest.mark.parametrize("sizes", [(150, 72, 136, 96), (33, 21, 70, 13)], ids=["aligned", "odd"])
def test_two_layers(device, dtype, activation, sizes):
    rows, inner, hidden, columns = sizes
    tensors = operands(rows, inner, hidden, device, dtype)
    tensors += operands(1, hidden, columns, device, dtype)[1:]
    compare(
        lambda x, *p: two_layers(x, p[:2], activation, p[2:]),
        lambda x, *p: stock(stock(x, *p[:2], activation), *p[2:]),
        tensors,
    )


@pytest.mark.parametrize(("inner", "columns"), [(40, 24), (19, 13)])
@pytest.mark.parametrize(
    ("of_x", "of_weight", "batched_bias"),
    [
        ((3, 20), (3,), False),
        ((3, 20), (3,), True),
        ((20,), (3,), True),
        ((), (3,), True),
        ((3, 20), (1,), True),
        ((20,), (1, 1), False),
        ((2, 1, 9), (3,), True),
        ((4, 9), (2, 1), True),
        ((0, 9), (0,), True),
    ],
)
def test_batched_weights(device, of_x, of_weight, batched_bias, inner, columns):
    shapes = (*of_x, inner), (*of_weight, columns, inner), (*of_weight * batched_bias, columns)
    x, weight, bias = (torch.randn(shape).to(device, torch.float16) for shape in shapes)
    check([x, weight / 4, bias], "gelu_tanh")
    check([x, (weight / 4).mT.contiguous().mT, None], "relu")


def test_calls_that_differ_in_one_respect_do_not_share_a_plan(device):
    x, weight, bias = operands(2 * 64, 2 * 64, 2 * 64, device)
    matrices = [
        lambda m: m[:64, :64],
        lambda m: m[:64, 1:65],
        lambda m: m[:64, :64].T,
        lambda m: m[::2, :64],
    ]
    for left, right in itertools.product(matrices, repeat=2):
        for addend, activation in (bias[:64], None), (None, None), (None, "gelu_tanh"):
            check([left(x), right(weight), addend], activation)


@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_activations_over_all_their_range(device, dtype, activation):
    z = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)
    fits = FUNCTIONS[activation](z.double()) <= torch.finfo(dtype).max  # a square may not
    z = z.where(fits & (z.abs() < 1e10), 0).view(-1, 64).to(device).requires_grad_()
    exact = z.detach().double().requires_grad_()
    found = linear(z, torch.eye(64).to(z), None, activation)
    expected = FUNCTIONS[activation](exact)
    slopes = [torch.autograd.grad(y.sum(), x)[0] for y, x in ((found, z), (expected, exact))]
    normal = z.abs() >= torch.finfo(dtype).tiny  # some hardware reads the others as zero
    limits = {"rtol": 2 * torch.finfo(dtype).eps, "atol": 1e-4}
    torch.testing.assert_close(found.double(), expected, **limits)
    torch.testing.assert_close(slopes[0].double()[normal], slopes[1][normal], **limits)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_nan_spoils_its_own_row_and_no_other(device, activation):
    x, weight, bias = operands(136, 200, 264, device)
    x[5, 7] = torch.nan
    spoilt = linear(x, weight, bias, activation).isnan()
    assert spoilt[5].all()
    assert spoilt.sum() == 264


@pytest.mark.parametrize("size", [64, 63])
def test_a_bias_that_cancels_the_product(device, size):
    x = torch.ones(size, size, dtype=torch.float16, device=device)
    x[:, 0] = torch.linspace(0, 0.03, size)
    check([x, torch.ones_like(x), torch.full_like(x[0], 1 - size)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
def test_other_dtypes_are_left_to_torch(any_device, dtype):
    tensors = operands(5, 7, 3, any_device, dtype)
    activation = None if dtype.is_complex else "gelu"
    assert torch.equal(linear(*tensors, activation), stock(*tensors, activation))


class TestInputsThatBreakOtherLibraries:
    @staticmethod
    def ones(*shape, device):
        return torch.ones(shape, dtype=torch.float16, device=device)

    def test_a_leading_dimension_of_one(self, device):
        y = linear(self.ones(1, 2, 8, device=device), self.ones(4, 8, device=device))
        assert y.tolist() == [[[8] * 4] * 2]

    def test_the_tail_of_the_inner_dimension(self, device):
        y = linear(self.ones(1, 320, device=device), self.ones(4, 320, device=device))
        assert y.tolist() == [[320] * 4]

    @pytest.mark.parametrize(
        "view",
        [
            lambda x: x[0],
            lambda x: x.view(2, 3, 8, 48),
            lambda x: x.T,
            lambda x: x.view(6, 8, 48).transpose(0, 1),
            lambda x: x[3::2],
            lambda x: x[:1].expand(5, 9, 48),
            lambda x: x[:, :1].expand(48, 48),
            lambda x: x.flatten().unfold(0, 48, 8),
            torch._neg_view,
        ],
    )
    def test_views(self, device, view):
        x, weight, _ = operands(48, 48, 48, device)
        check([view(x), weight, None], "gelu")
        if view(weight).dim() == 2:
            check([x, view(weight), None], "gelu")

    def test_bf16_keeps_its_range(self, device):
        x = torch.full((1, 1), 131072, dtype=torch.bfloat16, device=device)
        assert linear(x, torch.ones_like(x), precision="fp16").item() == 131072

    def test_an_unaligned_bias(self, device):
        x, weight, buffer = operands(16, 16, 16, device)
        found, expected = (linear(x, weight[:8], b) for b in (buffer[1:9], buffer[1:9].clone()))
        assert torch.equal(found, expected)

    @pytest.mark.parametrize("size", [(0, 8, 16), (4, 0, 16), (4, 8, 0)])
    def test_empty_tensors(self, device, size):
        rows, inner, columns = size
        shapes = (rows, inner), (columns, inner), (columns,), (8, columns), (8,)
        tensors = [self.ones(*shape, device=device) for shape in shapes]
        check(tensors[:3], "gelu")
        compare(
            lambda x, *p: two_layers(x, p[:2], "gelu", p[2:]),
            lambda x, *p: stock(stock(x, *p[:2], "gelu"), *p[2:]),
            tensors,
        )

    @pytest.mark.gpu
    def test_more_than_two_billion_outputs(self, device):
        if device == "cpu":
            pytest.skip("takes too long")
        y = linear(self.ones(524289, 16, device=device), self.ones(4096, 16, device=device))
        assert [bound.item() for bound in y.aminmax()] == [16, 16]
        del y
        torch.cuda.empty_cache()
