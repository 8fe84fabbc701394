import io
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inspan import fhe
from inspan.fhe.circuits import bristol

# From a and b, of 2 bits each: the bits a0 & b0, a1 & b1, not (a0 ^ b1) and 1; and a0 alone.
CLEAN = """\
5 10
2 2 2
2 4 1

2 1 0 3 4 XOR
4 2 0 1 2 3 5 6 MAND
1 1 4 7 INV
1 1 1 8 EQ
1 1 0 9 EQW
"""
A, B = np.indices((4, 4)).reshape(2, -1)


def assert_is_the_clean_circuit(circuit):
    bits, first = circuit.evaluate(A, B)
    expected = [A & B & 1, (A & B) >> 1, ~(A ^ B >> 1) & 1, A * 0 + 1]
    assert (bits.T.tolist(), first[:, 0].tolist()) == (np.array(expected).tolist(), list(A & 1))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace(" ", "\t").encode(),
        CLEAN.replace(" ", " \xa0 ").encode(),
        ("\n \n" + CLEAN.replace("\n", "  \n\n\t")).encode(),
        CLEAN.replace("\n\n", "\n").strip().encode(),
        CLEAN.lower().replace("inv", "Not").encode(),
        CLEAN.replace(" 4 XOR", " 004 XOR").encode(),
    ],
)
def test_files_as_people_save_them(content, tmp_path):
    (path := tmp_path / "circuit.txt").write_bytes(content)
    assert_is_the_clean_circuit(fhe.Circuit.load(path))


@pytest.mark.parametrize(
    "origin", [str.encode, io.StringIO, lambda text: io.BytesIO(text.encode())]
)
def test_other_origins(origin):
    assert_is_the_clean_circuit(fhe.Circuit.load(origin(CLEAN)))


@pytest.mark.parametrize(
    ("text", "widths", "values", "expected"),
    [
        ("1 3\n1 1 1\n\n2 1 0 1 2 AND\n", (1, 1), ([0, 1, 1], [1, 0, 1]), [[0], [0], [1]]),
        ("1 3\n2 0 1\n2 1 0 1 2 xor", (2,), ([1, 3],), [[1], [0]]),
        ("0 3\n2 1 2\n", (2, 1), (2, 0), [1, 0]),
    ],
)
def test_the_old_format(text, widths, values, expected):
    circuit = fhe.Circuit.load(text.encode())
    assert circuit.input_widths == widths
    assert circuit.evaluate(*values)[0].tolist() == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (CLEAN, "", "line 1: expected the numbers of gates and wires, but the file ends"),
        (CLEAN, "\n5 10\n", "line 3: expected the widths"),
        ("5 10", "5", "line 1: expected the numbers of gates and wires, but got '5'"),
        ("5 10", "-5 10", "line 1: expected"),
        ("5 10", "5 1_0", "line 1: expected"),
        ("5 10", "6 10", "line 1: it announces 6 gates, but has 5"),
        ("5 10", "4 10", "line 9: the header announces only 4 gates"),
        ("5 10", "5 11", "line 3: wire 10 is an output, but is never written"),
        ("5 10", "5 9", "line 9: there is no wire 9"),
        ("2 2 2", "3 2 2", "line 2: it announces 3 inputs, but has 2 widths"),
        ("2 2 2", "2 2 0", "line 2: .*at least one bit"),
        ("2 4 1\n", "2 4 1x\n", "line 3: expected the number of outputs"),
        ("2 4 1\n", "0\n", "line 3: a circuit needs inputs and outputs"),
        ("2 4 1\n", "1 11\n", "line 3: 11 bits do not fit on 10 wires"),
        ("XOR", "NAND", "line 5: expected a gate .*but got 'NAND'"),
        ("XOR", "\x1b[31m", r"line 5: .*'\\x1b\[31m'"),
        ("XOR", "XOR # sum", "line 5: expected a gate"),
        ("0 3 4 XOR", "0 7 4 XOR", "line 5: wire 7 is read before it is written"),
        ("0 3 4 XOR", "0 4 4 XOR", "line 5: wire 4 is read before"),
        ("0 3 4 XOR", "0 4 XOR", "line 5: XOR takes 2 1, then 3 wires"),
        ("0 3 4 XOR", "0 3 1 XOR", "line 5: wire 1 already has a value"),
        ("2 1 0 3 4 XOR", "XOR", "line 5: expected numbers before the gate"),
        ("4 2 0 1", "3 2 0 1", "line 6: MAND takes 4 2, then 6 wires"),
        ("2 3 5 6 MAND", "2 5 5 6 MAND", "line 6: wire 5 is read before"),
        ("4 7 INV", "4 6 INV", "line 7: wire 6 already has a value"),
        ("1 8 EQ", "2 8 EQ", "line 8: EQ takes the constant 0 or 1"),
    ],
)
def test_a_fault_is_named_with_its_line(old, new, message):
    with pytest.raises(fhe.FileFormatError, match=message):
        fhe.Circuit.load(CLEAN.replace(old, new).replace("\n", "\r\n").encode())


@pytest.mark.parametrize(
    "header",
    [
        f"{10**18} 10\n1 1\n1 1",
        f"1 {10**18}\n1 1\n1 1",
        f"1 {'9' * 5000}\n1 1\n1 1",
        "8000000 8000000\n1 1\n1 1",
        "1 8000000\n1 7000000\n1 1",
        "1 8000000\n1 1\n1 1000000",
        f"1 2\n1 1\n1 1\n{2 * 10**15} {10**15} 0 0 1 MAND",
    ],
)
def test_an_absurd_header_allocates_nothing(header):
    tracemalloc.start()
    with pytest.raises(fhe.FileFormatError, match=r"line \d"):
        fhe.Circuit.load(f"{header}\n1 1 0 1 INV\n".encode())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_a_file_past_the_limit(tmp_path):
    with (path := tmp_path / "large.txt").open("wb") as file:
        file.truncate(1 << 29)
    with pytest.raises(fhe.FileFormatError, match="limit of 256 MiB"):
        fhe.Circuit.load(path)


WORDS = st.sampled_from([*map(str, range(12)), "XOR", "MAND", "EQ", "INV", "\n", "", "²", "-1"])


@settings(max_examples=600)
@given(
    edits=st.lists(st.tuples(st.integers(0, 60), WORDS), max_size=3),
    splice=st.tuples(st.integers(0, len(CLEAN)), st.binary(max_size=3)),
)
def test_a_damaged_file_is_refused_or_runs(edits, splice):
    words = CLEAN.replace("\n", " \n ").split(" ")
    for place, word in edits:
        words[place % len(words)] = word
    content = " ".join(words).encode()
    try:
        circuit = fhe.Circuit.load(content[: splice[0]] + splice[1] + content[splice[0] :])
    except fhe.FileFormatError as error:
        refusal = str(error)
    else:
        assert len(circuit.evaluate(*[1] * len(circuit.input_widths))) == len(circuit.output_widths)
        return
    assert ", line " in refusal
    assert refusal.isprintable()


WORDS = st.sampled_from([*"0123456789", "007", "-1", "+1", "1_0", "٣", "²", "9" * 30, "and", "AND"])


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 5), WORDS), max_size=2))
@settings(max_examples=300)
def test_the_short_way_for_usual_gates_agrees_with_the_long_one(changes):
    gates = [line.split() for line in ("2 1 0 3 4 XOR", "2 1 4 1 5 AND")]
    for line, place, word in changes:
        gates[line][place] = word
    content = "\n".join(["2 6", "2 2 2", "1 1", *map(" ".join, gates)]).encode()

    def outcome():
        try:
            return bristol.read(io.BytesIO(content), "file").gates
        except fhe.FileFormatError as error:
            return str(error)

    found = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bristol._Parser, "_read_usual_gate", lambda self, words: False)
        assert found == outcome()
