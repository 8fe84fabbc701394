"""Converting one layer, and restoring it."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from inspan.linear import Linear, linear
from inspan.linear.bare import is_bare
from inspan.linear.conversion import projection_of, restore, to_fp8, with_precision
from inspan.linear.functional import run_layer
from tests.linear.conversion.layers import KINDS, exact, make, saved_weight
from tests.linear.oracle import relative_error

CONVERSIONS = {
    "fp16": lambda layer: with_precision(layer, "fp16"),
    "fp8": lambda layer: with_precision(layer, "fp8"),
    "fp8 only": to_fp8,
}
every_kind = pytest.mark.parametrize("kind", KINDS)
every_conversion = pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)


def inputs(rows=64, device="cpu", dtype=torch.bfloat16):
    return torch.randn(rows, 40).to(device, dtype)


@every_kind
@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_a_lower_precision_keeps_the_parameters_and_trains(kind, precision, any_device):
    layer, x = make(kind, device=any_device), inputs(device=any_device)
    original, weight, before = type(layer), layer.weight, layer(x)
    assert with_precision(layer, precision) is layer
    assert isinstance(layer, original)
    assert layer.weight is weight
    assert list(layer.state_dict()) == ["weight", "bias"]
    matrix = weight.T if kind == "conv1d" else weight
    y, expected = layer(x), linear(x, matrix, layer.bias, None, precision)
    assert torch.equal(y, expected)
    assert torch.equal(*(torch.autograd.grad(each.sum(), weight)[0] for each in (y, expected)))
    assert type(with_precision(layer, "full")) is original
    assert torch.equal(layer(x), before)


@every_kind
@pytest.mark.parametrize(("rows", "bound"), [(1, 0.01), (32, 0.01), (200, 0.04)])
def test_an_fp8_layer_multiplies_by_its_saved_weight(kind, rows, bound, any_device, dtype):
    layer, x = make(kind, device=any_device, dtype=dtype), inputs(rows, any_device, dtype)
    unquantised = exact(layer, x)
    y = to_fp8(layer)(x)
    assert y.dtype == dtype
    assert relative_error(y, unquantised) < 0.06
    assert relative_error(y, exact(layer, x, saved_weight(layer))) < bound


@every_kind
def test_the_old_weight_is_freed_and_little_over_half_is_held(kind, any_device):
    layer = make(kind, 256, 192, any_device)
    size, old = layer.weight.nbytes + layer.bias.nbytes, weakref.ref(layer.weight.untyped_storage())
    tensors = [*to_fp8(layer).parameters(), *layer.buffers()]
    assert old() is None
    assert sum(each.untyped_storage().nbytes() for each in tensors) <= 0.55 * size


@every_kind
@every_conversion
def test_restoring_leaves_no_trace(kind, convert):
    layer = make(kind)
    before, kind_before = copy.deepcopy(layer), type(layer)
    assert type(restore(convert(layer))) is kind_before
    assert repr(layer) == repr(before)
    assert vars(layer).keys() == vars(before).keys()
    assert not layer._buffers
    assert [name for name, _ in layer.named_parameters()] == ["weight", "bias"]
    weight = layer.weight
    assert type(weight) is nn.Parameter
    assert weight.requires_grad
    assert weight.is_contiguous()
    assert weight.dtype == torch.bfloat16
    assert relative_error(weight, before.weight.double()) <= 0.04 * (convert is to_fp8)


@every_kind
@every_conversion
def test_copies_and_pickles_stay_converted(kind, convert):
    layer, x = convert(make(kind)), inputs()
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert type(twin) is type(layer)
        assert torch.equal(twin(x), layer(x))
        assert type(restore(twin)) is type(make(kind))


@every_kind
@pytest.mark.parametrize("convert", [lambda layer: layer, *CONVERSIONS.values()])
def test_only_a_bare_layer_has_a_projection(kind, convert, compile_, monkeypatch):
    layer, x = make(kind), inputs()
    original = type(layer)
    convert(layer)
    compiled = compile_(lambda x: run_layer(x, projection_of(layer)))
    with torch.no_grad():
        assert torch.allclose(run_layer(x, projection_of(layer)), layer(x), atol=0.01)
        assert torch.allclose(compiled(x), layer(x), atol=0.01)
    with layer.register_forward_hook(lambda *_: None):
        assert projection_of(layer) is None
    layer.forward = layer.forward  # as accelerate leaves it
    assert is_bare(layer)
    monkeypatch.setattr(original, "forward", lambda self, x: x)
    del layer.forward
    assert projection_of(layer) is None
    assert layer(x) is x


def test_other_modules_are_refused_with_the_reason():
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    hooked, integers = nn.Linear(4, 4), nn.Linear(4, 4)
    hooked.register_forward_hook(lambda *_: None)
    integers.weight = nn.Parameter(torch.ones(4, 4, dtype=torch.int8), requires_grad=False)
    for module, reason in (Scaled(4, 4), "Scaled"), (hooked, "hook"), (integers, "int8"):
        for convert in CONVERSIONS.values():
            with pytest.raises(TypeError, match=reason):
                convert(module)
    assert projection_of(Scaled(4, 4)) is None
    assert projection_of(torch.relu) is None
    with pytest.raises(ValueError, match="precision"):
        with_precision(nn.Linear(4, 4), "fp4")
    with pytest.raises(ValueError, match="only in fp8"):
        with_precision(to_fp8(nn.Linear(4, 4)), "full")


@every_conversion
def test_inspans_layer_keeps_its_activation_and_gets_its_own_precision_back(convert):
    layer, x = Linear(40, 24, activation="relu", dtype=torch.bfloat16).quantize(), inputs()
    expected = exact(layer, x).relu()
    assert relative_error(convert(layer)(x), expected) < 0.06
    assert projection_of(layer) is None
    assert restore(layer).precision == "fp8"
    assert relative_error(layer(x), expected) < 0.06


def test_a_later_parametrization_takes_effect():
    layer, x = with_precision(make("torch"), "fp8"), inputs()
    parametrize.register_parametrization(layer, "weight", nn.ReLU())
    assert projection_of(layer) is None
    assert relative_error(layer(x), exact(layer, x)) < 0.06
    with pytest.raises(RuntimeError, match="parametrization"):
        restore(layer)


@every_kind
@pytest.mark.parametrize(
    ("change", "dtype"),
    [
        (nn.Module.half, torch.float16),
        (nn.Module.float, torch.float32),
        (lambda layer: layer.to("cpu", torch.float64), torch.float64),
        (lambda layer: layer.type(torch.float16), torch.float16),
    ],
)
def test_a_new_dtype_leaves_the_values_and_scales(kind, change, dtype, any_device):
    layer = to_fp8(make(kind, device=any_device))
    before = saved_weight(layer).cpu()
    change(layer)
    assert layer.weight.dtype == layer.bias.dtype == dtype
    assert torch.equal(saved_weight(layer).cpu(), before)
    x = inputs(4, layer.bias.device, dtype)
    assert relative_error(layer(x), exact(layer, x, saved_weight(layer))) < 0.01


def test_buffers_that_were_cast_directly_are_refused():
    layer = to_fp8(make("torch"))
    layer(inputs())
    for buffer in layer.buffers():
        if buffer.is_floating_point():
            buffer.data = buffer.data.half()
    with pytest.raises(TypeError, match="float16"):
        layer(inputs())


def test_a_layer_quantised_in_inference_mode_passes_gradients():
    layer, x = make("torch"), inputs().requires_grad_()
    with torch.inference_mode():
        to_fp8(layer)
    layer(x).sum().backward()
    assert relative_error(x.grad, saved_weight(layer).sum(0).expand(64, 40)) < 0.01
    assert torch.equal(layer.bias.grad, torch.full((24,), 64.0).bfloat16())


@pytest.mark.parametrize("name", ["fp8_values", "fp8_scales", "bias"])
def test_a_call_reads_the_tensors_that_the_layer_has_then(name):
    layer, other, x = to_fp8(make("torch")), to_fp8(make("torch")), inputs()
    before, twin = layer(x), copy.deepcopy(layer)
    assert projection_of(layer) is projection_of(layer)
    setattr(twin, name, getattr(other, name))
    lent = torch.func.functional_call(layer, {name: getattr(other, name)}, x)
    assert torch.equal(lent, twin(x))
    assert not torch.equal(lent, before)
    assert torch.equal(layer(x), before)
    assert b"Projection" not in pickle.dumps(layer)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.to("meta"),
        lambda layer: layer.load_state_dict(make("torch").state_dict(), assign=True),
        lambda layer: setattr(layer, "fp8_values", layer.fp8_values.clone()),
        restore,
    ],
)
@torch.no_grad()
def test_a_call_keeps_no_old_values_alive(change):
    layer = to_fp8(make("torch"))
    layer(inputs())
    old = weakref.ref(layer.fp8_values)
    change(layer)
    assert old() is None
