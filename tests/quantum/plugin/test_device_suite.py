"""PennyLane's own suite for devices. It skips what a device lacks, so the passes are counted."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "shots", "passes_of_peer"),  # The peers are Lightning and default.mixed.
    [("inspan.qubit", "None", 389), ("inspan.qubit", "20000", 374), ("inspan.mixed", "None", 409)],
)
def test_pl_device_test(name, shots, passes_of_peer, device, tmp_path):
    # The command starts whichever pytest is on the PATH.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, "-c", "from pennylane.devices.tests import cli; cli()"]
    command += [f"--device={name}", f"--shots={shots}", "-q", "-p", "no:cacheprovider"]
    environment = os.environ | {"PATH": path, "INSPAN_DEVICES": device}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr
    assert int(re.findall(r"(\d+) passed", result.stdout)[-1]) >= passes_of_peer
