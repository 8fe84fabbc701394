"""PennyLane's own suite for devices. It skips what a device lacks, so the passes are counted."""

import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

pytestmark = pytest.mark.slow
# With it, PennyLane 0.45 fails those tests on its own devices too.
JAX_IS_TOO_NEW = Version(version("jax")) >= Version("0.11")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "shots", "passes_of_peer"),  # The peers are Lightning and default.mixed.
    [("inspan.qubit", "None", 389), ("inspan.qubit", "20000", 374), ("inspan.mixed", "None", 409)],
)
def test_pl_device_test(name, shots, passes_of_peer, device, tmp_path):
    # The command starts whichever pytest is on the PATH.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, "-c", "from pennylane.devices.tests import cli; cli()"]
    command += [f"--device={name}", f"--shots={shots}", "-q", "-rfE", "-p", "no:cacheprovider"]
    environment = os.environ | {"PATH": path, "INSPAN_DEVICES": device}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    # Under `python -c` the command takes itself for interactive, and its status is always 0.
    failures = re.findall(r"^(?:FAILED|ERROR) (.*)", result.stdout, re.MULTILINE)
    excused = [each for each in failures if "test_gradients_jax.py" in each and JAX_IS_TOO_NEW]
    assert failures == excused, result.stdout[-4000:] + result.stderr
    assert int(re.findall(r"(\d+) passed", result.stdout)[-1]) + len(excused) >= passes_of_peer
