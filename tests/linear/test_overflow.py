"""Sums that fit in fp16, although their first terms alone do not."""

import pytest
import torch

from inspan.linear import linear
from tests.linear import providers
from tests.linear.calls import two_layers
from tests.linear.oracle import differentiate, relative_error, stock

TOTAL = 3 * 2**14


def rise_and_fall(length, device):
    """Terms of which the first half add up to twice TOTAL. Both values are exact in fp8."""
    terms = torch.full((length,), 4 * TOTAL / length, dtype=torch.float16, device=device)
    terms[length // 2 :] *= -1 / 2
    return terms


@pytest.mark.parametrize("precision", ["full", "fp8"])
@pytest.mark.parametrize("size", [(136, 512, 264), (136, 2048, 131), (16, 32768, 16)], ids=str)
def test_in_a_product(device, size, precision):
    if precision == "fp8":
        providers.skip_without_fp8(device)
    rows, inner, columns = size
    weight = rise_and_fall(inner, device).repeat(columns, 1)
    x = weight.new_ones(rows, inner)
    for each in x, x.clone().requires_grad_():
        y = linear(each, weight, None, "silu", precision)
        assert relative_error(y, torch.full_like(y, TOTAL).double()) <= 0.06


@pytest.mark.parametrize("inner", [512, 4096, 32768])
def test_in_fp8_before_the_bias_is_added(device, inner):
    """Every value is rounded to the largest in fp8, so no unscaled sum is larger than this."""
    providers.skip_without_fp8(device)
    x = torch.ones(136, inner, dtype=torch.float16, device=device)
    y = linear(x, x * (2**16 / inner), x.new_full((136,), TOTAL - 2**16), None, "fp8")
    assert relative_error(y, torch.full_like(y, TOTAL).double()) <= 0.03


@pytest.mark.parametrize("peak", [2.0**-12, 2.0**6])
def test_long_sums_in_fp8_keep_their_small_terms(device, peak):
    """An outlier that meets only zeros sets the scale, and adds nothing."""
    providers.skip_without_fp8(device)
    x, weight = (torch.randn(136, 4096).to(device, torch.bfloat16) * peak / 1000 for _ in range(2))
    x[:, :2], weight[:, :2] = x.new_tensor([peak, 0]), x.new_tensor([0, peak])
    exact = x.double() @ weight.double().T
    assert relative_error(linear(x, weight, precision="fp8"), exact) <= 0.06


@pytest.mark.parametrize("activation", [None, "relu", "gelu_tanh"])
def test_in_the_gradient_of_a_bias(device, activation):
    cotangent = rise_and_fall(4096, device)[:, None].repeat(1, 8)
    x, weight, bias = torch.zeros_like(cotangent), torch.eye(8).to(cotangent), cotangent[0] / 3

    def one(bias):
        return linear(x, weight, bias, activation)

    def two(bias):
        return two_layers(x, (weight, bias), activation, (weight, None))

    for function in one, two:
        assert differentiate(function, [bias], cotangent)[1].tolist() == [TOTAL] * 8


def test_in_the_gradient_of_an_input_that_a_batch_shares(device):
    weight = rise_and_fall(32, device).view(2, 16, 1).repeat(1, 1, 8)
    x, cotangent = weight.new_zeros(4, 8), torch.ones(2, 4, 16)
    found, exact = (
        differentiate(function, [x.to(dtype), weight.to(dtype)], cotangent)[1]
        for function, dtype in ((linear, torch.float16), (stock, torch.float64))
    )
    assert torch.equal(found.double(), exact)
