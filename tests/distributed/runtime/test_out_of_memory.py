"""Real failures to allocate, on one rank of two."""

import pytest
import torch

import inspan
from inspan.distributed.team import pairwise
from tests.distributed import jobs
from tests.distributed.jobs import PREAMBLE

pytestmark = pytest.mark.slow

PROGRAM = f"""{PREAMBLE}
import inspan
from inspan.distributed.runtime import algorithms

world = dist.init(timeout=30)
HUGE = 1 << 58

def attempt(name, call):
    try:
        call()
    except Exception as error:
        is_both = isinstance(error, inspan.OutOfMemoryError) and isinstance(error, RuntimeError)
        print(f"{{name}}: {{'memory' if is_both else type(error).__name__}}")

def allocate(*_):
    torch.empty(HUGE * world.rank)

attempt("run", lambda: world.run(lambda group: (allocate(), dist.barrier())))
attempt("python", lambda: world.run(lambda group: len(bytearray(HUGE * world.rank))))
attempt("map", lambda: world.map(lambda item, device: torch.empty(HUGE), [0]))
attempt("nn", lambda: dist.nn.all_reduce(torch.ones(1).expand(1 + HUGE * world.rank)))
dist.barrier()

x, flat_input = torch.ones(2), algorithms.flat_input
algorithms.flat_input = lambda *given: (given[0] is x and allocate()) or flat_input(*given)
attempt("blocking", lambda: dist.all_reduce(x))
attempt("later", lambda: dist.all_reduce(x, async_op=True).wait())
attempt("collective in run", lambda: world.run(lambda group: group.all_reduce(x)))
dist.barrier()
"""
EXPECTED = {
    "run": ("memory", "memory"),
    "python": ("memory", "memory"),
    "map": ("memory", "memory"),
    "nn": ("MismatchError", "memory"),
    "blocking": ("MismatchError", "memory"),
    "later": ("MismatchError", "memory"),
    "collective in run": ("memory", "memory"),
}


def test_running_out_is_one_error_and_strands_no_rank():
    for rank, (status, output) in enumerate(jobs.run(["-c", PROGRAM], 2)):
        expected = [f"{name}: {errors[rank]}" for name, errors in EXPECTED.items()]
        assert (status, output.splitlines()) == (0, expected), output


def test_the_buffer_of_a_large_exchange():
    with pytest.raises(inspan.OutOfMemoryError, match="no room"):
        pairwise._new_buffer(torch.ones(1), 1 << 58)
