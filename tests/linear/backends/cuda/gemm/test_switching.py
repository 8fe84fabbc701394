"""A plan's changes of kernel on a real device, in a process that starts with an empty cache."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu

PRELUDE = """
import time, torch
from inspan.linear import linear
from inspan.linear.backends.cuda.gemm import timing
from tests.linear.oracle import assert_as_accurate, operands, stock

timed, fastest = [], timing.fastest
timing.fastest = lambda *arguments: timed.append(fastest(*arguments)) or timed[-1]
tensors, other = operands(2048, 128, 1024, "cuda"), operands(2048, 128, 1536, "cuda")
call = lambda tensors=tensors: linear(*tensors, "quick_gelu")
"""


def run(code, cache):
    environment = os.environ | {"INSPAN_CACHE_DIR": str(cache), "INSPAN_AUTOTUNE": "1"}
    command = [sys.executable, "-W", "error:A GEMM kernel", "-c", PRELUDE + code]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert result.returncode == 0, result.stderr


def test_every_stage_is_accurate_and_a_capture_pins_its_kernel(tmp_path):
    code = """
eager, exact = stock(*tensors, "quick_gelu"), stock(*(t.double() for t in tensors), "quick_gelu")
call(other)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # while other threads compile
    replayed = call(other)
graph.replay()
while not timed:
    assert_as_accurate(call(), eager, exact)
    assert torch.equal(call(other), replayed)
settled = call()
assert_as_accurate(settled, eager, exact)
time.sleep(0.1)
assert torch.equal(call(), settled) and torch.equal(call(other), replayed)
assert len(timed) == 1 and timed[0] is not None
call(operands(2048, 192, 1024, "cuda"))  # the process exits while this compiles
"""
    run(code, tmp_path)
