"""The stopgap and the libraries' candidates, on each kind of problem."""

from itertools import islice

import pytest

from inspan.linear.backends.cuda.gemm import adapters, cublaslt_plans, stopgap, torch_matmul
from tests.linear.backends.cuda.plans import KINDS, check_backward, check_forward

SIZES = pytest.mark.parametrize("sizes", [(70, 528, 144), (70, 45, 131)], ids=["aligned", "odd"])


def plans_for(case):
    """Each provider's first two, and the stopgap."""
    yield stopgap.plan(case)
    if case.context.device != "cpu":
        if case.weight_only:
            ours = adapters.dequantizing(case, cublaslt_plans.candidates)
        else:
            ours = cublaslt_plans.candidates(case)
        offered = [*torch_matmul.candidates(case), *islice(ours, 2)]
        assert len(offered) > 1 or not case.aligned or case.mode == "backward"
        yield from (candidate.build() for candidate in offered)


@SIZES
@pytest.mark.parametrize("form", ["16 bits", "weight only", "fp8"])
@pytest.mark.parametrize("kind", KINDS)
def test_forward(any_device, dtype, sizes, form, kind):
    check_forward(plans_for, any_device, dtype, sizes, form, kind)


@SIZES
@pytest.mark.parametrize("gated", [False, True])
def test_backward(any_device, dtype, sizes, gated):
    check_backward(plans_for, any_device, dtype, sizes, gated)
