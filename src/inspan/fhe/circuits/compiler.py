"""Compiling a circuit to a plan: specialise it to its operands, fuse, elide and schedule."""

from collections.abc import Callable, Hashable, Sequence
from enum import IntEnum
from typing import Protocol
from weakref import WeakKeyDictionary

from inspan.core.plan_cache import PlanCache
from inspan.fhe.circuits import collector
from inspan.fhe.circuits.bristol import BristolNetlist
from inspan.fhe.circuits.elision import elide
from inspan.fhe.circuits.fusion import fuse
from inspan.fhe.circuits.netlist import Netlist, Word
from inspan.fhe.circuits.plan import Plan
from inspan.fhe.circuits.schedule import schedule
from inspan.fhe.parameters import DEFAULT, INSECURE_FOR_TESTS, Parameters


class Bit(IntEnum):
    """What the compiler knows of an operand's bit. Only the last two become inputs of the plan."""

    FALSE = 0
    TRUE = 1
    PUBLIC = 2  # plain, but not the same throughout the batch
    SECRET = 3


Signature = tuple[bytes, ...]  # for each operand, a `Bit` for each of its bits


class CircuitGenerator(Protocol):
    """Writes a circuit into a netlist. Generators that are equal share their plans."""

    @property
    def has_shallow_form(self) -> bool: ...

    def build(self, netlist: Netlist, operands: Sequence[Word], shallow: bool) -> Word:
        """Returns all output bits. `shallow` asks for low depth in place of few gates."""

    def __hash__(self) -> int: ...


_operation_plans = PlanCache[Plan](128)
# A file's plans can be large, so only a few are kept, and they are freed with its circuit.
_file_plans: WeakKeyDictionary[BristolNetlist, PlanCache[Plan]] = WeakKeyDictionary()


def plan_of(
    generator: CircuitGenerator, signature: Signature, parameters: Parameters, shallow: bool
) -> Plan:
    """Compiles a circuit, or returns its cached plan."""
    if parameters == INSECURE_FOR_TESTS:  # so that tests run the plans that users get
        parameters = DEFAULT
    key: tuple[Hashable, ...] = signature, parameters, shallow
    if isinstance(generator, BristolNetlist):
        if (cache := _file_plans.get(generator)) is None:
            cache = _file_plans[generator] = PlanCache(4)
    else:
        cache, key = _operation_plans, (generator, *key)
    return cache.get(key) or cache.add(key, _compile(generator, signature, parameters, shallow))


@collector.paused()
def _compile(
    generator: CircuitGenerator, signature: Signature, parameters: Parameters, shallow: bool
) -> Plan:
    netlist = Netlist()
    operands = [
        [bit if bit < Bit.PUBLIC else netlist.input(bit == Bit.PUBLIC) for bit in bits]
        for bits in signature
    ]
    inputs = [literal for word in operands for literal in word if literal >> 1]
    fused = fuse(netlist, generator.build(netlist, operands, shallow), parameters)
    del netlist  # The later steps reuse its memory, which is faster than touching more.
    return schedule(elide(fused, parameters), inputs)


def quickest_plan(
    generator: CircuitGenerator,
    signature: Signature,
    parameters: Parameters,
    seconds: Callable[[Sequence[int]], float],
) -> Plan:
    """Chooses between the plan with the fewest bootstraps and the shallow one.

    `seconds` estimates the time for levels of so many gates each, over the whole batch.
    """
    small = plan_of(generator, signature, parameters, False)
    # If a single gate fills the devices, only the number of gates counts.
    if not (generator.has_shallow_form and small.batch_sizes) or seconds([2]) >= seconds([1, 1]):
        return small
    shallow = plan_of(generator, signature, parameters, True)
    return min(small, shallow, key=lambda plan: seconds(plan.batch_sizes))
