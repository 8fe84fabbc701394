import pytest
from hypothesis import given
from hypothesis import strategies as st

from inspan import fhe
from inspan.core.cuda.nvrtc import ARCHITECTURES, compile_source
from inspan.fhe.backends.cuda import key_switch
from inspan.fhe.backends.cuda.shapes import launches, shapes_for
from tests.fhe.pairs import SECURE
from tests.sanitizer import TOOLS, assert_sanitary

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # for a block


@pytest.mark.parametrize("parameters", SECURE)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.slow
def test_every_card_has_shapes_that_fit_and_compile(architecture, parameters):
    shapes = shapes_for(parameters, architecture, SHARED_KIB[architecture] << 10)
    assert "block" in {shape.kind for shape in shapes}
    for source in key_switch.source(parameters), *(shape.source(parameters) for shape in shapes):
        assert compile_source(source, architecture).startswith(b"\x7fELF")


@given(count=st.integers(1, 10_000), multiprocessors=st.integers(1, 200))
def test_launches_cover_the_batch_in_the_fewest_waves(count, multiprocessors):
    shapes = shapes_for(fhe.DEFAULT, 90, 227 << 10)
    planned = launches(count, shapes, multiprocessors)
    assert sum(size for _, size in planned) == count
    waves = sum(-(-size // shape.wave(multiprocessors)) for shape, size in planned)
    assert waves == -(-count // (8 * multiprocessors))


def test_small_batches_take_the_quick_shapes():
    shapes = shapes_for(fhe.DEFAULT, 90, 227 << 10)
    plans = [[(s.kind, size) for s, size in launches(n, shapes, 132)] for n in (60, 100, 1057)]
    assert plans == [[("rings", 60)], [("block", 100)], [("tensor", 1056), ("rings", 1)]]


def test_cards_with_slow_fp64_keep_to_butterflies():
    assert {shape.kind for shape in shapes_for(fhe.DEFAULT, 120, 99 << 10)} == {"cluster", "block"}


@pytest.mark.gpu
@pytest.mark.parametrize("tool", TOOLS)
def test_the_sanitizer_finds_nothing(tool):
    assert_sanitary("tests.fhe.backends.exercise", tool, "--num-cuda-barriers", "16")
