"""Layouts, tilings and the order of candidates, with no device."""

from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inspan.linear.backends.cuda.gemm import cublaslt, cublaslt_plans, heuristics, hopper, timing
from inspan.linear.backends.cuda.padding import Padding
from inspan.linear.backends.cuda.problem import layout_of
from tests.linear.backends.cuda.problems import Card, problem


@given(st.tuples(*[st.integers(1, 4)] * 3), st.tuples(*[st.integers(0, 17)] * 3))
def test_a_layout_addresses_the_same_elements(shape, strides):
    memory = torch.arange(256, dtype=torch.int16)
    matrices = memory.as_strided(shape, strides)
    assert not layout_of(matrices.contiguous()).transposed
    if layout := layout_of(matrices):
        steps = (1, layout.pitch) if layout.transposed else (layout.pitch, 1)
        assert torch.equal(memory.as_strided(shape, (layout.batch_stride, *steps)), matrices)
        assert layout.pitch >= shape[1 if layout.transposed else 2]


@given(st.integers(1, 2000), st.integers(1, 2000), st.booleans())
def test_padding_aligns_everything(inner, columns, transposed):
    padded = Padding(problem(100, inner, columns, transposed), pads_output=True).problem
    assert (padded.operands_aligned, padded.output_aligned, padded.inner % 8) == (True, True, 0)
    assert 0 <= padded.inner - inner < 64
    assert 0 <= padded.columns - columns < 64


@pytest.mark.parametrize(
    ("rows", "columns", "expected"),
    [(8192, 4096, (256, True)), (12608, 4096, (256, False)), (1024, 2048, (128, True))],
)
def test_tilings_fill_their_last_wave(rows, columns, expected):
    assert min(hopper.TILINGS, key=lambda t: t.cost(problem(rows, 1024, columns))) == expected


def test_hopper_is_offered_only_on_hopper():
    assert len(list(hopper.candidates(problem()))) == 3
    assert list(hopper.candidates(problem(context=Card(architecture=89)))) == []


@pytest.mark.parametrize(
    ("architecture", "dtype", "expected"),
    [
        (89, torch.float16, torch.float16),
        (90, torch.float16, torch.float32),
        (89, torch.bfloat16, torch.float32),
    ],
)
def test_fp16_accumulation_is_tried_where_it_pays(architecture, dtype, expected):
    fast = problem(context=Card(architecture=architecture), dtype=dtype, precision="fp16")
    assert cublaslt_plans._accumulators(fast)[0] == expected
    assert cublaslt_plans._accumulators(fast._replace(precision="full")) == [torch.float32]


@pytest.mark.parametrize(
    ("changes", "on_hopper", "on_ada"),
    [
        ({}, "hopper", "cublaslt"),
        ({"activation": "gelu_tanh", "inner": 4096}, "hopper", "cublaslt"),
        ({"rows": 384, "inner": 14336}, "cublaslt", "cublaslt"),
        ({"rows": 256, "inner": 14336, "precision": "fp8", "weight_only": True}, *["cublaslt"] * 2),
        ({"activation": None}, "cublaslt", "cublaslt"),
        ({"rows": 256, "inner": 4096, "columns": 1024}, "cublaslt", "cublaslt"),
        ({"rows": 8, "inner": 64, "columns": 64}, "decoding", "decoding"),
        ({"rows": 300, "inner": 64, "columns": 64}, "hopper", "cublaslt"),
        ({"inner": 1001, "columns": 3003}, "hopper", "cublaslt padded"),
        ({"rows": 128, "inner": 768, "columns": 768}, "decoding", "decoding"),
        ({"rows": 128, "inner": 768, "columns": 768, "activation": None}, "cublaslt", "cublaslt"),
        ({"rows": 67, "inner": 45, "columns": 131}, "torch", "torch"),
        ({"rows": 1, "inner": 4095}, "torch", "torch"),
        ({"mode": "backward", "activation": "gelu_tanh"}, "hopper", "torch"),
    ],
)
def test_defaults(monkeypatch, changes, on_hopper, on_ada):
    matmul = Mock(algorithms=lambda limit: [cublaslt.Algorithm(b"", 0)])
    monkeypatch.setattr(cublaslt_plans, "Matmul", lambda *arguments, **keywords: matmul)
    for architecture, expected in (90, on_hopper), (89, on_ada):
        case = problem(context=Card(architecture=architecture), **changes)
        providers = [candidate.provider for candidate in heuristics.candidates(case)]
        assert providers[0] == expected
        assert case.aligned or "cublaslt" not in providers


@pytest.mark.parametrize(
    ("microseconds", "expected"),
    [([100, 99, 120], 0), ([100, 97, 96], 1), ([100, 97, 90], 2), ([12, 6], 0), ([30, 19, 6], 1)],
)
def test_a_later_candidate_must_win_clearly(microseconds, expected):
    assert timing._winner({n: time / 1e3 for n, time in enumerate(microseconds)}) == expected
