"""Interprets a function's syntax tree on sample tensors, and notes the attributes that it reads.

None of the user's code runs. Only torch's elementwise operations are allowed, and cutting the last
axis in two, so what holds for the samples holds for a tensor of any shape.
"""

import ast
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import Function, FunctionMeta
from torch.nn import functional

from inspan.linear.dataflow.effects import is_harmless
from inspan.linear.dataflow.operators import OPERATORS
from inspan.linear.dataflow.splits import split_of
from inspan.linear.dataflow.syntax import cells_of, definition_of, parameters_of
from inspan.linear.fusing.callees import call_partial, function_of
from inspan.linear.fusing.samples import agree, is_like, samples
from inspan.linear.fusing.verdicts import Guard

_Path = tuple[str, ...]

_NAMES = "add", "sub", "mul", "div", "neg", "pow", "square", "exp", "tanh", "erf", "sigmoid", "relu"
_DROPOUTS = functional.dropout, functional.dropout1d, functional.dropout2d
_CONSTANTS = bool, int, float, str, type(None), torch.dtype
_FIXED = ModuleType, FunctionType, FunctionMeta
_AUTOGRAD_APPLY = vars(Function)["apply"].__func__
_MAX_DEPTH = 8


class OpaqueError(Exception):
    """The code does something whose effect is not known."""


@dataclass
class Owned:
    """A module or a callable that is reached from the owner."""

    value: Any
    path: _Path


@dataclass(eq=False)
class _DtypeOf:
    """A tensor's dtype. It can be passed on, but a condition on it has no one answer."""

    tensor: Tensor


@dataclass(eq=False)
class _Middle:
    """Half of the last size of a tensor, which serves only to cut that tensor."""

    tensor: Any


class _Context:
    """A custom autograd function's `ctx`."""

    saved_tensors: tuple[Any, ...] = ()


class Interpreter:
    _METHODS = frozenset({*_NAMES, *(f"{name}_" for name in _NAMES), "float", "to", "type_as"})
    _PRIMITIVES = frozenset(
        {
            *(getattr(torch, name) for name in (*_NAMES, "relu_")),
            *(getattr(functional, name) for name in ("relu", "gelu", "silu", "sigmoid", "tanh")),
            *(torch.special.erf, torch.special.ndtr, torch.special.expit, math.sqrt, math.pow),
        }
    )

    def __init__(self, training: bool) -> None:
        self.guards: dict[tuple[int, _Path], Guard] = {}
        self._training = training
        self._depth = 0

    def start(self, function: Any, owner: Any, owner_is_last: bool, *given: Tensor) -> Any:
        if owner_is_last:
            return self._apply(function, [*given, Owned(owner, ())], {})
        return self._apply_bound(function, Owned(owner, ()), [*given], {})

    def _apply_bound(self, function: Any, owner: Owned, given: list[Any], named: Any) -> Any:
        if function is call_partial:
            fixed, keywords = owner.value.args, owner.value.keywords
            if not all(isinstance(each, _CONSTANTS) for each in (*fixed, *keywords.values())):
                raise OpaqueError
            self._guard((*owner.path, "args"), fixed)
            self._guard((*owner.path, "keywords"), dict(keywords))
            wrapped = Owned(owner.value.func, (*owner.path, "func"))
            return self._call_owned(wrapped, [*fixed, *given], keywords | named)
        return self._apply(function, given if owner.value is None else [owner, *given], named)

    def _apply_custom(self, kind: Any, given: list[Any], named: dict[str, Any]) -> Any:
        """A custom autograd function is its `forward`, if its `backward` is the derivative."""
        if named or len(given) != 1 or kind.setup_context is not Function.setup_context:
            raise OpaqueError
        z = samples().requires_grad_()
        # A backward pass may treat gradients of some signs or sizes in its own way.
        for gradient in torch.ones_like(z), -torch.ones_like(z), samples().roll(len(z) // 3):
            with torch.enable_grad():
                y = self._apply(kind.forward, [context := _Context(), z.clone()], {})
                (expected,) = torch.autograd.grad(y, z, gradient)
            found = self._apply(kind.backward, [context, gradient.clone()], {})
            if not (is_like(found, z) and agree(found, expected, gradient)):
                raise OpaqueError
        return self._apply(kind.forward, [_Context(), *given], {})

    def _apply(self, function: Any, given: list[Any], named: dict[str, Any]) -> Any:
        if function in self._PRIMITIVES:
            return self._compute(function, given, named)
        if not isinstance(function, FunctionType) or self._depth == _MAX_DEPTH:
            raise OpaqueError
        bound = inspect.signature(function, follow_wrapped=False).bind(*given, **named)
        bound.apply_defaults()
        values = bound.arguments
        if function in _DROPOUTS:
            if values["p"] and values["training"]:
                raise OpaqueError
            return values["input"]
        definition = definition_of(function)
        if not str(function.__module__).startswith("torch."):  # a notebook may reload it in place
            self._guard(("__code__",), function.__code__, root=function)
        self._depth += 1
        try:
            variables = {name: values.get(name) for name in parameters_of(definition)}
            return self._run(definition.body, Scope(function, variables))
        finally:
            self._depth -= 1

    def _run(self, body: Sequence[ast.stmt], scope: "Scope") -> Any:
        for index, statement in enumerate(body):
            match statement:
                case ast.Expr(ast.Constant()) | ast.Pass():
                    pass
                case ast.Assign([ast.Name(name)], value):
                    scope.variables[name] = self._evaluate(value, scope)
                case ast.Assign([ast.Tuple(targets)], value):
                    names = [each.id for each in targets if isinstance(each, ast.Name)]
                    items = self._evaluate(value, scope)
                    if type(items) is not tuple or not len(items) == len(names) == len(targets):
                        break
                    scope.variables.update(zip(names, items, strict=True))
                case ast.Expr(ast.Call(ast.Attribute(owner, "save_for_backward"), [value], [])):
                    context = self._evaluate(owner, scope)
                    if not isinstance(context, _Context) or context.saved_tensors:
                        break
                    context.saved_tensors = (self._evaluate(value, scope),)
                case ast.Return(ast.expr() as value):
                    return self._evaluate(value, scope)
                case ast.If(test, first, second):
                    rest = body[index + 1 :]
                    runs = (partial(self._run, [*branch, *rest]) for branch in (first, second))
                    return self._choose(test, scope, *runs)
                case _:
                    break
        raise OpaqueError

    def _choose(self, test: ast.expr, scope: "Scope", *branches: Callable[["Scope"], Any]) -> Any:
        """The value of the branch that is taken. If that is not known, both must agree."""
        if not is_harmless(test):
            raise OpaqueError
        try:
            is_true = _constant(self._evaluate(test, scope))
        except OpaqueError:
            tensors = [each for each in scope.variables.values() if isinstance(each, Tensor)]
            versions = [each._version for each in tensors]
            first, second = (branch(scope.copy()) for branch in branches)
            is_intact = versions == [each._version for each in tensors]
            if is_intact and first is second:
                return first
            is_alike = isinstance(first, Tensor) and is_like(second, first)
            if not (is_intact and is_alike and len(tensors) == 1):
                raise
            # The samples in 16 bits only show the result's dtype.
            if tensors[0].element_size() > 2 and not agree(first, second, tensors[0]):
                raise
            return first.clone()
        return branches[not is_true](scope)

    def _evaluate(self, node: ast.expr, scope: "Scope") -> Any:
        evaluate = partial(self._evaluate, scope=scope)
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._look_up(name, scope)
            case ast.Attribute(value, name):
                return self._attribute(evaluate(value), name)
            case ast.Tuple(items):
                return tuple(map(evaluate, items))
            case ast.Subscript(value, ast.Constant(int(index))):
                if type(found := evaluate(value)) is tuple and index < len(found):
                    return found[index]
            case ast.Subscript(value, ast.Tuple([ast.Constant(dots), ast.Slice(start, end, None)])):
                if dots is ... and (bound := start or end) and not (start and end):
                    whole, middle = evaluate(value), evaluate(bound)
                    if isinstance(middle, _Middle) and middle.tensor is whole:
                        return _halves(whole)[start is not None]
            case ast.BinOp(size, ast.FloorDiv(), ast.Constant(2)) if tensor := _width_in(size):
                return _Middle(evaluate(tensor))
            case ast.Call() if (split := split_of(node)) and split.method != "split":
                if [_constant(evaluate(each)) for each in (split.size, split.dim)] == [2, -1]:
                    return _halves(evaluate(split.whole))
            case ast.UnaryOp(ast.Not(), operand):
                return not _constant(evaluate(operand))
            case ast.UnaryOp(ast.USub(), operand):
                return self._compute(operator.neg, [evaluate(operand)], {})
            case ast.BinOp(left, kind, right) if type(kind) in OPERATORS:
                return self._compute(OPERATORS[type(kind)], [evaluate(left), evaluate(right)], {})
            case ast.Compare(left, [kind], [right]) if type(kind) in OPERATORS:
                return OPERATORS[type(kind)](*(_constant(evaluate(each)) for each in (left, right)))
            case ast.BoolOp(kind, operands):
                for operand in operands:
                    if bool(result := _constant(evaluate(operand))) == isinstance(kind, ast.Or):
                        break
                return result
            case ast.IfExp(test, first, second):
                return self._choose(
                    test, scope, *(partial(self._evaluate, b) for b in (first, second))
                )
            case ast.Call(callee, arguments, keywords) if all(each.arg for each in keywords):
                function, given = evaluate(callee), [*map(evaluate, arguments)]
                named = {str(each.arg): evaluate(each.value) for each in keywords}
                if isinstance(function, Owned):
                    return self._call_owned(function, given, named)
                if isinstance(getattr(function, "__self__", None), Tensor):
                    return self._compute(function, given, named)
                if getattr(function, "__func__", None) is _AUTOGRAD_APPLY:
                    return self._apply_custom(function.__self__, given, named)
                return self._apply(function, given, named)
        raise OpaqueError

    def _call_owned(self, callee: Owned, given: list[Any], named: dict[str, Any]) -> Any:
        function, owner = function_of(callee.value)
        self._guard(callee.path, function, is_callee=True)
        path = (*callee.path, "__self__") if isinstance(callee.value, MethodType) else callee.path
        return self._apply_bound(function, Owned(owner, path), given, named)

    def _attribute(self, value: Any, name: str) -> Any:
        if isinstance(value, Tensor) and (name == "dtype" or name in self._METHODS):
            return _DtypeOf(value) if name == "dtype" else getattr(value, name)
        if isinstance(value, ModuleType):
            return self._global(vars(value), name)
        if isinstance(value, _Context) and name == "saved_tensors":
            return value.saved_tensors
        if isinstance(value, FunctionMeta) and name == "apply":
            return getattr(value, name)
        if not isinstance(value, Owned) or not isinstance(value.value, nn.Module):
            raise OpaqueError
        module, path = value.value, (*value.path, name)
        if isinstance(getattr(type(module), name, None), property) or not hasattr(module, name):
            raise OpaqueError
        found = self._training if name == "training" else getattr(module, name)
        if isinstance(found, _CONSTANTS):
            self._guard(path, found)
            return found
        return Owned(found, path)

    def _compute(self, function: Callable[..., Any], given: list[Any], named: Any) -> Any:
        def plain(value: Any) -> Any:
            if isinstance(value, _DtypeOf):
                return value.tensor.dtype
            return value if isinstance(value, Tensor) else _constant(value)

        # A string for `to` names a device.
        if function.__name__ == "to" and any(
            isinstance(v, str | int) for v in (*given, *named.values())
        ):
            raise OpaqueError
        return function(*map(plain, given), **{name: plain(value) for name, value in named.items()})

    def _guard(self, path: _Path, expected: Any, is_callee: bool = False, root: Any = None) -> None:
        self.guards[id(root), path] = Guard(root, path, is_callee, expected)

    def _global(self, root: Any, name: str) -> Any:
        """A value of a namespace or a closure's cell. Modules and functions are taken as fixed."""
        with suppress(KeyError, ValueError):
            value = root[name] if isinstance(root, dict) else root.cell_contents
            if isinstance(value, _CONSTANTS):
                if root is not vars(math) and root is not vars(torch):
                    self._guard((name,), value, root=root)
                return value
            if isinstance(value, _FIXED) or any(value is p for p in self._PRIMITIVES):
                return value
        raise OpaqueError

    def _look_up(self, name: str, scope: "Scope") -> Any:
        if name in scope.variables:
            return scope.variables[name]
        if name in scope.function.__code__.co_varnames:
            raise OpaqueError
        if cell := cells_of(scope.function).get(name):
            return self._global(cell, "cell_contents")
        return self._global(scope.function.__globals__, name)


@dataclass
class Scope:
    function: FunctionType
    variables: dict[str, Any]

    def copy(self) -> "Scope":
        return Scope(self.function, dict(self.variables))


def _constant(value: Any) -> Any:
    if not isinstance(value, _CONSTANTS):
        raise OpaqueError
    return value


def _width_in(node: ast.expr) -> ast.expr | None:
    """`x`, in `x.shape[-1]` or `x.size(-1)`."""
    match node:
        case ast.Subscript(ast.Attribute(x, "shape"), axis) | ast.Call(
            ast.Attribute(x, "size"), [axis], []
        ) if ast.unparse(axis) == "-1":
            return x
    return None


def _halves(whole: Any) -> tuple[Tensor, Tensor]:
    """Only the samples of a gate can be cut. They have one column for each half."""
    if not isinstance(whole, Tensor) or whole.shape[1:] != (2,):
        raise OpaqueError
    return whole[:, :1], whole[:, 1:]
