"""What callables were found to compute, and the checks that keep those verdicts true."""

import dis
from types import FunctionType
from typing import Any, Literal, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling

from inspan.linear.activations import Activation
from inspan.linear.fusing.callees import function_of

_MISSING = object()
_STORES = "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "STORE_DEREF"


class Gate(NamedTuple):
    """The activation of one operand, times the other."""

    activation: Activation
    operand: int  # the one that is activated
    arguments: int  # with only one, its halves are the operands


class Norm(NamedTuple):
    """x / sqrt(mean(x²) + epsilon) over the last axis, times a weight or one more than it."""

    weight: str | None  # the attribute that holds it
    adds_one: bool
    epsilon: float


Kind = Activation | Literal["identity", "square"] | Gate | Norm


class Guard(NamedTuple):
    root: Any  # a namespace, a cell or a function; None for the callable's owner
    path: tuple[str, ...]  # of attributes
    is_callee: bool
    expected: Any


NORM_CLASSES: dict[Any, Any] = {}  # For a fused norm's `forward`, the class that it stands for.

_verdicts: dict[Any, list[tuple[tuple[Guard, ...], Kind]]] = {}
_pure: dict[Any, bool] = {}


def remember(function: Any, guards: tuple[Guard, ...], kind: Kind) -> None:
    def keys(each: tuple[Guard, ...]) -> list[Any]:
        return [(id(guard.root), *guard[1:]) for guard in each]

    known = _verdicts.setdefault(function, [])
    if all(keys(guards) != keys(others) for others, _ in known):
        known.append((guards, kind))


def recognise(function: Any, owner: Any) -> Kind:
    """What this call is known to compute, or None."""
    for guards, kind in _verdicts.get(function, ()):
        for root, path, is_callee, expected in guards:
            if root is None and len(path) == 1:
                value = getattr(owner, path[0], _MISSING)
            elif isinstance(root, dict):
                value = root.get(path[0], _MISSING)
            elif root is not None and path[0] == "__code__" and is_dynamo_compiling():
                continue
            else:
                value = owner if root is None else root
                for name in path:
                    value = getattr(value, name, _MISSING)
            if is_callee:
                value = function_of(value)[0]
            if value is not expected and (type(value) is not type(expected) or value != expected):
                break
        else:
            return kind
    return None


def learn_purity(callee: Any) -> None:
    function = _code_of(callee)
    if isinstance(function, FunctionType):
        steps = list(dis.get_instructions(function))
        _pure[function] = not (
            any(name.endswith("_") for name in function.__code__.co_names)
            or any(step.opname in _STORES for step in steps)
            or any(step.opname == "BINARY_OP" and step.argrepr.endswith("=") for step in steps)
        )


def is_pure(callee: Any) -> bool:
    """Whether it is a module such as a norm, which holds no layer and writes to nothing."""
    is_leaf = isinstance(callee, nn.Module) and not callee._modules
    return is_leaf and _pure.get(_code_of(callee), False)


def _code_of(callee: Any) -> Any:
    function = function_of(callee)[0]
    return NORM_CLASSES[function].forward if function in NORM_CLASSES else function
