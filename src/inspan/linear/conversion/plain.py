"""Which classes of other libraries compute `x @ weight.mT + bias` and nothing else."""

import ast
from collections.abc import Sequence
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from inspan.linear.bare import is_patched
from inspan.linear.dataflow.syntax import UnreadableError, definition_of, parameters_of

# Comparing with this takes less host time than `is_patched`.
TORCHS_FORWARD = None if is_patched(nn.Linear) else nn.Linear.forward
# The subclasses of `nn.Linear` that were found to be plain, with the `forward` that they had.
SUBCLASSES: dict[type, Any] = {}

# Any other method or property might change how the weight is held, or what a call does.
_HARMLESS_METHODS = {"__init__", "forward", "reset_parameters", "extra_repr", "__repr__"}
_TRANSPOSED, _PRODUCT, _AFFINE = "weight.T", "x @ weight.T", "x @ weight.T + bias"


def is_conv1d(kind: type) -> bool:
    """It is matched by name, so that Inspan need not import transformers."""
    return kind.__name__ == "Conv1D" and kind.__module__ == "transformers.pytorch_utils"


def is_plain_subclass(kind: Any) -> bool:
    """Whether it differs from `nn.Linear` only in its initialisation or its spelling."""
    if not issubclass(kind, nn.Linear) or hasattr(kind, "_exact_class"):
        return False
    if kind not in SUBCLASSES:
        added = [base for base in kind.__mro__ if base not in nn.Linear.__mro__]
        forward = kind.forward
        is_alike = added and all(map(_adds_no_behaviour, added)) and type(forward) is FunctionType
        if is_alike and (forward is TORCHS_FORWARD or _is_affine(forward)):
            SUBCLASSES[kind] = forward
    return kind in SUBCLASSES


def has_other_forward(kind: Any) -> bool:
    """Whether a plain layer's class has been given another `forward`."""
    forward = kind.forward
    if forward is TORCHS_FORWARD:
        return False
    return forward is not SUBCLASSES[kind] if kind in SUBCLASSES else is_patched(kind)


def _adds_no_behaviour(kind: type) -> bool:
    # Torch's own subclasses mark layers that are not called, such as attention's `out_proj`.
    if kind.__module__.startswith("torch."):
        return False
    members = vars(kind).items()
    methods = {name for name, each in members if callable(each) or hasattr(each, "__get__")}
    return methods <= _HARMLESS_METHODS


@cache
def _is_affine(forward: FunctionType) -> bool:
    """Evaluates its syntax tree on symbols, for a layer with a bias and for one without."""
    try:
        definition = definition_of(forward)
        owner, x = parameters_of(definition)
    except (UnreadableError, ValueError):
        return False
    for bias, expected in ("bias", _AFFINE), (None, _PRODUCT):
        symbols = _Symbols(forward, {owner: "self", x: "x"}, bias)
        try:
            if symbols.run(definition.body) != expected:
                return False
        except _UnknownError:
            return False
    return True


class _UnknownError(Exception):
    """The code does something that is no step of an affine map."""


class _Symbols:
    """A tensor is a string that says what it is."""

    def __init__(self, function: FunctionType, variables: dict[str, Any], bias: str | None) -> None:
        self._function, self._variables, self._bias = function, variables, bias

    def run(self, body: Sequence[ast.stmt]) -> Any:
        for index, statement in enumerate(body):
            match statement:
                case ast.Expr(ast.Constant()):
                    pass
                case ast.Assign([ast.Name(name)], value):
                    self._variables[name] = self._evaluate(value)
                case ast.If(test, first, second):
                    return self.run([*(first if self._holds(test) else second), *body[index + 1 :]])
                case ast.Return(ast.expr() as value):
                    return self._evaluate(value)
                case _:
                    break
        raise _UnknownError

    def _holds(self, test: ast.expr) -> bool:
        match test:
            case ast.Compare(value, [ast.Is() | ast.IsNot() as kind], [ast.Constant(None)]):
                return (self._evaluate(value) is None) == isinstance(kind, ast.Is)
        raise _UnknownError

    def _evaluate(self, node: ast.expr) -> Any:
        code = self._function.__code__
        match node:
            case ast.Name(name) if name in self._variables:
                return self._variables[name]
            case ast.Name(name) if name not in (*code.co_varnames, *code.co_freevars):
                if isinstance(found := self._function.__globals__.get(name), ModuleType):
                    return found
            case ast.IfExp(test, first, second):
                return self._evaluate(first if self._holds(test) else second)
            case ast.Attribute(value, name):
                return self._attribute(self._evaluate(value), name)
            case ast.BinOp(left, ast.MatMult() | ast.Add() as kind, right):
                function = torch.add if isinstance(kind, ast.Add) else torch.matmul
                return _result(function, self._evaluate(left), self._evaluate(right))
            case ast.Call(callee, arguments, []):
                return _result(self._evaluate(callee), *map(self._evaluate, arguments))
        raise _UnknownError

    def _attribute(self, value: Any, name: str) -> Any:
        if isinstance(value, ModuleType):
            found = vars(value).get(name)
            if isinstance(found, ModuleType) or found is functional.linear or found is torch.matmul:
                return found
        match value, name:
            case "self", "weight" | "bias":
                return "weight" if name == "weight" else self._bias
            case "weight", "T" | "mT" | "t":
                return "weight.t" if name == "t" else _TRANSPOSED
        raise _UnknownError


def _result(function: Any, *operands: Any) -> str:
    results = {
        ("weight.t",): _TRANSPOSED,
        (torch.matmul, "x", _TRANSPOSED): _PRODUCT,
        (torch.add, _PRODUCT, "bias"): _AFFINE,
        (torch.add, "bias", _PRODUCT): _AFFINE,
        (functional.linear, "x", "weight"): _PRODUCT,
        (functional.linear, "x", "weight", None): _PRODUCT,
        (functional.linear, "x", "weight", "bias"): _AFFINE,
    }
    if (function, *operands) not in results:
        raise _UnknownError
    return results[function, *operands]
