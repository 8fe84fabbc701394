"""Integers as people type them, and as the command prints them."""

import re
import string
from collections.abc import Iterable
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from inspan.cli.reporting import warn
from inspan.core.text import encoding_of

NO_INTEGER = "is not an integer in decimal, or in hex after 0x"

_NUMBER = re.compile(r"([+-]?)(?:0x([0-9a-f][0-9a-f_]*)|([0-9][0-9_]*))", re.ASCII | re.IGNORECASE)
_WORD = re.compile(r"\S+", re.ASCII)
_SPARE_TAB = re.compile(r"(^|\t) *\t")


class TakesNegativeNumbers(TyperCommand):
    """A dash before a digit begins a number or a file's name, since no option looks like that."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Moves the arguments behind `--`, and leaves each option with its value."""
        options = (each for each in self.params if isinstance(each, TyperOption))
        with_values = {name for each in options if not each.is_flag for name in each.opts}
        named, arguments, words = [], [], iter(args)
        for word in words:
            if word == "--":
                arguments += list(words)
            elif not re.match(r"-\D", word):
                arguments.append(word)
            elif word not in with_values:
                named.append(word)
            elif (value := next(words, None)) is not None:
                named += [word, value]
            else:  # the parser will say that the value is missing
                return super().parse_args(ctx, [word])
        return super().parse_args(ctx, [*named, "--", *arguments])


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def parse_number(text: str, name: str) -> int:
    """Decimal, or hex after 0x. The error leaves the text out, since it may be secret."""
    if not (match := _NUMBER.fullmatch(text.strip())):
        raise typer.BadParameter(f"{name} {NO_INTEGER}.")
    sign, hexadecimal, decimal = match.groups()
    try:
        return int(sign + (hexadecimal or decimal).replace("_", ""), 16 if hexadecimal else 10)
    except ValueError:  # Python limits the length of decimal numbers
        raise typer.BadParameter(f"{name} has too many digits. Give it in hex.") from None


def text_of(content: bytes) -> str:
    """Decodes a text file, with \\n for each line ending."""
    return re.sub(r"\r*\n|\r", "\n", content.decode(encoding_of(content), "replace"))


def words_of(content: bytes) -> list[str]:
    """Splits input at ASCII white space. Commas and no-break spaces could be digit grouping."""
    lines = text_of(content).split("\n")
    rows = [_WORD.findall(line) for line in lines]
    while len(rows) > 1 and not rows[-1]:
        del lines[-1], rows[-1]
    _refuse_empty_cells(lines)
    _warn_of_gaps(lines, rows)
    return [word for row in rows for word in row]


def _refuse_empty_cells(lines: list[str]) -> None:
    """Refuses a gap in a table, which is input with the same number of tabs in each line.

    A column that is empty throughout is allowed, since it may be a margin.
    """
    if len({line.count("\t") for line in lines}) > 1:
        return
    lines = [*lines[:-1], lines[-1].rstrip(string.whitespace)]  # no value follows these cells
    table = [[bool(_WORD.search(cell)) for cell in line.split("\t")] for line in lines]
    used = {column for row in table for column, is_filled in enumerate(row) if is_filled}
    for number, row in enumerate(table, 1):
        for column, is_filled in enumerate(row if row[1:] else []):
            if column in used and not is_filled:
                raise typer.BadParameter(
                    f"Line {number} has an empty cell in column {column + 1}, so later values "
                    "would move up. Fill it in, or take its tab out."
                )


def _warn_of_gaps(lines: list[str], rows: list[list[str]]) -> None:
    """Warns of a short line or a spare tab, which may be layout or may be a missing value."""
    most = max(map(len, rows))
    for number, (line, row) in enumerate(zip(lines, rows, strict=True), 1):
        if len(row) < most and number < len(rows):
            gap = f"has only {len(row)} of {most} values" if row else "is blank"
        elif _SPARE_TAB.search(line.rstrip(string.whitespace)):
            gap = "has a tab with no value before it"
        else:
            continue
        warn(f"Line {number} {gap}. If a value is missing there, later ones have moved up.")
        return


def formatted(values: Iterable[int], width: int, as_hex: bool) -> list[str]:
    """Returns a line for each value. Hex is padded to the digits that `width` bits take."""
    if as_hex:
        return [f"{'-' * (value < 0)}0x{abs(value):0{-(-width // 4)}x}" for value in values]
    try:
        return list(map(str, values))
    except ValueError:
        raise typer.BadParameter(f"Values of {width:,} bits need --hex.") from None
