"""Reading Bristol Fashion and the old Bristol format, as docs/fhe-circuits.md gives them."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import IO, Any

from inspan.core.progress import counting
from inspan.core.text import encoding_of
from inspan.fhe.circuits.netlist import FALSE, TRUE, Netlist, Word
from inspan.fhe.errors import FileFormatError

MAX_FILE_BYTES = 1 << 28
MAX_WIRES = 1 << 23
MAX_IO_BITS = 1 << 20  # for all inputs together, and for all outputs together

_MAX_DIGITS = 20
_PROGRESS_GATES = 1 << 14
# The number of inputs that each kind of gate reads for one output.
_ARITIES = {"XOR": 2, "AND": 2, "MAND": 2, "INV": 1, "NOT": 1, "EQ": 1, "EQW": 1}


@dataclass(frozen=True, eq=False)
class BristolNetlist:
    """A file's gates, as a `CircuitGenerator`.

    Signals are numbered in order: false, true, the input bits, and then each gate's result.
    """

    input_widths: tuple[int, ...]
    output_widths: tuple[int, ...]
    # (is an AND and not an XOR, signal, signal)
    gates: Sequence[tuple[bool, int, int]]
    outputs: Sequence[int]
    has_shallow_form = False

    def build(self, netlist: Netlist, operands: Sequence[Word], shallow: bool) -> Word:
        values = [FALSE, TRUE, *chain.from_iterable(operands)]
        for is_and, a, b in self.gates:
            values.append((netlist.and_ if is_and else netlist.xor)(values[a], values[b]))
        return [values[value] for value in self.outputs]


Listing = BristolNetlist  # its name in pickles of release 0.1.0


_Line = tuple[int, list[str]]  # its number, and its words


def read(file: IO[Any], name: str) -> BristolNetlist:
    """Parses an open file. `name` names it in errors."""
    content = bytearray()
    while len(content) <= MAX_FILE_BYTES and (part := file.read(1 << 20)):
        content += part.encode(errors="replace") if isinstance(part, str) else part
    return parse(bytes(content), name)


def parse(content: bytes, name: str) -> BristolNetlist:
    check_size(len(content), name)
    return _Parser(_lines(content), name).parse()


def check_size(size: int, name: str) -> None:
    if size > MAX_FILE_BYTES:
        raise FileFormatError(f"{name} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")


def _lines(content: bytes) -> Iterator[_Line]:
    text = io.TextIOWrapper(io.BytesIO(content), encoding_of(content), "replace")
    return filter(itemgetter(1), enumerate(map(str.split, text), 1))


class _Parser:
    def __init__(self, lines: Iterator[_Line], name: str) -> None:
        self._lines = lines
        self._name = name
        self._wires = self._input_bits = 0
        self._written: dict[int, int] = {}  # the signal on each wire that a gate has written
        self._gates: list[tuple[bool, int, int]] = []

    def parse(self) -> BristolNetlist:
        header = self._next_line(None, "the numbers of gates and wires")
        gate_count, self._wires = self._numbers(header, "the numbers of gates and wires", 2)
        if max(gate_count, self._wires) > MAX_WIRES:
            raise self._error(header, f"a circuit has at most {MAX_WIRES:,} gates and wires")
        inputs, outputs, output_line = self._widths(header)
        self._input_bits, found = sum(inputs), 0
        with counting(f"Reading {self._name}", gate_count) as advance:
            for found, line in enumerate(self._lines, 1):
                if found > gate_count:
                    raise self._error(line, f"the header announces only {gate_count:,} gates")
                if not self._read_usual_gate(line[1]):
                    self._read_gate(line)
                if not found % _PROGRESS_GATES:
                    advance(_PROGRESS_GATES)
        if found < gate_count:
            raise self._error(header, f"it announces {gate_count:,} gates, but has {found:,}")
        last_wires = range(self._wires - sum(outputs), self._wires)
        values = self._signals(output_line, last_wires, "is an output, but is never")
        return BristolNetlist(inputs, outputs, self._gates, values)

    def _widths(self, header: _Line) -> tuple[tuple[int, ...], tuple[int, ...], _Line]:
        """Returns the widths of the inputs and of the outputs, and the line that has the latter."""
        first = self._next_line(header, "the widths of the inputs")
        second = next(self._lines, None)
        # In the old format, the third line is already a gate.
        _, words = second or (0, [])
        if second is None or (words[-1].isalpha() and words[3:]):
            self._lines = chain([second] if second else [], self._lines)
            *inputs, output = self._numbers(first, "two input widths and an output width", 3)
            present = [width for width in inputs if width]
            return self._checked(first, present), self._checked(first, [output]), first
        return self._counted(first, "inputs"), self._counted(second, "outputs"), second

    def _counted(self, line: _Line, what: str) -> tuple[int, ...]:
        count, *widths = self._numbers(line, f"the number of {what}, and their widths")
        if count != len(widths):
            raise self._error(
                line, f"it announces {count:,} {what}, but has {len(widths):,} widths"
            )
        return self._checked(line, widths)

    def _checked(self, line: _Line, widths: list[int]) -> tuple[int, ...]:
        if not (widths and all(widths)):
            raise self._error(line, "a circuit needs inputs and outputs, each of at least one bit")
        if sum(widths) > self._wires:
            raise self._error(line, f"{sum(widths):,} bits do not fit on {self._wires:,} wires")
        if sum(widths) > MAX_IO_BITS:
            raise self._error(line, f"inputs have at most {MAX_IO_BITS:,} bits, as do outputs")
        return tuple(widths)

    def _read_usual_gate(self, words: list[str]) -> bool:
        """Takes a valid AND or XOR, as most lines are, and leaves all others to `_read_gate`."""
        if len(words) != 6:
            return False
        reads, writes, left, right, result, name = words
        digits = left + right + result
        is_usual = reads == "2" and writes == "1" and name in ("XOR", "AND")
        if not (is_usual and digits.isascii() and digits.isdecimal()) or len(digits) > _MAX_DIGITS:
            return False
        a, b, wire = int(left), int(right), int(result)
        inputs, written = self._input_bits, self._written
        a = 2 + a if a < inputs else written.get(a, FALSE)
        b = 2 + b if b < inputs else written.get(b, FALSE)
        if not (a and b and inputs <= wire < self._wires) or wire in written:
            return False
        written[wire] = 2 + inputs + len(self._gates)
        self._gates.append((name == "AND", a, b))
        return True

    def _read_gate(self, line: _Line) -> None:
        *words, last = line[1]
        if (arity := _ARITIES.get(name := last.upper())) is None:
            known = ", ".join(_ARITIES)
            raise self._error(line, f"expected a gate ({known}), but got {_shown([last])}")
        numbers = self._numbers(line, "numbers before the gate", words=words)
        count = max(numbers[1], 1) if name == "MAND" and numbers[1:] else 1
        if len(numbers) != 2 + (arity + 1) * count or numbers[:2] != [arity * count, count]:
            form = f"{arity * count} {count}, then {(arity + 1) * count} wires"
            raise self._error(line, f"{name} takes {form}, but got {_shown(line[1])}")
        written, gates, sources = self._written, self._gates, numbers[2:-count]
        if name != "EQ":
            sources = self._signals(line, sources, "is read before it is")
        elif sources[0] > 1:
            raise self._error(line, f"EQ takes the constant 0 or 1, but got {sources[0]}")
        if arity == 1:
            sources.append(TRUE if name in ("INV", "NOT") else FALSE)
        for place in range(count):
            if (wire := numbers[place - count]) >= self._wires:
                raise self._missing(line, wire)
            if wire < self._input_bits or wire in written:
                raise self._error(line, f"wire {wire} already has a value")
            written[wire] = 2 + self._input_bits + len(gates)
            gates.append((name in ("AND", "MAND"), sources[place], sources[count + place]))

    def _signals(self, line: _Line, wires: Iterable[int], complaint: str) -> list[int]:
        inputs, written = self._input_bits, self._written
        try:
            return [2 + wire if wire < inputs else written[wire] for wire in wires]
        except KeyError as error:
            (wire,) = error.args
        if wire >= self._wires:
            raise self._missing(line, wire)
        raise self._error(line, f"wire {wire} {complaint} written")

    def _missing(self, line: _Line, wire: int) -> FileFormatError:
        return self._error(line, f"there is no wire {wire} among the header's {self._wires:,}")

    def _next_line(self, previous: _Line | None, what: str) -> _Line:
        if (line := next(self._lines, None)) is None:
            end: _Line = (previous[0] + 1 if previous else 1, [])
            raise self._error(end, f"expected {what}, but the file ends")
        return line

    def _numbers(
        self, line: _Line, what: str, count: int | None = None, words: list[str] | None = None
    ) -> list[int]:
        words = line[1] if words is None else words
        digits = "".join(words)
        is_valid = digits.isascii() and digits.isdecimal() and count in (None, len(words))
        if not is_valid or (len(digits) > _MAX_DIGITS and max(map(len, words)) > _MAX_DIGITS):
            raise self._error(line, f"expected {what}, but got {_shown(words)}")
        return list(map(int, words))

    def _error(self, line: _Line, problem: str) -> FileFormatError:
        number, _ = line
        return FileFormatError(f"{self._name}, line {number}: {problem}.")


def _shown(words: list[str]) -> str:
    text = " ".join(words[:20])
    return repr(text if len(text) <= 40 else text[:40] + "…")
