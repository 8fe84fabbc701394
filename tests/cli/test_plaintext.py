"""The readers of CSV and .npy files give the right values, or refuse with the cause."""

import csv
import io
from contextlib import suppress

import numpy as np
import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st

from inspan.cli.plaintext import stored_values
from inspan.cli.tables import read_table

CLEAN = "name,bid,change\nZoë,950,-12\nBo,12500,7\n"
NAMES, VALUES = ["bid", "change"], [[950, -12], [12500, 7]]


def read(text, names=NAMES, has_header=False, takes_flags=False):
    content = text if isinstance(text, bytes) else text.encode()
    return read_table(content, names, has_header, takes_flags).values


@pytest.mark.parametrize(
    "saved",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\r\r\n", ",\n", "\n,,\n")),
        *(CLEAN.replace(",", delimiter) for delimiter in (";", "\t", "|", " , ")),
        "bid,change\n9.50E+02,-1.200000000000000000e+01\n1.2500e4,7.000e+00",
        "bid,change\n950,-12\n12500,7E+00",
        "sep=:\n" + CLEAN.replace(",", ":"),
        "Bids; March,,\n\n" + CLEAN + "\n\n",
        ',Change,NAME,BID\u00a0\n0,−12,"Ott, Zoë",950.0\n1,+7,"Li\nBo",0x30D4',
        'name;bid;change\n"Ott; Zoë";950,00;-12\nLi, Bo;"12500";7',
    ],
)
def test_a_table_as_people_save_it(saved):
    assert read(saved) == VALUES


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("950", ""), "Line 2, column 'bid', is empty"),
        (CLEAN.replace("950", "#N/A"), "Line 2, column 'bid', marks a missing value"),
        (CLEAN.replace("950", "(950)"), "Line 2, column 'bid', is negative as accountants"),
        (CLEAN.replace("950", "950 €"), "Line 2, column 'bid', has a currency"),
        (CLEAN.replace("950", "9E+02"), "Line 2, column 'bid', has an exponent"),
        (CLEAN.replace("950", "950.5"), "Line 2, column 'bid', is not written as a whole number"),
        (CLEAN.replace("950", "9.5E+15"), "Line 2, column 'bid', has an exponent"),
        (CLEAN.replace("950", "9500000000000001.0"), "Line 2, column 'bid', is not written as"),
        (CLEAN.replace("950", "950.000"), "Line 2, column 'bid', has a separator"),
        (CLEAN.replace("950", "9.5E+02"), "Line 2, column 'bid', has an exponent"),
        (CLEAN.replace("950", "9.505E+02"), "Line 2, column 'bid', is not written as"),
        (CLEAN.replace("950", "TRUE"), "Line 2, column 'bid', is a flag"),
        (CLEAN.replace("12500", '"12,500"'), "Line 3, column 'bid', has a separator"),
        (CLEAN.replace("12500", "12\u202f500"), "Line 3, column 'bid', has a separator"),
        (CLEAN.replace("12500", "12,500"), "Line 3 has 4 cells, but line 1 has 3"),
        (CLEAN.replace("Bo,", ""), "Line 3 has 2 cells, but line 1 has 3"),
        (CLEAN.replace("Bo", '"Bo'), "Line 3 has a quote that is unclosed"),
        (CLEAN.replace("name", "bid"), "Line 1 has 2 columns named 'bid'"),
        (CLEAN.replace("bid", "offer"), "No line is a header with 'bid'. Check"),
        (CLEAN.encode("utf-16-le"), "saved as CSV UTF-8"),
        (CLEAN + "Total,13450,-5", "Line 4 looks like a total"),
        (CLEAN + "Bo Total,12500,7", "Line 4 looks like a total"),
        (",name,bid,change\n0,Bo,950,1\n1,Total,950,1", "Line 3 looks like a total"),
        (CLEAN + CLEAN, "Line 4, column 'bid', is not an integer"),
        ('bid,change,note\n1,2,"a\nb"\n950x,4,c', "Line 4, column 'bid'"),
        ("bid,change,\n12,500,7", "Line 2 has a value beyond the header"),
        ("bid,change\n", "no rows of values"),
        ("", "no rows of values"),
    ],
)
def test_a_refusal_names_the_line_and_the_cause_but_no_value(text, cause):
    with pytest.raises(typer.BadParameter, match=cause) as raised:
        read(text)
    assert "950" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "names", "has_header", "cause"),
    [
        ("bid\n1\n\n2", ["bid"], False, "Line 3, column 'bid', is empty"),
        ('bid\n""\n2', ["bid"], False, "Line 2, column 'bid', is empty"),
        ("bid\n1,000\n2,000", ["bid"], False, "Line 2 has 2 cells"),
        ("12,50\n3,00", [], False, "Line 2 has a comma and then a zero"),
        ("1,000\n2,500", [], False, "Line 1 has a comma and then a zero"),
        ("a,b\n1,0\n3,0", ["a,b"], False, "Line 1 may hold several names"),
        ("Bids,\na,b\n1,2", [], True, "Only --column skips a title"),
        ("5,6\n1,2\n3,4", ["2"], False, "a name, not a position"),
        ("a,b\n1,2", [], False, "Line 1, column 1, .* pass --column or --header"),
        ("1,2\n3,4", [], True, "Line 1 has a number"),
        (",a\n0,5\n1,6", [], True, "Line 1 gives column 1 no name"),
        ("1;2,5\n3;4,5", [], False, "Line 1, column 2, is not written as a whole"),
        (",\n1,2", [" "], False, "Expected a name"),
        ("\n \n", [], False, "no rows of values"),
    ],
)
def test_no_row_or_column_is_lost_or_gained_quietly(text, names, has_header, cause):
    with pytest.raises(typer.BadParameter, match=cause):
        read(text, names, has_header)


@pytest.mark.parametrize(
    ("text", "warning"), [("1,\n2,", "Column 2 is empty"), ("\n1\n2", "Line 2 follows a blank")]
)
def test_a_margin_that_could_be_missing_values_warns(text, warning, capsys):
    assert read(text, []) == [[1], [2]]
    assert warning in capsys.readouterr().err


def test_a_total_with_any_label_warns(capsys):
    assert len(read(CLEAN + "Al,50,0\nSumme,13500,-5")) == 4
    assert "Line 5 is the sum" in capsys.readouterr().err
    read(CLEAN + "Al,50,0\nEd,13500,5")
    assert not capsys.readouterr().err


def test_an_archive_is_refused_as_one(tmp_path):
    np.savez(path := tmp_path / "in.npz", bids=[1, 2])
    with pytest.raises(typer.BadParameter, match="a workbook or an archive"):
        stored_values(path, [], False, None)


def test_headers_and_flags():
    assert read('"net, EUR"\n12', ["net, EUR"]) == [[12]]
    assert read("a,b\n1,007", [], has_header=True) == read("1;007", []) == [[1, 7]]
    assert read("2024,2025\n1,2", ["2025"], has_header=True) == [[2]]
    assert read("a;b\nTRUE;0\nfalse;1", [], has_header=True, takes_flags=True) == [[1, 0], [0, 1]]


@settings(max_examples=150)
@given(
    rows=st.lists(st.tuples(st.text('a,;|\t"\n é'), st.integers(), st.integers()), min_size=1),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_csv_writer_writes(rows, delimiter, quoting):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([["name", *NAMES], *rows])
    assert read(text.getvalue()) == [list(row[1:]) for row in rows]


@settings(max_examples=400)
@given(
    pieces=st.lists(st.sampled_from([*',;\t\n\r" 10.-\0\ufeff', "bid", "sep=", "\n1,2"])),
    names=st.sampled_from([[], ["bid"], [""]]),
    has_header=st.booleans(),
)
def test_any_text_is_a_table_or_is_refused(pieces, names, has_header):
    with suppress(typer.BadParameter):
        table = np.array(read("".join(pieces), names, has_header), object)
        assert table.ndim == 2
        assert {type(each) for each in table.flat} == {int}


@pytest.mark.filterwarnings("ignore")  # NumPy's and Python's, of odd headers that still parse
def test_a_damaged_npy_file_is_an_array_or_is_refused(tmp_path):
    np.save(path := tmp_path / "in.npy", np.int16([[1, 2], [3, 4]]))
    content = path.read_bytes()
    for cut in *(content[:size] for size in range(len(content))), content * 2:
        path.write_bytes(cut)
        with pytest.raises(ValueError, match=r"in\.npy"):
            stored_values(path, [], False, None)
    for place, bit in np.ndindex(80, 8):
        path.write_bytes(
            content[:place] + bytes([content[place] ^ 1 << bit]) + content[place + 1 :]
        )
        with suppress(ValueError):
            assert stored_values(path, [], False, None).array.nbytes == 8
