import itertools

import pytest
import torch

from inspan.core.cuda.nvrtc import ARCHITECTURES, compile_source
from inspan.linear.backends.cuda import (
    FIRST_ARCHITECTURES,
    activation_backward,
    column_sums,
    fp8,
    padding,
)
from inspan.linear.backends.cuda.gemm import adapters, hopper, unfused
from tests import sanitizer
from tests.linear.backends.cuda.problems import problem
from tests.linear.oracle import ACTIVATIONS


def compiles(source, architecture):
    return compile_source(source, architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.slow
def test_the_portable_kernels_compile(architecture):
    sources = [padding.SOURCE]
    for dtype, first in FIRST_ARCHITECTURES.items():
        for activation, vectorized in zip(ACTIVATIONS, itertools.cycle([True, False])):
            if architecture >= first:
                sources.append(activation_backward.source(dtype, activation, vectorized))
            if architecture >= fp8.FIRST_QUANTIZING_ARCHITECTURE:
                sources.append(fp8.source(dtype, vectorized))
    assert all(compiles(source, architecture) for source in sources)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.slow
def test_the_passes_around_a_librarys_gemm_compile(architecture):
    dtype = torch.bfloat16 if architecture % 20 == 0 else torch.float16
    sources = [
        adapters.dequantize_source(dtype),
        column_sums.source(dtype),
        activation_backward.source(dtype, "silu", vectorized=True, gated=True),
        *unfused.sources(problem(dtype=dtype, activation="quick_gelu", columns=1001)),
        *unfused.sources(problem(dtype=dtype, gated=True), scaled=True),
    ]
    assert [compiles(source, architecture) for source in sources] == [True] * 5


@pytest.mark.parametrize(
    ("tiling", "changes"),
    list(
        zip(
            hopper.TILINGS,
            [
                {"activation": "gelu_tanh"},
                {"precision": "fp8", "activation": None},
                {"mode": "backward", "activation": "gelu", "transposed": True},
                {"mode": "save_preact", "activation": "silu", "dtype": torch.bfloat16},
                {"columns": 1001, "activation": "relu"},
                {"inner": 64, "transposed": True},
            ],
            strict=True,
        )
    ),
)
@pytest.mark.slow
def test_the_hopper_kernel_compiles(tiling, changes):
    assert compiles(hopper.source(problem(**changes), tiling), hopper.ARCHITECTURE)


@pytest.mark.parametrize(
    "changes",
    [
        {"gated": True, "mode": "save_preact", "precision": "fp8", "inner": 4096},
        {"gated": True, "mode": "backward", "transposed": True},
        {"residual": True, "activation": None, "transposed": True, "dtype": torch.bfloat16},
        {"group": (2048, 1024, 1024), "activation": None},
    ],
    ids=str,
)
@pytest.mark.slow
def test_its_variations_compile(changes):
    assert compiles(hopper.source(problem(**changes), hopper.TILINGS[0]), hopper.ARCHITECTURE)


def test_it_compiles_with_several_fp8_chunks():
    long = problem(inner=4096, precision="fp8", dtype=torch.bfloat16)
    assert compiles(hopper.source(long, hopper.TILINGS[0]), hopper.ARCHITECTURE)


@pytest.mark.gpu
@pytest.mark.parametrize("tool", sanitizer.TOOLS)
def test_the_sanitizer_finds_nothing(tool):
    sanitizer.assert_sanitary("tests.linear.backends.cuda.exercise", tool)
