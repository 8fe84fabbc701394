"""Whether the host or the GPU limits a call. Only the order of magnitude matters here."""

from functools import cache

from inspan.core.cuda.driver import Context
from inspan.linear.backends.work import Work

# A GEMM that is shorter than this ends before the host has queued the next one.
CALL_SECONDS = 20e-6
# The same for a call that goes through an operator, or a backward pass that is written in Python.
INDIRECT_CALL_SECONDS = 40e-6

# For each multiprocessor: multiply-adds, and half-precision elements of memory, in a second.
_DATACENTRE_RATES = {80: (1.2e12, 8e9), 90: (2.7e12, 12e9), 100: (5e12, 22e9), 103: (5e12, 22e9)}
_GEFORCE_RATES = 0.6e12, 5e9


def work_in(context: Context, seconds: float) -> Work:
    """What the card does in that time."""
    return _work(context.architecture, context.multiprocessors, seconds)


@cache
def _work(architecture: int, multiprocessors: int, seconds: float) -> Work:
    arithmetic, traffic = _DATACENTRE_RATES.get(architecture, _GEFORCE_RATES)
    return int(arithmetic * multiprocessors * seconds), int(traffic * multiprocessors * seconds)
