"""Each provider's edge cases: every tiling, every algorithm, and many tiles for each block."""

from functools import partial

import pytest
import torch

from inspan.core.cuda.driver import context_of
from inspan.linear import linear
from inspan.linear.backends import select_backend
from inspan.linear.backends.cuda.gemm import cublaslt, hopper, timing, winners
from tests.linear import providers
from tests.linear.calls import two_layers
from tests.linear.oracle import compare, operands, relative_error, stock

pytestmark = pytest.mark.gpu


def check_two_layers(rows, inner, hidden, columns, transposed=False):
    tensors = (
        operands(rows, inner, hidden, providers.GPU)
        + operands(1, hidden, columns, providers.GPU)[1:]
    )
    if transposed:
        tensors[1::2] = [weight.T.contiguous().T for weight in tensors[1::2]]
    compare(
        lambda x, *p: two_layers(x, p[:2], "gelu_tanh", p[2:]),
        lambda x, *p: stock(stock(x, *p[:2], "gelu_tanh"), *p[2:]),
        tensors,
    )


@pytest.mark.parametrize("tiling", hopper.TILINGS, ids=str)
class TestEveryTiling:
    @pytest.fixture(autouse=True)
    def taken(self, monkeypatch, tiling):
        """With two clusters, each block goes through several tiles."""
        monkeypatch.setattr(context_of(torch.device(providers.GPU)), "multiprocessors", 4)
        monkeypatch.setattr(hopper, "TILINGS", [tiling])
        with providers.forcing("hopper") as taken:
            yield taken

    @pytest.mark.parametrize(("inner", "transposed"), [(72, True), (712, False), (1096, False)])
    def test_training(self, taken, inner, transposed):
        check_two_layers(530, inner, 584, inner, transposed)
        assert {problem.mode for problem in taken} == {"forward", "save_preact", "backward"}

    @pytest.mark.parametrize("tall_rows", [1, 1 << 20], ids=["in order", "in groups"])
    def test_unaligned_sizes(self, monkeypatch, taken, tall_rows):
        monkeypatch.setattr(hopper.configuration, "_TALL_ROWS", tall_rows)
        layers = (partial(function, activation="gelu_tanh") for function in (linear, stock))
        compare(*layers, operands(2200, 77, 523, providers.GPU), train=False)
        assert len(taken) == 1

    @pytest.mark.parametrize(
        "inner", [100, 600, 1040, 2100], ids=["a k-tile", "a chunk", "two chunks", "more chunks"]
    )
    def test_fp8(self, taken, inner):
        tensors = operands(300, inner, 584, providers.GPU)
        found = linear(*tensors, "gelu_tanh", "fp8")
        assert len(taken) == 1
        with providers.forcing("torch"):
            assert relative_error(found, linear(*tensors, "gelu_tanh", "fp8").double()) < 0.005


@pytest.mark.parametrize("variant", range(8))
@pytest.mark.parametrize(
    ("provider", "sizes", "modes"),
    [
        ("cublaslt", (300, 2048, 264, 136), {"forward", "save_preact", "backward"}),
        ("cublaslt", (3, 4096, 520, 8), {"forward", "save_preact"}),
        ("cublaslt padded", (300, 301, 263, 77), {"forward", "save_preact"}),
    ],
)
def test_every_algorithm(variant, provider, sizes, modes):
    with providers.forcing(provider, variant) as taken:
        check_two_layers(*sizes)
    assert {problem.mode for problem in taken} >= modes


def test_a_refusal_costs_only_speed(monkeypatch):
    def refuse(*arguments):
        raise cublaslt._error("Matmul", 15)

    monkeypatch.setattr(cublaslt.Matmul, "__call__", refuse)
    tensors = operands(16, 24, 32, providers.GPU)
    with providers.forcing("cublaslt"), pytest.warns(match="16 × 24 × 32.* not supported"):
        assert torch.equal(linear(*tensors), stock(*tensors))


def test_cublaslt_does_fp8():
    providers.skip_without_fp8(providers.GPU)
    with providers.forcing("cublaslt") as taken:
        linear(*operands(67, 45, 131, providers.GPU), None, "fp8")
    assert len(taken) == 1


def test_a_new_process_finds_the_autotuners_winner_again(monkeypatch, tmp_path):
    timed, fastest = [], timing.fastest
    monkeypatch.setenv("INSPAN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(hopper, "candidates", lambda problem: iter(()))
    monkeypatch.setattr(timing, "fastest", lambda *a: timed.append(fastest(*a)) or timed[-1])
    tensors, results = operands(1024, 512, 1024, providers.GPU), []
    for _ in range(2):
        monkeypatch.setattr(winners, "_names", {})
        select_backend.cache_clear()
        results.append(linear(*tensors, "gelu_tanh"))
    assert len(timed) == 1
    assert torch.equal(*results)
    assert relative_error(results[0], stock(*(t.double() for t in tensors), "gelu_tanh")) < 1e-3
