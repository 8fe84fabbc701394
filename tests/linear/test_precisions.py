"""The bounds that docs/linear.md states for fp16 accumulation and fp8."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

import inspan
from inspan.linear import MLP, linear
from inspan.linear.backends import select_backend
from inspan.linear.backends.cuda import fp8
from inspan.linear.backends.cuda.gemm import cublaslt_plans
from tests.linear import providers
from tests.linear.oracle import ACTIVATIONS, differentiate, operands, relative_error, stock

FP8_BOUND = 0.06


def fp16_bound(inner):
    return 2**-11 * (2 + inner**0.5 / 8)


def rounded_to_fp8(matrix):
    """By search among all e4m3 values."""
    grid = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double().to(matrix.device)
    scales = matrix.double().abs().amax(-1, keepdim=True) / 448
    nearest = grid[torch.bucketize(matrix.double().abs() / scales, (grid[1:] + grid[:-1]) / 2)]
    return nearest * scales * matrix.sign()


@pytest.mark.parametrize("inner", [64, 4096])
def test_fp16_precision(any_device, inner):
    tensors = operands(64, inner, 64, any_device)
    exact = stock(*(t.double() for t in tensors), "gelu")
    assert relative_error(linear(*tensors, "gelu", "fp16"), exact) <= fp16_bound(inner)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("provider", "inner"), [("cublaslt fp16", 4096), ("cublaslt fp16 padded", 4093)]
)
def test_real_fp16_accumulation(monkeypatch, activation, provider, inner):
    monkeypatch.setattr(cublaslt_plans, "FULL_RATE_ARCHITECTURES", ())
    tensors = operands(512, inner, 512, providers.GPU)
    exact = stock(*(t.double() for t in tensors), activation)
    full = relative_error(linear(*tensors, activation), exact)
    with providers.forcing(provider):
        inferred = linear(*tensors, activation, "fp16")
        trained = linear(tensors[0].requires_grad_(), *tensors[1:], activation, "fp16")
    for y in inferred, trained:
        assert 1.5 * full < relative_error(y, exact) <= fp16_bound(inner)


class TestFp8:
    @pytest.fixture(autouse=True)
    def supported(self, request):
        name = "device" if "device" in request.fixturenames else "any_device"
        providers.skip_without_fp8(request.getfixturevalue(name))

    @pytest.mark.parametrize("activation", [None, "gelu_tanh"])
    @pytest.mark.parametrize("size", [(136, 256, 264), (67, 45, 131), (3, 4200, 72)])
    def test_values_and_gradients(self, device, dtype, activation, size):
        x, weight, bias = tensors = operands(*size, device, dtype)
        rounded = stock(rounded_to_fp8(x), rounded_to_fp8(weight), bias.double(), activation)
        assert relative_error(linear(*tensors, activation, "fp8"), rounded) <= 0.01

        cotangent = torch.randn(rounded.shape)
        ours = partial(linear, activation=activation, precision="fp8")
        exact = partial(stock, activation=activation), [t.double() for t in tensors], cotangent
        for pair in zip(
            differentiate(ours, tensors, cotangent), differentiate(*exact), strict=True
        ):
            assert relative_error(*pair) <= FP8_BOUND

    def test_views_and_batches(self, device):
        x, weight, bias = operands(96, 96, 96, device)
        for tensors in (
            (x.T, weight.T, bias),
            (x[:, 1:], weight[:, :-1], None),
            (x.view(3, 32, 96), weight.view(3, 32, 96), bias.view(3, 32)),
        ):
            exact = stock(*(None if t is None else t.double() for t in tensors))
            assert relative_error(linear(*tensors, None, "fp8"), exact) <= FP8_BOUND

    def test_rows_do_not_affect_each_other(self, device):
        x, weight, _ = operands(8, 256, 256, device, torch.bfloat16)
        x *= torch.tensor([1e-20, 1e-3, 1, 1e4, 1e20, 0, torch.nan, torch.inf]).to(x)[:, None]
        y, exact = linear(x, weight, precision="fp8"), x.double() @ weight.double().T
        assert max(map(relative_error, y[:5], exact[:5])) <= FP8_BOUND
        assert (y[5] == 0).all()
        assert not y[6:].isfinite().any()

    @pytest.mark.parametrize("inner", [4096, 32768, 65536])
    def test_a_long_sum_of_positive_terms(self, device, inner):
        x, weight = (torch.rand(16, inner).to(device, torch.bfloat16) for _ in range(2))
        exact = x.double() @ weight.double().T
        assert relative_error(linear(x, weight, precision="fp8"), exact) <= 0.03

    def test_back_ends_quantise_alike(self, any_device, dtype):
        matrix = torch.randn(21, 1100).to(any_device, dtype)
        found = select_backend(matrix.device, dtype).quantize(matrix)
        values = found.values.view(torch.float8_e4m3fn).float()
        restored = (values * found.scales[:32, None]).double()
        assert relative_error(restored[:21, :1100], rounded_to_fp8(matrix)) < 0.005  # ties differ
        assert values.shape == (32, 1104)
        assert not values[21:].any()
        assert not values[:, 1100:].any()

    @pytest.mark.parametrize("columns", [5, 40, 256, 1001, 4096, 8200, 17001])
    def test_each_row_is_scaled_by_its_own_peak(self, any_device, columns):
        peaks = torch.arange(2.0, 302)
        matrix = torch.rand(300, columns, generator=torch.Generator().manual_seed(0)) + 0.25
        matrix[range(300), torch.linspace(0, columns - 1, 300).long()] = -peaks
        found = select_backend(torch.device(any_device), torch.float16).quantize(
            matrix.to(any_device, torch.float16)
        )
        values, scales = found.values.view(torch.float8_e4m3fn).float().cpu(), found.scales.cpu()
        torch.testing.assert_close(scales[:300], peaks / 448)
        restored = values[:300, :columns] * scales[:300, None]
        torch.testing.assert_close(restored, matrix, rtol=0.064, atol=0)
        assert not scales[304:].any()

    @torch.no_grad()
    def test_an_mlp_under_autocast(self, any_device):
        mlp, x = MLP(64, 128, device=any_device), torch.randn(32, 64, device=any_device)
        exact = mlp(x).double()
        with torch.autocast(x.device.type, torch.bfloat16):
            assert 0.01 < relative_error(mlp.quantize()(x), exact) <= 2**0.5 * FP8_BOUND


def test_older_cards_refuse_fp8():
    card = SimpleNamespace(architecture=86, device="cuda:1", name="RTX 3090")
    with pytest.raises(inspan.DeviceError, match=r"8\.9 .* cuda:1 \(RTX 3090\) has 8\.6"):
        fp8.require_support(card)
