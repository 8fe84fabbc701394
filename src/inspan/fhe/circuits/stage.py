"""Several traced operations as one circuit generator."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from inspan.fhe.circuits.arithmetic import Arithmetic
from inspan.fhe.circuits.compiler import CircuitGenerator
from inspan.fhe.circuits.netlist import Netlist, Word
from inspan.fhe.circuits.sums import Additive, Values

# For all the stages of a function together, and for one element of their batches.
MAX_GATES = 1 << 21


class Instance(NamedTuple):
    """An operation on one element. Its bits are in slots, of which 0 is false and 1 is true."""

    generator: CircuitGenerator
    operands: tuple[tuple[int, ...], ...]
    results: tuple[int, ...]


@dataclass(frozen=True)
class Stage:
    """Equal stages share their plan, whatever function or batch they come from."""

    inputs: tuple[int, ...]  # the slots of all the operands' bits, end to end
    instances: tuple[Instance, ...]
    outputs: tuple[int, ...]
    has_shallow_form: bool = False

    def build(self, netlist: Netlist, operands: Sequence[Word], shallow: bool) -> Word:
        readers = Counter(self.outputs)
        for instance in self.instances:
            readers.update(set(chain.from_iterable(instance.operands)))
        shared = {slot for slot, count in readers.items() if count > 1}
        values = Values(Arithmetic(netlist, shallow), shared)
        values.set_bits(self.inputs, list(chain.from_iterable(operands)))
        for generator, sources, results in self.instances:
            sums = generator.sums(values, sources) if isinstance(generator, Additive) else None
            if sums is None:
                words = list(map(values.bits, sources))
                values.set_bits(results, generator.build(netlist, words, shallow))
                continue
            for number, each in enumerate(sums):
                values.set_sum(results[number * each.width : (number + 1) * each.width], each)
        return values.bits(self.outputs)


def check_size(gates: int, what: str) -> None:
    if gates > MAX_GATES:
        raise ValueError(
            f"{what} needs about {gates:,} gates for one element of its batch, but the limit is "
            f"{MAX_GATES:,}. Split it into several calls, or give operations whole arrays in "
            "place of a loop."
        )
