"""The decoding kernel: every tiling and epilogue, the ends of its loops, and its fp8 conversion."""

import random

import pytest
import torch

from inspan.core.cuda.nvrtc import ARCHITECTURES, compile_source
from inspan.linear import linear
from inspan.linear.backends.cuda import fp8
from inspan.linear.backends.cuda.gemm import decoding, heuristics
from inspan.linear.backends.cuda.problem import Layout
from inspan.linear.functional import run_layer
from inspan.linear.precisions import Fp8Weight, is_weight_only
from inspan.linear.projection import Projection
from tests.linear import providers
from tests.linear.backends.cuda.plans import KINDS, check_forward, context_on
from tests.linear.backends.cuda.problems import Card, problem
from tests.linear.oracle import ACTIVATIONS, assert_as_accurate, operands, stock

WEIGHT_ONLY = {"precision": "fp8", "weight_only": True}


class TestOffers:
    @pytest.mark.parametrize(
        "changes",
        [
            {"context": Card(architecture=75)},
            {"rows": 4096},
            {"inner": 45},
            {"x": Layout(1024, aligned=False)},
            {"transposed": True},
            {"batch": (2,)},
            {"mode": "backward"},
            {"precision": "fp8"},
        ],
        ids=str,
    )
    def test_what_it_cannot_compute_is_not_offered(self, changes):
        assert list(decoding.candidates(problem(rows=1)))
        assert not list(decoding.candidates(problem(**{"rows": 1} | changes)))

    @pytest.mark.parametrize("architecture", [80, 86, 90, 120])
    @pytest.mark.parametrize("sizes", [(1, 4096, 14336), (16, 14336, 4096), (128, 768, 3072)])
    def test_it_is_the_favourite_where_x_stays_in_16_bits(self, architecture, sizes):
        assert is_weight_only(*sizes)
        case = problem(*sizes, context=Card(architecture=architecture), **WEIGHT_ONLY)
        assert next(heuristics.candidates(case)).provider == "decoding"

    @pytest.mark.parametrize(("architecture", "kibibytes"), [(80, 163), (86, 99), (120, 99)])
    def test_the_tiling_fits_the_cards_shared_memory(self, architecture, kibibytes):
        for rows in range(1, 70):
            case = problem(rows, context=Card(architecture=architecture), **WEIGHT_ONLY)
            assert decoding._tiling(case).shared_bytes(case) <= kibibytes << 10

    def test_few_rows_dequantise_only_where_it_is_not_offered(self, monkeypatch):
        monkeypatch.setattr(heuristics.cublaslt_plans, "candidates", lambda case: iter(()))
        for inner, expected in (4096, ["decoding"]), (4095, ["torch"]):
            case = problem(1, inner, context=Card(architecture=86), **WEIGHT_ONLY)
            assert [each.provider for each in heuristics.candidates(case)] == expected

    def test_one_compilation_serves_all_layers_of_a_model(self):
        layers = [
            problem(1, 4096, 6144, activation=None, group=(4096, 1024, 1024), **WEIGHT_ONLY),
            problem(1, 4096, 14336, activation="silu", gated=True, **WEIGHT_ONLY),
            problem(1, 14336, 4096, activation=None, residual=True, bias=None, **WEIGHT_ONLY),
        ]
        assert len({next(decoding.candidates(each)).sources for each in layers}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES[1:])
def test_it_compiles(architecture):
    dtype = torch.bfloat16 if architecture % 20 == 0 else torch.float16
    for tiling in decoding.TILINGS:
        for changes in {}, WEIGHT_ONLY:
            source = decoding.source(problem(dtype=dtype, **changes), tiling)
            assert compile_source(source, architecture).startswith(b"\x7fELF")


def held(weight):
    quantized = fp8.quantize(context_on(providers.GPU), weight)
    return Projection(Fp8Weight(*quantized, *weight.shape), None, "fp8")


@pytest.mark.gpu
class TestOnTheGpu:
    @pytest.fixture(autouse=True)
    def taken(self):
        with providers.forcing("decoding") as taken:
            yield taken

    @pytest.mark.parametrize("form", ["16 bits", "weight only"])
    @pytest.mark.parametrize("tiling", decoding.TILINGS, ids=str)
    def test_every_tiling_on_random_sizes(self, dtype, tiling, form):
        capacity = torch.cuda.get_device_properties(providers.GPU).shared_memory_per_block_optin
        if tiling.shared_bytes(problem(**WEIGHT_ONLY)) > capacity:
            pytest.skip("needs more shared memory")
        rng = random.Random(str(tiling))
        for kind in [*KINDS] * 3:
            # Some warps have no work, or all go round their stages several times.
            inner = 8 * rng.choice([rng.randint(1, 40), rng.randint(1, 1500)])
            sizes = 2 * rng.randint(1, tiling.tile_m + 2), inner, rng.randint(33, 200)
            check_forward(
                lambda case: [decoding._plan(case, tiling)], providers.GPU, dtype, sizes, form, kind
            )

    @pytest.mark.parametrize("activation", ACTIVATIONS)
    def test_every_activation(self, taken, activation):
        tensors = operands(1, 520, 1001, providers.GPU)
        exact = stock(*(t.double() for t in tensors), activation)
        assert_as_accurate(linear(*tensors, activation), stock(*tensors, activation), exact)
        assert len(taken) == 1

    def test_what_lies_beside_the_operands_is_not_read(self, taken):
        tensors = operands(3, 72, 77, providers.GPU)
        x, weight = (t.new_full((len(t) + 40, 512), torch.nan)[: len(t), :72] for t in tensors[:2])
        found = linear(x.copy_(tensors[0]), weight.copy_(tensors[1]), tensors[2])
        assert_as_accurate(found, stock(*tensors), stock(*(t.double() for t in tensors)))
        assert len(taken) == 1

    def test_every_fp8_number_is_converted_exactly(self, taken, dtype):
        codes = torch.arange(256, dtype=torch.uint8, device=providers.GPU)
        codes[[0x7F, 0xFF]] = 0
        values = torch.stack([codes.roll(shift) for shift in range(16)]).T.contiguous()
        weight = Fp8Weight(values, torch.ones(1024, device=providers.GPU), 256, 16)
        identity = torch.eye(16, dtype=dtype, device=providers.GPU)
        found = run_layer(identity, Projection(weight, None, "fp8"))
        assert torch.equal(found.T, values.view(torch.float8_e4m3fn).to(dtype))
        assert len(taken) == 1

    @pytest.mark.parametrize("activation", [None, "relu"])
    def test_a_weight_that_is_not_finite_spoils_only_its_column(self, activation):
        x, weight, _ = operands(2, 64, 24, providers.GPU)
        weight[[1, 2, 3], 5] = torch.tensor([torch.nan, torch.inf, -torch.inf]).to(weight)
        y = run_layer(x, held(weight), activation)
        assert y.isnan().nonzero()[:, 1].tolist() == [1, 2, 3] * 2

    def test_weights_that_the_previous_kernel_writes(self):
        x, first, _ = operands(256, 2048, 2048, providers.GPU)

        def chain(after_each):
            results = []
            for step in range(12):
                weight = linear(x.roll(step, 0), first)
                after_each()
                results.append(linear(x[:1], weight))
                layer = held(weight)
                after_each()
                results.append(run_layer(x[:1], layer))
            return torch.cat(results)

        expected = chain(torch.cuda.synchronize)
        torch.cuda._sleep(50_000_000)  # so that all are queued before the first starts
        assert torch.equal(chain(lambda: None), expected)
