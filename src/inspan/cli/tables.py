"""Columns of integers from a CSV file, as spreadsheets save it.

A table that could be read in two ways is refused. No error shows a cell, since it may be secret.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

import typer

from inspan.cli.cells import integer_in
from inspan.cli.numbers import is_number, text_of
from inspan.cli.reporting import warn

_DELIMITERS = ",;\t|"
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\n')
_TOTAL = re.compile(r"(.+ |sub-?)?totals?:?|sum:?")
_TITLE = " Only --column skips a title."
_PADDED = re.compile(r"0[0-9]+")


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table(NamedTuple):
    values: list[list[int]]
    lines: list[int]
    columns: list[str]

    def name(self, place: int) -> str:
        """Names a cell for an error, by its place in C order."""
        row, column = divmod(place, len(self.columns))
        return f"Line {self.lines[row]}, column {self.columns[column]},"


def read_table(content: bytes, names: Sequence[str], has_header: bool, takes_flags: bool) -> Table:
    """Reads the columns with these `names`, or else all of them."""
    if not all(map(_folded, names)):
        _refuse("Expected a name after --column, but it is empty.")
    if not has_header and any(map(is_number, names)):
        _refuse("--column takes a name, not a position. If the name is a number, add --header.")
    has_header = has_header or bool(names)
    rows = _rows_of_table(content, names)
    if len(rows) <= has_header:
        _refuse("The file has no rows of values.")
    first, rows = rows[0], rows[has_header:]
    used = sorted({place for row in (first, *rows) for place in _filled(row)})
    if len(used) > 1:  # with one column, an empty row is a missing value
        rows = [row for row in rows if any(row.cells)]
    _check_rows(first, rows, has_header)
    if not names:
        _check_all_columns(first, used, has_header)

    places = [_place_of(name, first) for name in names] or used
    columns = [repr(name) for name in names] or [str(place + 1) for place in places]
    table = Table([], [row.line for row in rows], columns)
    for number, row in enumerate(rows):
        cells = enumerate((row.cells[p] if row.cells else "" for p in places), number * len(places))
        advice = "" if has_header or number else " For a header, pass --column or --header."
        table.values.append([integer_in(c, table.name(at), takes_flags, advice) for at, c in cells])
    _warn_of_total(table)
    return table


def _rows_of_table(content: bytes, names: Sequence[str]) -> list[Row]:
    """From the header, or else from the first row that is not empty, to the last such row."""
    text = text_of(content)
    if not text.strip():
        return []
    delimiters = _DELIMITERS
    if declared := _DECLARED_DELIMITER.match(text):
        delimiters, text = declared[1], text[declared.end() - 1 :]
    rows = _from_header(text, delimiters, names) if names else _from_top(text, delimiters)
    while rows and not any(rows[-1].cells):
        rows.pop()
    return rows


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            cleaned = [cell.strip() for cell in cells]
            yield Row(line, cleaned if cleaned != [""] else [])
            line = reader.line_num + 1
    except csv.Error as error:
        _refuse(
            f"Line {line} has a quote that is unclosed or out of place, or a huge cell: {error}."
        )


def _from_header(text: str, delimiters: str, names: Sequence[str]) -> list[Row]:
    """The header is the first row with all the names. A title above it is left out."""
    wanted, found, headers = set(map(_folded, names)), set(), []
    for delimiter in delimiters:
        with suppress(typer.BadParameter):  # quotes are out of place for a wrong delimiter
            for row in _rows(text, delimiter):
                found |= (present := wanted.intersection(map(_folded, row.cells)))
                if present == wanted:
                    headers.append((row.line, -len(row.cells), delimiters.index(delimiter)))
                    break
    if not headers:
        _from_top(text, delimiters)  # a stray quote may be the cause
        missing = [name for name in names if _folded(name) not in found] or names
        _refuse(
            f"No line is a header with {' and '.join(map(repr, missing))}. Check the spelling, "
            "and that the file is saved as CSV UTF-8."
        )
    line, _, choice = min(headers)
    rows = [row for row in _rows(text, delimiters[choice]) if row.line >= line]
    name = rows[0].cells[0]
    if text.split("\n")[line - 1].strip() == name and any(each in name for each in delimiters):
        _refuse(
            f"Line {line} may hold several names. Pass --column for each, or put the one name in "
            "quotes."
        )
    return rows


def _from_top(text: str, delimiters: str) -> list[Row]:
    """A comma is the last choice, since a table with another delimiter may have decimal commas."""
    top = re.sub(r'"[^"]*"', "", text.lstrip(" \n").partition("\n")[0])
    delimiter = next((each for each in delimiters[1:] if each in top), delimiters[0])
    rows = list(_rows(text, delimiter))
    start = next((place for place, row in enumerate(rows) if any(row.cells)), len(rows))
    if delimiters[1:] and delimiter == "," and rows[start:] and is_number(rows[start].cells[0]):
        _check_commas(rows)
    if 0 < start < len(rows) and len(rows[start].cells) == 1 and is_number(rows[start].cells[0]):
        warn(f"Line {rows[start].line} follows a blank one, which may be a missing value.")
    return rows[start:]


def _check_commas(rows: Sequence[Row]) -> None:
    """With no header, a lone column of 12,00 or 1,000 could pass for two columns."""
    for row in rows:
        if any(map(_PADDED.fullmatch, row.cells[1:])):
            _refuse(
                f"Line {row.line} has a comma and then a zero, so it may be within one number. Add "
                "a header, or save the file with semicolons."
            )


def _check_rows(first: Row, rows: Sequence[Row], has_header: bool) -> None:
    named = _filled(first)[-1] + 1
    for row in (row for row in rows if row.cells):
        if len(row.cells) != len(first.cells):
            _refuse(
                f"Line {row.line} has {len(row.cells)} cell{'s' * (len(row.cells) > 1)}, but line "
                f"{first.line} has {len(first.cells)}. Look for a missing cell, a delimiter in a "
                f"value, or a note.{_TITLE}"
            )
        if has_header and any(row.cells[named:]):
            _refuse(f"Line {row.line} has a value beyond the header's last name.{_TITLE}")
        label = next((cell for cell in row.cells if cell and not is_number(cell)), "")
        if _TOTAL.fullmatch(label.casefold()):
            _refuse(f"Line {row.line} looks like a total of the others. Delete or relabel it.")


def _check_all_columns(first: Row, used: Sequence[int], has_header: bool) -> None:
    """With no names to go by, an index could pass for a column, or a row of values for a header."""
    if has_header and any(map(is_number, first.cells)):
        _refuse(f"Line {first.line} has a number, so it may be no header. Use --column for each.")
    if has_header and (unnamed := [place for place in used if not first.cells[place]]):
        _refuse(f"Line {first.line} gives column {unnamed[0] + 1} no name. Use --column for each.")
    if empty := set(range(len(first.cells))).difference(used):
        warn(f"Column {min(empty) + 1} is empty throughout, and is left out.")


def _warn_of_total(table: Table) -> None:
    """A total's label may be in any language, or missing. In a short table it may be chance."""
    *others, last = table.values
    is_long = sum(map(any, others)) >= 3
    if is_long and any(last) and last == [sum(column) for column in zip(*others, strict=True)]:
        warn(f"Line {table.lines[-1]} is the sum of the lines above. If it is a total, delete it.")


def _filled(row: Row) -> list[int]:
    return [place for place, cell in enumerate(row.cells) if cell]


def _place_of(name: str, header: Row) -> int:
    places = [place for place, cell in enumerate(header.cells) if cell == name]
    places = places or [p for p, cell in enumerate(header.cells) if _folded(cell) == _folded(name)]
    if len(places) > 1:
        _refuse(f"Line {header.line} has {len(places)} columns named {name!r}. Rename the others.")
    return places[0]


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _refuse(message: str) -> NoReturn:
    raise typer.BadParameter(message) from None
