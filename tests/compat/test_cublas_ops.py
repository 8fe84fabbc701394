import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from inspan.compat import cublas_ops
from inspan.compat.cublas_ops import CublasLinear, CublasLinearGelu, CublasLinearRelu
from tests.linear.oracle import compare, operands, relative_error, stock

EPILOGUES = {None: None, "NONE": None, "RELU": "relu", "GELU": "gelu_tanh"}


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


def assert_near(found, *tensors, activation=None, tolerance=2e-3):
    exact = stock(*(t.double() for t in tensors), activation=activation)
    assert (found.shape, found.dtype) == (exact.shape, tensors[0].dtype)
    assert relative_error(found, exact) < tolerance


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_the_fused_functions(device, epilogue):
    x, weight, bias = tensors = operands(12, 40, 24, device)
    for y in (
        cublas_ops.cublas_half_matmul(x, weight, bias, epilogue, True),
        cublas_ops.cublas_half_matmul(x, weight, bias, epilogue_str=epilogue, has_bias=False),
        cublas_ops.cublaslt_fused_half_matmul_simple(x, weight, bias=bias, epilogue_str=epilogue),
    ):
        assert_near(y, *tensors, activation=EPILOGUES[epilogue])


@pytest.mark.parametrize(("of_a", "of_b"), [((3,), ()), ((), (3,)), ((3,), (3,)), ((), ())])
def test_either_operand_may_be_a_batch(device, of_a, of_b):
    shapes = (*of_a, 5, 16), (*of_b, 8, 16), (8,)
    a, b, bias = (torch.randn(shape).to(device, torch.float16) for shape in shapes)
    assert_near(cublas_ops.cublas_half_matmul_batched_simple(a, b), a, b)
    fused = cublas_ops.cublaslt_fused_half_matmul_batched_simple(a, b, bias, "RELU")
    assert_near(fused, a, b, bias, activation="relu")


def test_the_plain_functions(device):
    a, b = (torch.ones(rows, 320, dtype=torch.float16, device=device) for rows in (1, 4))
    assert cublas_ops.cublas_half_matmul_simple(a, b).tolist() == [[320] * 4]
    assert cublas_ops.hgemv_simt(a, b, block_dim_x=64).tolist() == [[320] * 4]


def test_gradients():
    compare(cublas_ops.cublas_half_matmul, stock, operands(12, 40, 24, "cpu"))


@pytest.mark.parametrize(
    ("kind", "epilogue"),
    [(CublasLinear, "NONE"), (CublasLinearGelu, "GELU"), (CublasLinearRelu, "RELU")],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_the_output_takes_the_inputs_dtype(device, kind, epilogue, dtype):
    layer = kind(40, 24, device=device)
    assert (layer.weight.dtype, layer._epilogue_str, layer.has_bias) == (
        torch.float16,
        epilogue,
        True,
    )
    x = (torch.randn(2, 6, 40) * (1 if dtype == torch.float16 else 1e6)).to(device, dtype)
    tensors = x, layer.weight, layer.bias
    assert_near(layer(x), *tensors, activation=EPILOGUES[epilogue], tolerance=0.01)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert_near(layer(x), *tensors, activation=EPILOGUES[epilogue], tolerance=0.01)


def test_a_second_base_and_weights_that_change(device):
    class Uninitialised(nn.Linear):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.was_initialised = True

        def reset_parameters(self):
            pass

    class Both(CublasLinear, Uninitialised):
        pass

    layer = Both(45, 21, bias=False, device=device, dtype=None)
    assert (layer.was_initialised, layer.has_bias) == (True, False)
    x, weight, _ = operands(7, 45, 21, device)
    layer.weight.data = weight
    for _ in range(2):
        assert_near(layer(x), x, weight)
        weight.data.neg_()


def test_errors():
    ones = torch.ones(8, 4, dtype=torch.float16)
    with pytest.raises(ValueError, match="got 'SILU'"):
        CublasLinear(4, 4, epilogue_str="SILU")
    with pytest.raises(ValueError, match=r"pass its `\.T`"):
        cublas_ops.cublas_half_matmul_simple(ones, ones.T)
    with pytest.raises(TypeError, match=r"got torch\.int64"):
        cublas_ops.cublas_half_matmul_simple(ones.long(), ones)


@pytest.mark.slow
def test_the_shim_installs_and_serves_an_unmodified_program(tmp_path):
    shim = shutil.copytree(Path(__file__).parents[2] / "shims" / "cublas_ops", tmp_path / "shim")
    install = ["pip", "install", "--no-index", "--no-build-isolation", "--target"]
    subprocess.run([sys.executable, "-m", *install, tmp_path, shim], check=True)
    program = """
import torch
from cublas_ops import CublasLinear, cublas_half_matmul
print(cublas_half_matmul(torch.ones(1, 8).half(), torch.ones(2, 8).half()).tolist())
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment
    )
    assert printed.strip() == b"[[8.0, 8.0]]"
