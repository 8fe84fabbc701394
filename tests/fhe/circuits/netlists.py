"""Circuits as Bristol text, and a plain reading of that text to compare with."""

import numpy as np

ARITIES = {"XOR": 2, "AND": 2, "INV": 1, "EQW": 1}


def bristol_text(inputs, outputs, gates):
    """`gates` are (name, *sources), each of which writes the next wire."""
    first = sum(inputs)
    lines = [f"{len(gates)} {first + len(gates)}"]
    lines += [" ".join(map(str, [len(widths), *widths])) for widths in (inputs, outputs)] + [""]
    for wire, (name, *sources) in enumerate(gates, first):
        lines.append(" ".join(map(str, [len(sources), 1, *sources, wire, name])))
    return "\n".join(lines) + "\n"


def random_gates(rng, inputs, count):
    """Often on recent wires, so that the same few signals meet again in every way."""
    gates = []
    for wire in range(inputs, inputs + count):
        name = rng.choice(["XOR", "AND", "INV", "EQW", "EQ"], p=[0.62, 0.25, 0.1, 0.02, 0.01])
        recent = wire - np.minimum(rng.geometric(0.3, 2), wire)
        sources = np.where(rng.random(2) < 0.5, recent, rng.integers(wire, size=2))
        gates.append((name, *([rng.integers(2)] if name == "EQ" else sources[: ARITIES[name]])))
    return gates


def plain_wires(gates, bits):
    """[wire, ...] from the inputs' [bit, ...]."""
    wires = list(bits)
    for name, *sources in gates:
        if name == "EQ":
            wires.append(np.full_like(wires[0], sources[0]))
        else:
            a, b = wires[sources[0]], wires[sources[-1]]
            wires.append({"XOR": a ^ b, "AND": a & b, "INV": ~a, "EQW": a}[name])
    return np.array(wires)


def adder(width):
    """a + b without the last carry, by the textbook's five gates to a bit."""
    gates, sums = [("EQ", 0)], []
    for place in range(width):
        a, b, carry = place, width + place, 2 * width + len(gates) - 1
        half = carry + 1
        gates += [("XOR", a, b), ("XOR", half, carry), ("AND", a, b), ("AND", half, carry)]
        gates.append(("XOR", half + 2, half + 3))
        sums.append(half + 1)
    return bristol_text([width, width], [width], gates + [("EQW", wire) for wire in sums])
