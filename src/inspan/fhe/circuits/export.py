"""Turning a netlist into gates of two inputs, and writing those in Bristol Fashion."""

from collections.abc import Iterator, Sequence

from inspan.fhe.circuits.bristol import MAX_FILE_BYTES, MAX_IO_BITS, MAX_WIRES, BristolNetlist
from inspan.fhe.circuits.netlist import FALSE, TRUE, Kind, Netlist, Word


def from_netlist(
    netlist: Netlist, input_widths: tuple[int, ...], outputs: Sequence[Word]
) -> BristolNetlist:
    """Converts a netlist whose inputs are its first nodes, and are all secret."""
    output_widths, bits = tuple(map(len, outputs)), [bit for word in outputs for bit in word]
    if not all(input_widths + output_widths):
        raise ValueError("A circuit's inputs and outputs cannot be empty arrays.")
    if max(sum(input_widths), len(bits)) > MAX_IO_BITS:
        raise ValueError(f"A circuit's inputs have at most {MAX_IO_BITS:,} bits, as do outputs.")
    first = 2 + sum(input_widths)
    signals = {FALSE: FALSE, TRUE: TRUE} | {2 * bit - 2: bit for bit in range(2, first)}
    gates: list[tuple[bool, int, int]] = []

    def gate(is_and: bool, a: int, b: int) -> int:
        gates.append((is_and, a, b))
        return first + len(gates) - 1

    def signal(literal: int) -> int:
        if literal not in signals:
            signals[literal] = gate(False, signals[literal ^ 1], TRUE)
        return signals[literal]

    for node in _live_gates(netlist, bits):
        kind, *literals = netlist.nodes[node]
        a, b, c = map(signal, literals)
        if kind == Kind.XOR:
            signals[2 * node] = gate(False, a, b)
        elif a == FALSE:
            signals[2 * node] = gate(True, b, c)
        else:  # the form of a majority that `Netlist` recognises when the file is read
            signals[2 * node] = gate(False, a, gate(True, gate(False, a, b), gate(False, a, c)))
    return BristolNetlist(input_widths, output_widths, gates, list(map(signal, bits)))


def as_text(circuit: BristolNetlist) -> bytes:
    """Raises ValueError rather than write a file that is too large to be read."""
    inputs, gates = sum(circuit.input_widths), 2 + len(circuit.gates) + len(circuit.outputs)
    widths = ((len(each), *each) for each in (circuit.input_widths, circuit.output_widths))
    header = (" ".join(map(str, numbers)) for numbers in ((gates, inputs + gates), *widths))
    text = "\n".join([*header, "", *_gate_lines(circuit), ""]).encode()
    if inputs + gates > MAX_WIRES or len(text) > MAX_FILE_BYTES:
        raise ValueError(
            f"A circuit file has at most {MAX_WIRES:,} wires and {MAX_FILE_BYTES >> 20} MiB, but "
            f"this would have {inputs + gates:,} and {len(text) >> 20}."
        )
    return text


def _live_gates(netlist: Netlist, outputs: Word) -> list[int]:
    live, gates = {literal >> 1 for literal in outputs}, []
    for node in reversed(range(len(netlist.nodes))):
        kind, *literals = netlist.nodes[node]
        if node in live and kind != Kind.INPUT:
            live.update(literal >> 1 for literal in literals)
            gates.append(node)
    return gates[::-1]


def _gate_lines(circuit: BristolNetlist) -> Iterator[str]:
    """The wires are the inputs, false and true, the gates' results, and copies of the outputs."""
    inputs = sum(circuit.input_widths)
    first_output = inputs + 2 + len(circuit.gates)
    wires = [inputs, inputs + 1, *range(inputs), *range(inputs + 2, first_output)]
    for constant in FALSE, TRUE:
        yield f"1 1 {constant} {wires[constant]} EQ"
    for wire, (is_and, a, b) in enumerate(circuit.gates, inputs + 2):
        if is_and or b > TRUE:
            yield f"2 1 {wires[a]} {wires[b]} {wire} {'AND' if is_and else 'XOR'}"
        else:
            yield f"1 1 {wires[a]} {wire} {'INV' if b == TRUE else 'EQW'}"
    for wire, signal in enumerate(circuit.outputs, first_output):
        yield f"1 1 {wires[signal]} {wire} EQW"
