"""The row-wise quantiser, with fp8 instructions and as Ampere runs it."""

from dataclasses import replace

import pytest
import torch

from inspan.linear.backends.cuda import fp8
from inspan.linear.precisions import FP8_MAX
from tests.linear import providers
from tests.linear.backends.cuda.plans import context_on


@pytest.fixture(params=["native", "as on Ampere"])
def quantize(request, monkeypatch):
    source = fp8.source

    def without_instructions(*arguments):
        native = source(*arguments)
        return replace(native, defines=(*native.defines, ("FP8_INSTRUCTIONS", 0)))

    if request.param != "native":
        monkeypatch.setattr(fp8, "source", without_instructions)
    monkeypatch.setattr(fp8, "quantizer", fp8.quantizer.__wrapped__)
    return lambda matrix: fp8.quantize(context_on(providers.GPU), matrix.to(providers.GPU))


@pytest.mark.gpu
def test_every_number_is_rounded_as_torch_rounds_it(quantize, dtype):
    numbers = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    numbers = numbers.where(numbers.abs() <= FP8_MAX, FP8_MAX)
    values, scales = quantize(numbers[None])
    assert scales[0] == 1
    assert torch.equal(values[0].cpu(), numbers.to(torch.float8_e4m3fn).view(torch.uint8))


@pytest.mark.gpu
def test_a_nan_stays_and_its_scale_is_not_finite(quantize):
    matrix = torch.ones(3, 16, dtype=torch.float16)
    matrix[:2, 0] = torch.tensor([torch.nan, torch.inf])
    values, scales = quantize(matrix)
    assert values.view(torch.float8_e4m3fn)[:3, 0].float().isnan().tolist() == [True, True, False]
    assert scales[:3].isfinite().tolist() == [False, False, True]
