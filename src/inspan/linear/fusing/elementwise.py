"""Recognises an activation or a gate by what it computes, whatever its name or class.

`learn` interprets a function on sample values, and compares the results with those of the kernels'
activations. The verdict holds as long as the attributes that were read keep their values, which
`verdicts.py` checks on every call.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from inspan.linear.activations import ACTIVATIONS
from inspan.linear.dataflow.syntax import UnreadableError
from inspan.linear.fusing.interpreter import Interpreter, OpaqueError
from inspan.linear.fusing.samples import agree, is_like, outside_users_modes, pairs, samples
from inspan.linear.fusing.verdicts import Gate, Kind, remember

_Call = Callable[..., Any]
_FAILURES = OpaqueError, UnreadableError, TypeError, RuntimeError, ArithmeticError


def learn(function: Any, owner: Any, owner_is_last: bool = False, arguments: int = 1) -> Kind:
    """Studies a call for both training and evaluation. Returns what it computes in evaluation."""
    kind = None
    for training in True, False:
        interpreter = Interpreter(training)
        call = partial(interpreter.start, function, owner, owner_is_last)
        if kind := _classify(call, arguments):
            remember(function, tuple(interpreter.guards.values()), kind)
    return kind


def _classify(call: _Call, arguments: int) -> Kind:
    with outside_users_modes():
        if arguments == 1:
            with suppress(*_FAILURES):
                if kind := _activation_of(call):
                    return kind
        with suppress(*_FAILURES):
            return next(_gates_of(call, arguments), None)
    return None


def _activation_of(call: _Call) -> Kind:
    z = samples()
    y, narrow = call(x := z.clone()), call(narrow_x := z.bfloat16())
    if y is x and narrow is narrow_x and not x._version:
        return "identity"
    if not (is_like(y, z) and is_like(narrow, narrow_x)):
        return None
    known: dict[Kind, Tensor] = {k: f.apply(z) for k, f in ACTIVATIONS.items() if k}
    known["square"] = z * z
    return next((kind for kind in known if agree(y, known[kind], z)), None)


def _gates_of(call: _Call, arguments: int) -> Iterator[Gate]:
    """The two operands are the call's arguments, or the halves of its only one."""

    def result(*operands: Tensor) -> Any:
        return call(*map(torch.clone, operands)) if arguments == 2 else call(torch.cat(operands, 1))

    operands = pairs()
    narrow = [each.bfloat16() for each in operands]
    if is_like(y := result(*operands), operands[0]) and is_like(result(*narrow), narrow[0]):
        for activation in filter(None, ACTIVATIONS):
            for index in 0, 1:
                gate, up = operands[index], operands[1 - index]
                if agree(y, ACTIVATIONS[activation].apply(gate) * up, gate * up):
                    yield Gate(activation, index, arguments)
