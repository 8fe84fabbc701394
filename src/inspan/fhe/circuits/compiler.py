"""From a function on words to a plan, for what is known of its operands."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import lru_cache, partial
from typing import Protocol
from weakref import WeakKeyDictionary, proxy

from inspan.fhe.circuits.bristol import Listing
from inspan.fhe.circuits.fusion import fuse
from inspan.fhe.circuits.netlist import Netlist, Word
from inspan.fhe.circuits.plan import Plan, schedule
from inspan.fhe.parameters import Parameters


class Bit(IntEnum):
    """What is known of an operand's bit. Only the last two are inputs of the plan."""

    FALSE = 0
    TRUE = 1
    PUBLIC = 2  # plain, but not the same throughout the batch
    SECRET = 3


Signature = tuple[bytes, ...]  # for each operand, a `Bit` for each of its bits


class Design(Protocol):
    """A circuit before its operands are known. Equal designs share their plans."""

    @property
    def has_shallow_form(self) -> bool: ...

    def build(self, netlist: Netlist, operands: Sequence[Word], shallow: bool) -> Word:
        """All output bits. `shallow` asks for few levels in place of few gates."""

    def __hash__(self) -> int: ...


# A file's plans can be large, so only a few are kept, and they go with it.
_of_listings: WeakKeyDictionary[Listing, Callable[..., Plan]] = WeakKeyDictionary()


def plan_of(design: Design, signature: Signature, parameters: Parameters, shallow: bool) -> Plan:
    if not isinstance(design, Listing):
        return _of_operations(design, signature, parameters, shallow)
    if design not in _of_listings:
        _of_listings[design] = lru_cache(maxsize=4)(partial(_new_plan, proxy(design)))
    return _of_listings[design](signature, parameters, shallow)


def _new_plan(design: Design, signature: Signature, parameters: Parameters, shallow: bool) -> Plan:
    netlist = Netlist()
    operands = [
        [bit if bit < Bit.PUBLIC else netlist.input(bit == Bit.PUBLIC) for bit in bits]
        for bits in signature
    ]
    inputs = [literal for word in operands for literal in word if literal >> 1]
    return schedule(fuse(netlist, design.build(netlist, operands, shallow), parameters), inputs)


_of_operations = lru_cache(maxsize=128)(_new_plan)


def quickest_plan(
    design: Design, signature: Signature, parameters: Parameters, seconds: Callable[[int], float]
) -> Plan:
    """`seconds` is how long a level of so many gates would take, for the whole batch."""
    small = plan_of(design, signature, parameters, False)
    # If a single gate fills the devices, only the number of gates counts.
    if not (design.has_shallow_form and small.batch_sizes) or seconds(2) >= 2 * seconds(1):
        return small
    shallow = plan_of(design, signature, parameters, True)
    return min(small, shallow, key=lambda plan: sum(map(seconds, plan.batch_sizes)))
