"""`ComplexBatchNorm` in one process. `ranks/batch_norm.py` has it on several."""

import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call
from torch.testing import assert_close

from inspan.distributed import ComplexBatchNorm
from tests.distributed.training.whitening import correlated, randomised, statistics, whitened

DTYPES = torch.complex64, torch.complex128
VIEWS = [lambda z: z, torch.conj, lambda z: z.mT.contiguous().mT, lambda z: z[::2]]


def test_it_has_the_arguments_of_sync_batch_norm():
    ours, torchs = (
        [(each.name, each.default) for each in inspect.signature(kind).parameters.values()]
        for kind in (ComplexBatchNorm, nn.SyncBatchNorm)
    )
    assert ours[: len(torchs)] == torchs


@settings(max_examples=40)
@given(
    shape=st.tuples(st.integers(7, 9), st.integers(1, 3), st.lists(st.integers(1, 3), max_size=3)),
    dtype=st.sampled_from(DTYPES),
    view=st.sampled_from(VIEWS),
    options=st.fixed_dictionaries(
        dict.fromkeys(["affine", "bias", "track_running_stats"], st.booleans())
        | {"eps": st.sampled_from([0, 1e-5, 0.3])}
    ),
)
def test_values_and_gradients(shape, dtype, view, options):
    z = correlated(*shape[:2], *shape[2], dtype=dtype).requires_grad_()
    layer = randomised(ComplexBatchNorm(shape[1], dtype=dtype, **options))
    found, expected = layer(view(z)), whitened(view(z), layer.weight, layer.bias, layer.eps)
    inputs, cotangent = [z, *layer.parameters()], correlated(*found.shape, dtype=dtype, seed=1)
    tolerance = 1e-4 if dtype == torch.complex64 else 1e-11
    found, expected = (
        [y, *torch.autograd.grad(y, inputs, cotangent)] for y in (found, expected.to(dtype))
    )
    assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "z",
    [
        correlated(5, 2),
        torch.tensor([[1], [1j], [-1], [-1j]]),
        torch.tensor([[1], [2], [4]]) * (1 + 2j),
    ],
    ids=["correlated", "equal eigenvalues", "singular"],
)
@pytest.mark.parametrize("is_training", [True, False])
def test_derivatives_by_finite_differences(z, is_training):
    layer = randomised(ComplexBatchNorm(z.shape[1], eps=0.01, dtype=torch.complex128))
    layer(z := z.to(torch.complex128, copy=True))
    layer.train(is_training)

    def function(z, weight, bias):
        return functional_call(layer, {"weight": weight, "bias": bias}, (z,))

    inputs = z.requires_grad_(), layer.weight, layer.bias
    assert gradcheck(function, inputs)
    assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_under_torch_func():
    layer = randomised(ComplexBatchNorm(2, track_running_stats=False, dtype=torch.complex128))
    z = correlated(3, 5, 2)

    def gradients(function):
        return torch.func.grad(lambda each: function(each).abs().sum())

    oracle = gradients(lambda each: whitened(each, layer.weight, layer.bias))
    assert_close(torch.vmap(gradients(layer))(z), torch.stack([oracle(each) for each in z]))
    frozen = randomised(ComplexBatchNorm(2, dtype=torch.complex128)).eval()
    assert_close(torch.func.jvp(frozen, (z[0],), (z[1],))[1], frozen(z[0] + z[1]) - frozen(z[0]))


def test_it_stays_on_its_own_gpu(mock_gpus):
    mock_gpus.forbidden = {0}
    z, results = correlated(5, 2), []
    for device in "cuda:1", "cpu":
        layer = ComplexBatchNorm(2, momentum=None, device=device)
        layer(z.to(device)).abs().sum().backward()
        results.append([layer.weight.grad.cpu(), layer.eval()(z.to(device)).cpu()])
    assert_close(*results)


def test_it_starts_with_unit_power():
    y = ComplexBatchNorm(2)(correlated(50, 2, dtype=torch.complex64))
    assert y.abs().square().mean(0).tolist() == pytest.approx([1, 1], abs=1e-4)


@pytest.mark.parametrize(("dtype", "mean"), [(torch.complex64, 1e6), (torch.complex128, 1e9)])
def test_a_large_mean_costs_no_digits(dtype, mean):
    z = correlated(500, 2, dtype=dtype) + mean * (1 - 1j)
    found = ComplexBatchNorm(2, affine=False)(z)
    assert_close(found, whitened(z - mean * (1 - 1j)).to(dtype), rtol=0, atol=1e-6)


@pytest.mark.parametrize("scale", [1e-20, 1e25])
def test_squares_may_leave_the_range_of_float32(scale):
    z = correlated(50, 2, dtype=torch.complex64) * scale
    assert_close(ComplexBatchNorm(2, 0, affine=False)(z), whitened(z, eps=0).to(z.dtype))


@pytest.mark.parametrize("direction", [0, 1, 1j, 3 + 4j, 60 - 80j])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_singular_covariance(direction, dtype):
    z = (correlated(200, 3, dtype=dtype).real * direction + (2 + 1j)).requires_grad_()
    layer = ComplexBatchNorm(3, momentum=1, affine=False)
    # Across the line that the values lie on, one ulp of the input is divided by √eps.
    tolerance = max(torch.finfo(dtype).eps * z.abs().max().item() / layer.eps**0.5, 1e-6)
    y = layer(z)
    assert_close(y, whitened(z).to(dtype), rtol=0, atol=tolerance)
    assert torch.autograd.grad(y, z, correlated(200, 3, dtype=dtype, seed=1))[0].isfinite().all()
    assert layer.eval()(z).isfinite().all()


@pytest.mark.parametrize("momentum", [0.1, 1, None])
def test_running_statistics_and_eval(momentum):
    layer = randomised(ComplexBatchNorm(3, momentum=momentum, dtype=torch.complex128))
    expected = torch.zeros(3, 2).double(), torch.eye(2).double().expand(3, 2, 2)
    for step in range(1, 4):
        layer(z := correlated(4 + step, 3, 2, seed=step) * step)
        layer(z[:0])
        pairs = zip(expected, statistics(z, correction=1), strict=True)
        expected = [old.lerp(new, momentum or 1 / step) for old, new in pairs]
    layer.eval()
    assert_close(layer(z[:1]), whitened(z[:1], layer.weight, layer.bias, given=expected))
    assert_close([layer.running_mean, layer.running_var], expected)
    assert layer.num_batches_tracked == 3
    layer.reset_parameters()
    assert_close(layer.state_dict(), ComplexBatchNorm(3, dtype=torch.float64).state_dict())


def test_without_running_statistics_eval_uses_the_batch():
    layer, z = ComplexBatchNorm(2, affine=False, track_running_stats=False), correlated(6, 2)
    assert_close(layer.eval()(z), whitened(z))
    assert not layer.state_dict()


def test_an_empty_batch_gives_zero_gradients():
    layer = ComplexBatchNorm(2)
    layer(correlated(0, 2, 3)).abs().sum().backward()
    assert not any(each.grad.any() for each in layer.parameters())


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_it_keeps_the_memory_format_and_half_precision():
    z = correlated(4, 3, 2, 5, dtype=torch.complex64).to(memory_format=torch.channels_last)
    layer = ComplexBatchNorm(3)
    assert layer(z).stride() == z.stride()
    with torch.autocast("cpu"):
        half = layer(z.chalf())
    assert half.dtype == torch.complex32
    assert_close(half.cfloat(), layer(z), rtol=0, atol=5e-3)


def test_the_backward_pass_keeps_one_copy_of_the_input():
    z, saved = correlated(4096, 2, dtype=torch.complex64).requires_grad_(), {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
        ComplexBatchNorm(2)(z)
    assert z.nbytes <= sum(each.nbytes() for each in saved.values()) < 1.1 * z.nbytes


@pytest.mark.filterwarnings("ignore:Complex modules")
def test_converting_a_model_leaves_it_real_and_in_place():
    model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(ComplexBatchNorm(2)))
    expected = ComplexBatchNorm(2).double()
    assert_close(model.to(torch.complex128)[0].state_dict(), expected.state_dict())
    assert_close(model(z := correlated(5, 2)), expected(z))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ComplexBatchNorm(0), ValueError, "num_features"),
        (lambda: ComplexBatchNorm(2, eps=-1), ValueError, "eps"),
        (lambda: ComplexBatchNorm(2, momentum=2), ValueError, "momentum"),
        (lambda: ComplexBatchNorm(2, dtype=torch.int32), TypeError, "dtype"),
        (lambda: ComplexBatchNorm(2)(torch.ones(3, 2)), TypeError, "complex tensor"),
        (lambda: ComplexBatchNorm(2)(correlated(2)), ValueError, r"\[N, 2, ...\]"),
        (lambda: ComplexBatchNorm(2)(correlated(3, 1)), ValueError, r"\[N, 2, ...\]"),
        (lambda: ComplexBatchNorm(2)(correlated(1, 2)), ValueError, "more than one value"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
