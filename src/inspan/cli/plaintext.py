"""The plain values of `inspan fhe`: those that `encrypt` reads, and those that `decrypt` writes."""

import io
import sys
import tokenize
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import typer

from inspan.cli.numbers import formatted, parse_number, words_of
from inspan.cli.tables import read_table

_ARCHIVE_STARTS = b"PK\3\4", b"\xd0\xcf\x11\xe0"
# NumPy's reader lets the errors of Python's parser through.
_NPY_ERRORS = ValueError, TypeError, EOFError, SyntaxError, OverflowError, tokenize.TokenError


class Values(NamedTuple):
    array: np.ndarray  # of Python's integers, unless a .npy file gave it a type
    name: Callable[[int], str]  # for a place in C order, since the value itself may be secret


def typed_values(words: Sequence[str]) -> Values:
    """Parses arguments, or else standard input. One value has no axis, so it joins any batch."""
    if not words and sys.stdin.isatty():
        typer.echo("Type the values, and then Ctrl-D.", err=True)
    if not (words := words or words_of(sys.stdin.buffer.read())):
        raise typer.BadParameter("Expected at least one value, as arguments or on standard input.")
    numbers = [parse_number(word, _by_place(place)) for place, word in enumerate(words)]
    return Values(np.array(numbers if numbers[1:] else numbers[0], object), _by_place)


def stored_values(path: Path, columns: Sequence[str], has_header: bool, bits: int | None) -> Values:
    """Reads a .npy file, or a CSV file as [row, column]. A single column has only one axis."""
    content = path.read_bytes()
    if content.startswith(np.lib.format.MAGIC_PREFIX) or path.suffix.lower() == ".npy":
        if columns or has_header:
            raise typer.BadParameter("--column and --header are for CSV files, but this is .npy.")
        return Values(_array_of(content, repr(str(path))), _by_place)
    if content.startswith(_ARCHIVE_STARTS):
        raise typer.BadParameter(
            "This is a workbook or an archive. Save the sheet as CSV, or one array with numpy.save."
        )
    if bits is None:
        raise typer.BadParameter("A CSV file has no types. Give the values' width with --bits.")
    table = read_table(content, columns, has_header, takes_flags=bits == 1)
    array = np.array(table.values, object)
    return Values(array if table.columns[1:] else array[:, 0], table.name)


def in_width(values: Values, bits: int, signed: bool) -> np.ndarray:
    """Returns integers of this width if NumPy has such a type, or else bits on a last axis."""
    from inspan.fhe.circuits.circuit import output_type
    from inspan.fhe.scheme.plaintext import bits_of

    array, lowest = values.array, -(1 << bits - 1) if signed else 0
    fitting = range(lowest, lowest + (1 << bits))
    if array.size and not (int(array.min()) in fitting and int(array.max()) in fitting):
        place = next(place for place, each in enumerate(array.flat) if int(each) not in fitting)
        kind = "signed" if signed else "unsigned"
        raise typer.BadParameter(f"{values.name(place)} does not fit {bits} {kind} bits.")
    if output_type(bits).kind == "b":
        return bits_of(array, bits)
    return array.astype(f"{'i' if signed else 'u'}{bits // 8}")


def as_text(plain: np.ndarray, as_hex: bool, signed: bool, flags: bool) -> np.ndarray:
    """Returns each value as a string. Unless they are `flags`, bits on the last axis are one."""
    if flags:
        # Values of one bit have an axis for it, which a table has no room for.
        shape = plain.shape[:-1] if plain.shape[-1:] == (1,) else plain.shape
        width, numbers = 1, plain.astype(np.uint8).ravel().tolist()
    elif plain.dtype.kind == "b":
        shape, width = plain.shape[:-1], plain.shape[-1] if plain.ndim else 1
        rows = np.packbits(plain.reshape(plain.size // max(width, 1), width), -1, "little")
        numbers = [int.from_bytes(row.tobytes(), "little") for row in rows]
    else:
        shape, width, numbers = plain.shape, 8 * plain.itemsize, plain.ravel().tolist()
    if signed:
        numbers = [each - (1 << width) if each >= 1 << width - 1 else each for each in numbers]
    return np.array(formatted(numbers, width, as_hex), object).reshape(shape if numbers else 0)


def as_csv(texts: np.ndarray) -> bytes:
    if texts.ndim > 2:
        raise typer.BadParameter(
            f"A CSV file has two axes, but these values have {texts.ndim}. Use .npy."
        )
    rows = texts if texts.ndim == 2 else texts.reshape(-1, 1)
    return "".join(",".join(row) + "\n" for row in rows).encode()


def as_npy(plain: np.ndarray, signed: bool) -> bytes:
    if signed and plain.dtype.kind == "b":
        raise typer.BadParameter("A .npy file keeps bits as bits, with no sign. Use .csv.")
    content = io.BytesIO()
    np.save(content, plain.view(f"i{plain.itemsize}") if signed else plain, allow_pickle=False)
    return content.getvalue()


def _by_place(place: int) -> str:
    return f"The value in place {place + 1}"


def _array_of(content: bytes, name: str) -> np.ndarray:
    try:
        array = np.lib.format.read_array(file := io.BytesIO(content), allow_pickle=False)
    except _NPY_ERRORS:
        raise ValueError(
            f"{name} is damaged, is no .npy file, or holds Python objects, which are never opened."
        ) from None
    if file.read(1):
        raise ValueError(f"{name} has more bytes after its array. Save one array to a file.")
    if array.dtype.kind not in "biu":
        raise ValueError(
            f"Expected booleans or integers, but {name} holds {array.dtype.name}. Convert it first."
        )
    return array
