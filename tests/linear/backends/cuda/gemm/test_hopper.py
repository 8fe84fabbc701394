"""The Hopper kernel's gated, residual and grouped GEMMs, with several tiles for each block."""

import pytest
import torch

from inspan.core.cuda.driver import context_of
from inspan.linear.backends.cuda.gemm import hopper
from inspan.linear.backends.cuda.gemm.hopper import Tiling
from tests.linear import providers
from tests.linear.backends.cuda.plans import check_backward, check_forward
from tests.linear.backends.cuda.problems import problem

# These end within a tile and a subtile. In fp8, the warpgroups have unequal numbers of chunks.
SIZES = {"16 bits": [(530, 200, 584), (70, 256, 8)], "fp8": [(530, 2040, 584), (70, 1040, 8)]}


@pytest.fixture
def plans_with(monkeypatch):
    providers.skip_unless_available("hopper")
    monkeypatch.setattr(context_of(torch.device(providers.GPU)), "multiprocessors", 4)

    def choose(tiling):
        monkeypatch.setattr(hopper, "TILINGS", [tiling])
        return lambda case: [next(hopper.candidates(case)).build()]

    return choose


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "form", "dtype", "tiling"),
    [
        ("gated", "16 bits", torch.bfloat16, Tiling(256, True)),
        ("gated", "fp8", torch.float16, Tiling(128, True)),
        ("gated, saved", "16 bits", torch.float16, Tiling(128, False)),
        ("gated, saved", "fp8", torch.bfloat16, Tiling(256, False)),
        ("residual", "16 bits", torch.float16, Tiling(192, False)),
        ("residual", "fp8", torch.bfloat16, Tiling(256, True)),
        ("group", "16 bits", torch.bfloat16, Tiling(256, False)),
        ("group", "fp8", torch.bfloat16, Tiling(192, True)),
    ],
    ids=str,
)
def test_forward(plans_with, kind, form, dtype, tiling):
    for sizes in SIZES[form]:
        check_forward(plans_with(tiling), providers.GPU, dtype, sizes, form, kind)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", [Tiling(256, False), Tiling(192, True)], ids=str)
def test_gated_backward(plans_with, tiling):
    for sizes in SIZES["16 bits"]:
        check_backward(plans_with(tiling), providers.GPU, torch.bfloat16, sizes, gated=True)


@pytest.mark.parametrize(
    "changes",
    [
        {"gated": True, "columns": 1001},
        {"gated": True, "inner": 1001},
        {"residual": True, "activation": None, "columns": 1001},
        {"group": (2044, 2052), "activation": None},
        {"precision": "fp8", "weight_only": True},
    ],
    ids=str,
)
def test_it_declines_what_tma_cannot_address(changes):
    assert not list(hopper.candidates(problem(**changes)))


def test_a_gated_tile_holds_whole_subtiles_of_each_weight():
    sources = [each.sources[0] for each in hopper.candidates(problem(gated=True, columns=96))]
    assert {dict(source.defines)["TILE_N"] for source in sources} == {128, 256}
