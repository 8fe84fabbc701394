import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def noisy_vqe(*arguments):
    script = Path(__file__).parents[2] / "examples" / "noisy_vqe.py"
    return subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_mitigation_recovers_most_of_the_ideal_energy(device, tmp_path):
    plot = tmp_path / "energies.png"
    result = noisy_vqe("--qubits", "4", "--steps", "60", "--devices", device, "--plot", plot)
    assert result.returncode == 0, result.stderr
    assert "plain QNode" not in result.stderr
    ground, ideal, noisy, mitigated = (
        float(re.search(rf"{name} +(\S+)", result.stdout)[1])
        for name in ("ground state", "ideal", "noisy", "mitigated")
    )
    assert ground == -4.75877
    assert ground < ideal < ground + 0.2
    assert abs(mitigated - ideal) < (noisy - ideal) / 10
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert list(tmp_path.iterdir()) == [plot]
