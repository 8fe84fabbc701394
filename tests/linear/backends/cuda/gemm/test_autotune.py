"""Layouts, tilings and the choice of a kernel, with no device."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inspan.linear.backends.cuda.gemm import autotune, cublaslt, cublaslt_plans, hopper, timing
from inspan.linear.backends.cuda.padding import Padding
from inspan.linear.backends.cuda.problem import Candidate, layout_of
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
        ({"activation": "gelu_tanh", "inner": 4096}, "cublaslt", "cublaslt"),
        ({"rows": 8, "inner": 64, "columns": 64}, "hopper", "cublaslt"),
        ({"inner": 1001, "columns": 3003}, "hopper", "cublaslt padded"),
        ({"rows": 67, "inner": 45, "columns": 131}, "torch", "torch"),
        ({"rows": 1, "inner": 4095}, "torch", "torch"),
        ({"mode": "backward", "activation": "gelu_tanh"}, "hopper", "torch"),
    ],
)
def test_defaults(monkeypatch, changes, on_hopper, on_ada):
    matmul = SimpleNamespace(algorithms=lambda limit: [cublaslt.Algorithm(b"", 0)])
    monkeypatch.setattr(cublaslt_plans, "Matmul", lambda *arguments, **keywords: matmul)
    for architecture, expected in (90, on_hopper), (89, on_ada):
        case = problem(context=Card(architecture=architecture), **changes)
        providers = [candidate.provider for candidate in autotune.candidates(case)]
        assert providers[0] == expected
        assert case.aligned or "cublaslt" not in providers


class TestAutotuning:
    @pytest.fixture(autouse=True)
    def timed(self, monkeypatch, tmp_path):
        """Three candidates, of which the last always wins. Gives the problems that were timed."""
        self.candidates = [Candidate(*name, lambda name=name: name) for name in ("a1", "b1", "b2")]
        problems = []
        monkeypatch.setenv("INSPAN_CACHE_DIR", str(tmp_path))
        monkeypatch.delenv("INSPAN_AUTOTUNE", raising=False)
        monkeypatch.setattr(cublaslt, "version", lambda: 1)
        monkeypatch.setattr(autotune, "_winners", {})
        monkeypatch.setattr(autotune, "candidates", lambda _: iter(self.candidates))
        monkeypatch.setattr(
            timing, "fastest", lambda p, *_: problems.append(p) or self.candidates[2]
        )
        return problems

    def test_a_bucket_is_timed_once_for_all_processes(self, timed):
        assert autotune.choose(problem(4000), ()) == ("b2", True)
        autotune._winners.clear()
        assert autotune.choose(problem(4096), ()) == ("b2", True)
        assert len(timed) == 1
        for other in problem(4097), problem(activation="relu"), problem(context=Card("H200")):
            autotune.choose(other, ())
        assert len(timed) == 4

    def test_a_winner_that_is_not_offered_gives_way_to_its_provider(self):
        autotune.choose(problem(), ())
        self.candidates.pop()
        assert autotune.choose(problem(), ()) == ("b1", True)
        self.candidates.pop()
        assert autotune.choose(problem(), ()) == ("a1", True)

    def test_a_capture_takes_the_default_until_there_is_a_choice(self):
        captured = problem(context=Card(capturing=True))
        assert autotune.choose(captured, ()) == ("a1", False)
        autotune.choose(problem(), ())
        assert autotune.choose(captured, ()) == ("b2", True)

    def test_small_problems_are_not_timed(self):
        assert autotune.choose(problem(8, 64, 64), ()) == ("a1", True)

    @pytest.mark.parametrize("value", ["0", " Off "])
    def test_the_switch(self, monkeypatch, value):
        autotune.choose(problem(), ())
        monkeypatch.setenv("INSPAN_AUTOTUNE", value)
        assert autotune.choose(problem(), ()) == ("a1", True)

    def test_deterministic_mode_is_a_switch_too(self, monkeypatch):
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        assert autotune.choose(problem(), ()) == ("a1", True)
