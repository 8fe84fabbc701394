"""Running a module under compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = ["memcheck", "racecheck", "initcheck", "synccheck"]


def assert_sanitary(module, tool, *options):
    """The module ends by printing "exercised"."""
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", *options]
    # The bindings probe the driver for newer functions. Inspan checks its own calls.
    command += ["--report-api-errors", "no", sys.executable, "-m", module, tool]
    # Without torch's pool, each tensor is an allocation of its own, with bounds that are checked.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    root = Path(__file__).parents[1]
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    report = result.stdout[:5000] + result.stderr[-2000:]
    assert (result.returncode, "exercised" in result.stdout) == (0, True), report
