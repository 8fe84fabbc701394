import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from inspan import fhe
from inspan.cli import app
from inspan.cli.files import check_output
from tests.fhe.circuits.netlists import adder, bristol_text
from tests.fhe.pairs import pair
from tests.fhe.permissions import ordinary_users_folder


def inspan(command, status=0, stdin=None):
    result = CliRunner().invoke(app, ["fhe", *command.split()], stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return " ".join((result.stderr if status else result.stdout).replace("│", "").split())


def warnings_of(command, stdin=None):
    result = CliRunner().invoke(app, ["fhe", *command.split()], stdin, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return [line for line in result.stderr.splitlines() if "insecure key" not in line]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INSPAN_DEVICES", "cpu")
    for width in (8, 70):
        Path(f"add{width}.txt").write_text(adder(width))
    return tmp_path


@pytest.fixture
def keys(folder):
    for key, name in zip(pair(), ("secret", "cloud"), strict=True):
        key.save(f"{name}.safetensors")
    pair()[0].encrypt(np.uint8([200, 7])).save("a")


def test_a_client_and_a_server_that_has_no_secret(folder):
    inspan("keygen --secret mine --public public")
    inspan("encrypt --secret mine --bits 8 200 0x07 -o a")
    inspan("encrypt --secret mine --bits 8 -o b", stdin="100\n")
    secret = Path("mine").read_bytes()
    assert Path("mine").stat().st_mode & 0o777 == 0o600
    Path("mine").unlink()
    inspan("run add8.txt a b -o sum --devices cpu")
    Path("mine").write_bytes(secret)
    assert inspan("decrypt --secret mine sum") == "44 107"
    key_id = fhe.load("mine").key_id
    assert inspan("inspect public") == f"kind: PublicKey parameters: default key: {key_id}"
    assert inspan("inspect mine") == f"kind: SecretKey parameters: default key: {key_id}"
    assert inspan("inspect sum").endswith(f"key: {key_id} type: uint8 shape: [2]")


@pytest.mark.usefixtures("keys")
class TestWithKeys:
    def test_signs_hex_and_plain_inputs(self):
        inspan("encrypt --bits 8 --signed -128 -0x05 +1_0 -o x")
        assert inspan("decrypt x --hex") == "-0x80 -0x05 0x0a"
        assert inspan("decrypt x") == inspan("decrypt x --signed") == "-128 -5 10"
        inspan("run add8.txt x plain:-1 -o x")
        assert inspan("decrypt x --signed") == "127 -6 9"
        assert inspan("decrypt x --hex") == "0x7f 0xfa 0x09"

    def test_other_widths(self):
        inspan(f"encrypt --bits 70 {2**69} 0X3FFFFFFFFFFFFFFFFF -o x")
        inspan("run add70.txt plain:0x11 x -o y")
        assert inspan("decrypt y") == f"{2**69 + 17} 16"
        assert inspan("decrypt y --hex") == "0x200000000000000011 0x000000000000000010"
        inspan("encrypt --bits 70 --signed -3 -o x")
        assert inspan("decrypt x --signed") == "-3"

    def test_a_contributor_with_a_spreadsheet_and_no_secret(self):
        inspan("derive --public public --cloud new")
        Path("secret.safetensors").rename("away")
        Path("pay.csv").write_text("Name;Salary;Bonus\nAna;200;50\nBo;7;1\n")
        inspan(
            "encrypt --public public -i pay.csv --bits 8 --column bonus -o x --column salary -o y"
        )
        inspan("encrypt --secret away --bits 8 1 2 -o unpacked")
        assert "unpacked" in inspan("run add8.txt x unpacked --packed-only -o sum --cloud new", 1)
        inspan("run add8.txt x y --packed-only --pack -o sum --cloud new")
        assert inspan("inspect sum").startswith("kind: Packed")
        assert inspan("inspect x").endswith("type: uint8 shape: [2]")
        assert inspan("decrypt x --secret away") == "50 1"
        inspan("decrypt sum --secret away -o sum.CSV")
        assert Path("sum.CSV").read_text() == "250\n8\n"
        assert Path("sum.CSV").stat().st_mode & 0o777 == 0o600
        assert "holds a public key" in inspan("encrypt --public public --bits 8 1 -o public", 1)
        assert "holds a key" in inspan("decrypt public --secret away", 1)

    @pytest.mark.parametrize("bits", [8, 70])
    def test_a_table_there_and_back(self, bits):
        Path("in.csv").write_text("1,-2,3\n-4,5,6\n")
        inspan(f"encrypt -i in.csv --bits {bits} --signed -o x")
        inspan("decrypt x --signed -o out.csv")
        assert Path("out.csv").read_text() == Path("in.csv").read_text()
        assert "Line 1, column 2, does not fit" in inspan(
            f"encrypt -i in.csv --bits {bits} -o x", 2
        )

    @pytest.mark.parametrize("key", ["", "--public public"])
    @pytest.mark.parametrize(
        "array",
        [
            np.array(True),
            np.eye(3, dtype=bool)[:2],
            np.int8([]),
            np.arange(-3, 3, dtype=">i2").reshape(2, 3).T,
            np.uint64([2**64 - 1]),
        ],
    )
    def test_an_array_there_and_back(self, array, key):
        np.save("in.npy", array)
        inspan("derive --public public")
        inspan(f"encrypt -i in.npy -o x {key}")
        inspan("decrypt x -o out.npy")
        native = array.astype(array.dtype.newbyteorder("="))
        np.testing.assert_array_equal(np.load("out.npy"), native, strict=True)

    def test_a_table_of_flags_comes_back_as_one(self):
        Path("in.csv").write_text("a,b\nTRUE,FALSE\nFALSE,FALSE\nTRUE,TRUE")
        inspan("encrypt --input in.csv --header --bits 1 -o x")
        inspan("decrypt x --flags -o out.csv")
        assert Path("out.csv").read_text() == "1,0\n0,0\n1,1\n"

    def test_no_output_is_left_out_quietly(self):
        Path("in.csv").write_text("a,b\n1,2")
        error = inspan("encrypt --input in.csv --header --bits 8 -o x -o y", 2)
        assert "one for each --column" in error

    def test_a_file_of_another_key_is_named(self):
        other = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)[0]
        other.public_key().encrypt(np.uint8(5)).save("theirs")
        assert "'theirs' belongs to another key" in inspan("run add8.txt a theirs -o sum", 1)

    def test_an_array_in_another_width(self):
        np.save("in.npy", np.array([[[100, -1]]]))
        assert "place 2 does not fit" in inspan("encrypt -i in.npy --bits 8 -o x", 2)
        inspan("encrypt -i in.npy --bits 8 --signed -o x")
        inspan("run add8.txt x plain:-2 -o x")
        inspan("decrypt x --signed -o out.npy")
        np.testing.assert_array_equal(np.load("out.npy"), np.int8([[[98, -3]]]), strict=True)
        assert "these values have 3" in inspan("decrypt x -o out.csv", 2)

    def test_flags(self):
        pair()[0].encrypt([[True, False, True], [False, False, True]]).save("x")
        assert inspan("decrypt x") == "5 4"
        assert inspan("decrypt x --flags") == "1 0 1 0 0 1"
        inspan("decrypt x --flags -o x.csv")
        assert Path("x.csv").read_text() == "1,0,1\n0,0,1\n"

    @pytest.mark.parametrize(
        ("array", "cause"), [([1.0], "holds float64"), ([2**70], "Python objects"), (["1"], "str")]
    )
    def test_arrays_of_other_types(self, array, cause):
        np.save("in.npy", array)
        assert cause in inspan("encrypt -i in.npy -o x", 1)

    def test_the_plain_values_are_not_overwritten(self, monkeypatch):
        Path("values").write_text("1 2")
        with Path("values").open() as values, pytest.raises(typer.BadParameter, match="input"):
            monkeypatch.setattr(sys, "stdin", values) or check_output(Path("values"))
        assert "at least one value" in inspan("encrypt --bits 8 -o new", 2, stdin="")

    @pytest.mark.parametrize("command", ["keygen --overwrite", "run two.txt a -o a -o b"])
    def test_several_files_change_together_or_not_at_all(self, command, monkeypatch):
        Path("two.txt").write_text(bristol_text([8], [1, 1], [("INV", 0), ("INV", 1)]))
        before, turns = {path: path.read_bytes() for path in Path().iterdir()}, iter([True, False])
        monkeypatch.setattr(
            "os.fsync", lambda _: next(turns) or signal.default_int_handler(2, None)
        )
        inspan(command, 130)
        assert {path: path.read_bytes() for path in Path().iterdir()} == before

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
    def test_values_as_people_save_them(self, encoding):
        inspan("encrypt --bits 16 -o x", stdin="\r\n 010\t0xFF \r\n\r\n7".encode(encoding))
        assert inspan("decrypt x") == "10 255 7"

    @pytest.mark.parametrize(
        ("table", "cell"),
        [
            ("1\t\n3\t4\n", "Line 1 has an empty cell in column 2"),
            ("1\t2\r\n\t4\r\n", "Line 2 has an empty cell in column 1"),
            ("1\t2\t3\r4\t \t6", "Line 2 has an empty cell in column 2"),
            ("1\t2\n\t\n5\t6", "Line 2 has an empty cell in column 1"),
        ],
    )
    def test_an_empty_cell_is_refused(self, table, cell):
        assert cell in inspan("encrypt --bits 8 -o x", 2, stdin=table)
        assert not Path("x").exists()

    @pytest.mark.parametrize(
        ("text", "gap"),
        [
            ("1\n\n2\n3\n", "Line 2 is blank"),
            ("\r\n1\r\n2\r\n3", "Line 1 is blank"),
            ("1\n2 3\n", "Line 1 has only 1 of 2 values"),
            ("1\t\t2\t3", "Line 1 has a tab with no value before it"),
            ("\t1\t2\t3", "Line 1 has a tab with no value before it"),
            ("1\n\t2\n3\n", "Line 2 has a tab with no value before it"),
            ("1\t\t2\n\t3\n", "Line 1 has a tab with no value before it"),
            ("1\t\n2\t3\t\n", "Line 1 has only 1 of 2 values"),
            ("1\t2\n3\t\n", None),
            ("1\n2\n3\n\n\n", None),
            ("  1   2\n  3\n", None),
            ("1\t\t\r\n2\t\t\r\n3\t\t\r\n", None),
        ],
    )
    def test_layout_that_could_hide_an_empty_cell_warns(self, text, gap):
        found = [line.partition(".")[0] for line in warnings_of("encrypt --bits 8 -o x", text)]
        assert found == ([f"warning: {gap}"] if gap else [])
        assert inspan("decrypt x") == "1 2 3"

    @pytest.mark.parametrize(
        ("command", "warns"),
        [
            ("encrypt --bits 12 --signed -5 -o x", True),
            ("encrypt --bits 12 5 -o x", False),
            ("encrypt --bits 16 --signed -5 -o x", False),
            ("run add8.txt a signed -o x", True),
            ("run add8.txt a plain:-9 -o x", True),
            ("run add8.txt a plain:9 -o x", False),
        ],
    )
    def test_a_sign_that_a_file_cannot_record_is_pointed_out(self, command, warns):
        pair()[0].encrypt(np.int8(-9)).save("signed")
        assert ["with --signed" in line for line in warnings_of(command)] == [True] * warns

    def test_names_that_look_like_negative_numbers(self):
        before = set(Path().iterdir())
        Path("secret.safetensors").rename("-0")
        inspan("encrypt -5 --bits 8 -o -1.bin --secret -0 --signed -- -6")
        inspan("run add8.txt -1.bin plain:1 -o -2.bin")
        assert inspan("decrypt -2.bin --signed --secret -0") == "-4 -5"
        assert inspan("inspect -1.bin").endswith("type: int8 shape: [2]")
        assert {path.name for path in set(Path().iterdir()) - before} == {"-0", "-1.bin", "-2.bin"}
        assert "requires an argument" in inspan("encrypt --bits 8 5 -o", 2)

    def test_a_read_only_file_stays(self):
        with ordinary_users_folder() as own:
            (own / "kept").write_text("old")
            (own / "kept").chmod(0o444)
            (own / "add").write_text(adder(8))
            for command in (
                f"keygen --overwrite --secret {own}/kept --cloud {own}/new",
                f"keygen --overwrite --secret {own}/new --cloud {own}/kept",
                f"encrypt --bits 8 1 -o {own}/kept",
                f"run {own}/add a a -o {own}/kept",
            ):
                assert "kept': This file is read-only" in inspan(command, 1)
            assert (own / "kept").read_text() == "old"
            assert not (own / "new").exists()

    def test_the_cost_of_a_circuit(self):
        assert (
            inspan("inspect add8.txt")
            == "kind: Circuit inputs: 8, 8 outputs: 8 bootstraps: 15 depth: 8"
        )

    @pytest.mark.parametrize(
        ("command", "status", "message"),
        [
            ("keygen", 1, "pass --overwrite"),
            ("keygen --secret new", 1, "'cloud.safetensors': This file exists"),
            ("keygen --secret new --cloud ./new", 2, "named twice"),
            ("keygen --secret new --cloud secret.safetensors --overwrite", 1, "holds a secret key"),
            ("keygen --secret nowhere/new --cloud new", 1, "No such folder"),
            ("encrypt --bits 8 1 256 -o new", 2, "place 2 does not fit 8 unsigned bits"),
            ("encrypt --bits 8 -1 -o new", 2, "place 1 does not fit"),
            ("encrypt --bits 8 --signed 128 -o new", 2, "does not fit 8 signed bits"),
            ("encrypt --bits 8 -o new 5 -0o17", 2, "place 2 is not an integer"),
            ("encrypt --bits 8 1 -o -", 2, "standard output"),
            ("encrypt --bits 16 -o new", 2, "place 1 is not an integer"),
            ("encrypt --bits 16 1,000 -o new", 2, "place 1 is not an integer"),
            ("encrypt --bits 8 ff -o new", 2, "hex after 0x"),
            ("encrypt --bits 8 --sined 1 -o new", 2, "No such option: --sined"),
            ("encrypt --bits 8 1 -o secret.safetensors", 1, "holds a secret key"),
            ("encrypt --bits 8 1 -o cloud.safetensors", 1, "holds a cloud key"),
            ("encrypt --bits 8 1 -o new --secret cloud.safetensors", 1, "wrong kind"),
            ("run add8.txt a -o new", 2, "expected 2, but got 1"),
            ("run add8.txt a a -o new -o other", 2, "expected 1, but got 2"),
            ("run add8.txt a plain:256 -o new", 1, "Input 2 has 8 bits, but got a value too wide"),
            ("run add70.txt a a -o new", 1, "Input 1 has 70 bits, but got encrypted uint8"),
            ("run add8.txt a missing -o new", 1, "'missing': No such file"),
            ("run add8.txt a cloud.safetensors -o new", 1, "holds a key"),
            ("run add8.txt a a -o add8.txt", 2, "named twice"),
            ("run add8.txt a a -o nowhere/new", 1, "No such folder"),
            ("run add8.txt a a -o new --devices tpu", 1, "Unknown device"),
            ("run a a a -o new", 1, "'a', line 1"),
            ("decrypt add8.txt", 1, "'add8.txt'"),
            ("derive", 2, "Expected --public or --cloud"),
            ("derive --public a", 1, "pass --overwrite"),
            ("derive --public secret.safetensors --overwrite", 2, "named twice"),
            ("derive --public new --secret cloud.safetensors", 1, "wrong kind"),
            ("keygen --secret new --cloud other --public new", 2, "named twice"),
            ("encrypt 1 -o new", 2, "Missing option '--bits'"),
            ("encrypt --bits 8 1 -o new --public secret.safetensors", 1, "wrong kind"),
            ("encrypt --bits 8 1 -o new --public a --secret a", 2, "but got both"),
            ("encrypt --bits 8 1 -o new -i add8.txt", 2, "but got both"),
            ("encrypt --bits 8 1 -o new --column x", 2, "need a CSV file"),
            ("encrypt -i add8.txt -o new", 2, "width with --bits"),
            ("encrypt --bits 8 -i add8.txt -o add8.txt", 2, "named twice"),
            ("encrypt --bits 8 -i add8.txt --column x -o new -o other", 2, "one for each --column"),
            ("encrypt --bits 8 -i missing -o new", 1, "'missing': No such file"),
            ("decrypt a -o new", 2, "ends in .npy or .csv"),
            ("decrypt a -o new.npy --hex", 2, "--hex is for text"),
            ("decrypt a -o nowhere/new.csv", 1, "No such folder"),
            ("decrypt a --flags", 2, "this file holds uint8"),
            ("decrypt a --flags --signed", 2, "takes no --hex or --signed"),
            ("inspect .", 1, "Is a directory"),
        ],
    )
    def test_a_failure_names_its_cause_and_changes_no_file(self, command, status, message):
        before = {path: path.read_bytes() for path in Path().iterdir()}
        assert message in inspan(command, status, stdin="1\u202f000")
        assert {path: path.read_bytes() for path in Path().iterdir()} == before

    @pytest.mark.parametrize(
        ("number", "during"),
        [(signal.SIGINT, "wires.Wires.store"), (signal.SIGTERM, "os.fsync")],
    )
    @pytest.mark.slow
    def test_an_interrupted_run_leaves_no_file(self, number, during):
        program = f"""
import os, time
from inspan.cli import app
from inspan.core.member import checkpoint
from inspan.fhe.circuits import wires
def interrupted(*_):
    os.kill(os.getpid(), {number})
    for _ in range(6000):
        time.sleep(0.01), checkpoint()
{during} = interrupted
app("fhe run add8.txt a a -o sum".split())
"""
        before = set(Path().iterdir())
        assert subprocess.run([sys.executable, "-c", program]).returncode == 128 + number
        assert set(Path().iterdir()) == before
