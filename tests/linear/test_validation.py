import pytest
import torch

from inspan.linear import MLP, Linear, fuse, gated_linear, linear
from inspan.linear.functional import run_layer
from inspan.linear.precisions import Fp8Weight
from inspan.linear.projection import Projection


def ones(*shape, dtype=torch.float16, device="meta"):
    return torch.ones(shape, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((ones(1, 2560, 8192), ones(8192, 28672)), ValueError, r"\(8192, 28672\).*pass its `.T`"),
        ((ones(2, 5), ones(4, 8)), ValueError, r"got \(2, 5\) and \(4, 8\)\.$"),
        ((ones(), ones(4, 8)), ValueError, r"got \(\) and \(4, 8\)"),
        ((ones(8), ones(8)), ValueError, r"got \(8,\) and \(8,\)"),
        ((ones(8), ones(4, 8), ones(8)), ValueError, r"shape \(4,\), but got \(8,\)"),
        ((ones(8), ones(3, 4, 8), ones(2, 4)), ValueError, r"\(4,\) or \(3, 4\), but got \(2, 4\)"),
        ((ones(2, 5, 8), ones(3, 4, 8)), ValueError, r"x \(2, 5, 8\) and weight \(3, 4, 8\)"),
        (
            (ones(8), ones(4, 8).float()),
            TypeError,
            "x is torch.float16 and weight is torch.float32",
        ),
        (
            (ones(8), ones(4, 8), ones(4).bfloat16()),
            TypeError,
            "float16 and bias is torch.bfloat16",
        ),
        ((ones(8, device="cpu"), ones(4, 8)), ValueError, "x is on cpu and weight is on meta"),
        ((ones(8), ones(4, 8), ones(4, device="cpu")), ValueError, "on meta and bias is on cpu"),
        ((ones(8), ones(4, 8), None, "swish"), ValueError, "'gelu_tanh', 'silu'.*got 'swish'"),
        ((ones(8), ones(4, 8), None, torch.nn.GELU()), ValueError, "got GELU"),
        ((ones(8), ones(4, 8), None, None, "fp4"), ValueError, "'fp8'.*got 'fp4'"),
        ((ones(8).long(), ones(4, 8).long(), None, None, "fp8"), TypeError, "got torch.int64"),
        (([1.0], ones(4, 1)), TypeError, "x to be a tensor, but got list"),
        ((ones(8), None), TypeError, "weight to be a tensor, but got NoneType"),
        ((ones(8), ones(4, 8), "gelu"), TypeError, "bias to be a tensor, but got str"),
    ],
)
def test_errors_show_both_sides(arguments, error, message):
    with pytest.raises(error, match=message):
        linear(*arguments)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((ones(4, 8), ones(1, 8)), ValueError, r"one shape, but got \(4, 8\) and \(1, 8\)"),
        ((ones(8, 4), ones(8, 4)), ValueError, "pass its `.T`"),
        ((ones(4, 8), None), TypeError, "up_weight to be a tensor, but got NoneType"),
        ((ones(4, 8), ones(4, 8).float()), TypeError, "up_weight is torch.float32"),
        ((ones(4, 8), ones(4, 8), ones(4, device="cpu")), ValueError, "gate_bias is on cpu"),
        ((ones(4, 8), ones(4, 8), ones(4), ones(8)), ValueError, r"up_weight .* got \(8,\)"),
        ((ones(4, 8), ones(4, 8), None, None, "swiglu"), ValueError, "got 'swiglu'"),
    ],
)
def test_a_gated_layer_names_the_operand(arguments, error, message):
    with pytest.raises(error, match=message):
        gated_linear(ones(2, 8), *arguments)


@pytest.mark.parametrize(
    ("values", "scales"),
    [
        (ones(4, 8, dtype=torch.uint8), ones(528, dtype=torch.float32)),
        (ones(16, 16), ones(528, dtype=torch.float32)),
        (ones(16, 16, dtype=torch.uint8), ones(16, dtype=torch.float32)),
        (ones(16, 16, dtype=torch.uint8), ones(528)),
    ],
)
def test_an_fp8_weight_must_have_its_padding_and_dtypes(values, scales):
    with pytest.raises(ValueError, match=r"uint8 values of shape \(16, 16\) and 528 float32"):
        run_layer(ones(2, 8), Projection(Fp8Weight(values, scales, 4, 8), None, "fp8"))


def test_modules_check_their_options_at_once():
    with pytest.raises(ValueError, match="got 'GELU'"):
        Linear(4, 4, activation="GELU")
    with pytest.raises(ValueError, match="got 'half'"):
        MLP(4, 4, precision="half")
    with pytest.raises(TypeError, match="bias to be a bool, but got 'relu'"):
        MLP(4, 4, 4, "relu")


def test_an_mlp_in_training_checks_both_layers():
    mlp = MLP(8, 16, dtype=torch.float16)
    with pytest.raises(ValueError, match=r"\(2, 9\) and \(16, 8\)"):
        mlp(ones(2, 9, device="cpu"))
    mlp.fc2 = Linear(15, 8, dtype=torch.float16)
    with pytest.raises(ValueError, match=r"\(2, 16\) and \(8, 15\)"):
        mlp(ones(2, 8, device="cpu"))


def test_fuse_wants_a_module():
    with pytest.raises(TypeError, match="got dict"):
        fuse({})
