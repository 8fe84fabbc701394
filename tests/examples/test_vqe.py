import re
import subprocess
import sys
from pathlib import Path

import pytest

from examples.molecule import Atom, MoleculeError, read_xyz

EXAMPLES = Path(__file__).parents[2] / "examples"
CLEAN = "2\nLiH\nLi 0.0 0.0 0.0\nH 0.0 0.0 -1.5\n"


def vqe(*arguments):
    command = [sys.executable, EXAMPLES / "vqe.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_lithium_hydride_reaches_chemical_accuracy(device):
    printed = vqe("--devices", device).stdout
    assert "Exact ground state: -7.88240342 Ha" in printed
    assert 0 <= float(re.search(rf"on {device} +(\S+)", printed)[1]) + 7.88240342 < 1.6e-3


@pytest.mark.slow
def test_an_error_is_one_line():
    result = vqe("--charge", "1")
    assert result.returncode == 1
    assert re.fullmatch(r"error: .*lih.xyz: .* 3 electrons.*\n", result.stderr)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode("utf-16"),
        CLEAN.replace("LiH", "in \xc5ngstr\xf6m \x85").encode("latin-1"),
        CLEAN.replace("LiH", "").encode(),
        CLEAN.replace("LiH\n", "").encode(),
        CLEAN.replace("LiH", "Properties=species:S:1:pos:R:3").encode(),
        f"\n\n{CLEAN}\n \n".upper().encode(),
        CLEAN.replace("\n", "\n\n").lower().encode(),
        b" 2 \n\n3\t0 0 0 0.4\nH1 .0 +0. -0.15D+01",
    ],
)
def test_files_as_people_save_them(content, tmp_path):
    (tmp_path / "m.xyz").write_bytes(content)
    assert read_xyz(tmp_path / "m.xyz") == [Atom("Li", (0, 0, 0)), Atom("H", (0, 0, -1.5))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("H 0 0 0\n", "line 1: expected the number of atoms"),
        ("0\n\n", "announces 0 atoms"),
        ("3" + CLEAN[1:], "announces 3 atoms, but there are 2"),
        (CLEAN.replace("LiH", "He 1 2 3"), "must not look like an atom"),
        (CLEAN.replace("LiH", "in Bohr"), "line 2 mentions bohr"),
        (CLEAN.replace("LiH", "Properties=species:S:1:Z:I:1:pos:R:3"), "species and pos"),
        (CLEAN.replace("Li ", "Li 3.0 ").replace("\nH ", "\nH 1.0 "), "nuclear charges"),
        (CLEAN * 2, "one molecule"),
        (CLEAN.replace("-1.5", "-1,5"), "line 4: expected an element and three coordinates"),
        (CLEAN.replace("-1.5", "nan"), "line 4"),
        (CLEAN.replace("-1.5", "1e999"), "line 4"),
        (CLEAN.replace("Li ", "Fe "), "line 3: .*H to Ne, but got 'Fe'"),
        (CLEAN.replace("-1.5", "0"), "atoms 1 and 2 are only 0 angstroms apart"),
        ("4\n\n" + "".join(f"C 0 0 {z}\n" for z in range(4)), "40 qubits"),
        pytest.param("1\n" * 600_000, "larger than", id="huge"),
    ],
)
def test_bad_files(content, message, tmp_path):
    (tmp_path / "m.xyz").write_text(content)
    with pytest.raises(MoleculeError, match=message):
        read_xyz(tmp_path / "m.xyz")
