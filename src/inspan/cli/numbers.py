"""Integers as people type them, and as the command prints them."""

import re
from collections.abc import Iterable

import typer

from inspan.core.text import encoding_of

_NUMBER = re.compile(r"([+-]?)(?:0x([0-9a-f][0-9a-f_]*)|([0-9][0-9_]*))", re.ASCII | re.IGNORECASE)


def parse_number(text: str, name: str) -> int:
    """Decimal, or hex after 0x. The error leaves the text out, since it may be secret."""
    if not (match := _NUMBER.fullmatch(text.strip())):
        raise typer.BadParameter(f"{name} is not an integer in decimal, or in hex after 0x.")
    sign, hexadecimal, decimal = match.groups()
    try:
        return int(sign + (hexadecimal or decimal).replace("_", ""), 16 if hexadecimal else 10)
    except ValueError:  # Python limits the length of decimal numbers
        raise typer.BadParameter(f"{name} has too many digits. Give it in hex.") from None


def words_of(content: bytes) -> list[str]:
    """Not parted by commas or no-break spaces, which could group the digits of one number."""
    return re.findall(r"\S+", content.decode(encoding_of(content), "replace"), re.ASCII)


def formatted(values: Iterable[int], width: int, as_hex: bool) -> list[str]:
    """Hex has as many digits as `width` bits take."""
    if as_hex:
        return [f"{'-' * (value < 0)}0x{abs(value):0{-(-width // 4)}x}" for value in values]
    try:
        return list(map(str, values))
    except ValueError:
        raise typer.BadParameter(f"Values of {width:,} bits need --hex.") from None
