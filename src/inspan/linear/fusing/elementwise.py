"""Recognises an activation by what it computes, whatever its name or class.

`learn` interprets a function's syntax tree on sample values. None of the user's code runs, and only
torch's elementwise operations are allowed. The verdict holds as long as the attributes that were
read keep their values, which `verdicts.py` checks on every call.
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
from torch.utils._python_dispatch import _disable_current_modes

from inspan.linear.activations import ACTIVATIONS
from inspan.linear.dataflow.effects import is_harmless
from inspan.linear.dataflow.operators import OPERATORS
from inspan.linear.dataflow.syntax import UnreadableError, cells_of, definition_of, parameters_of
from inspan.linear.fusing.callees import call_partial, function_of
from inspan.linear.fusing.verdicts import Guard, Kind, remember

_Path = tuple[str, ...]

_NAMES = "add", "sub", "mul", "div", "neg", "pow", "square", "exp", "tanh", "erf", "sigmoid", "relu"
_METHODS = {*_NAMES, *(f"{name}_" for name in _NAMES), "float", "to", "type_as"}
_PRIMITIVES = {
    *(getattr(torch, name) for name in (*_NAMES, "relu_")),
    *(getattr(functional, name) for name in ("relu", "gelu", "silu", "sigmoid", "tanh")),
    *(torch.special.erf, torch.special.ndtr, torch.special.expit, math.sqrt, math.pow),
}
_DROPOUTS = functional.dropout, functional.dropout1d, functional.dropout2d
_CONSTANTS = bool, int, float, str, type(None), torch.dtype
_FIXED = ModuleType, FunctionType, FunctionMeta
_AUTOGRAD_APPLY = vars(Function)["apply"].__func__
_TOLERANCE = 1e-6  # of the input's size; the two GELUs differ by 200 times as much
_MAX_DEPTH = 8


def learn(function: Any, owner: Any, owner_is_last: bool = False) -> Kind:
    """Studies a call for both training and evaluation. Returns what it computes in evaluation."""
    kind = None
    for training in True, False:
        interpreter = _Interpreter(training)
        call = partial(interpreter.start, function, owner, owner_is_last)
        if kind := _classify(call):
            remember(function, tuple(interpreter.guards.values()), kind)
    return kind


def _classify(call: Callable[[Tensor], Any]) -> Kind:
    # The user's modes, such as a default device or a tracer, are not meant for these samples.
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode(False):
        z = _samples()
        with suppress(_OpaqueError, UnreadableError, TypeError, RuntimeError, ArithmeticError):
            y, narrow = call(x := z.clone()), call(narrow_x := z.bfloat16())
            if y is x and narrow is narrow_x and not x._version:
                return "identity"
            if _is_like(y, z) and _is_like(narrow, narrow_x):
                known: dict[Kind, Tensor] = {k: f.apply(z) for k, f in ACTIVATIONS.items() if k}
                known["square"] = z * z
                return next((kind for kind in known if _agree(y, known[kind], z)), None)
    return None


def _samples() -> Tensor:
    sizes = torch.cat([torch.linspace(0, 8, 257), torch.logspace(-6, 9, 91)]).double()
    return torch.cat([-sizes, sizes])


def _is_like(y: Any, z: Tensor) -> bool:
    return isinstance(y, Tensor) and (y.shape, y.dtype) == (z.shape, z.dtype)


def _agree(y: Tensor, expected: Tensor, z: Tensor) -> bool:
    return bool(((y - expected).abs() <= _TOLERANCE * z.abs().maximum(expected.abs())).all())


class _OpaqueError(Exception):
    """The code does something whose effect is not known."""


@dataclass
class _Owned:
    """A module or a callable that is reached from the owner."""

    value: Any
    path: _Path


@dataclass(eq=False)
class _DtypeOf:
    """A tensor's dtype. It can be passed on, but a condition on it has no one answer."""

    tensor: Tensor


class _Context:
    """A custom autograd function's `ctx`."""

    saved_tensors: tuple[Any, ...] = ()


class _Interpreter:
    def __init__(self, training: bool) -> None:
        self.guards: dict[tuple[int, _Path], Guard] = {}
        self._training = training
        self._depth = 0

    def start(self, function: Any, owner: Any, owner_is_last: bool, x: Tensor) -> Any:
        if owner_is_last:
            return self._apply(function, [x, _Owned(owner, ())], {})
        return self._apply_bound(function, _Owned(owner, ()), [x], {})

    def _apply_bound(self, function: Any, owner: _Owned, given: list[Any], named: Any) -> Any:
        if function is call_partial:
            fixed, keywords = owner.value.args, owner.value.keywords
            if not all(isinstance(each, _CONSTANTS) for each in (*fixed, *keywords.values())):
                raise _OpaqueError
            self._guard((*owner.path, "args"), fixed)
            self._guard((*owner.path, "keywords"), dict(keywords))
            wrapped = _Owned(owner.value.func, (*owner.path, "func"))
            return self._call_owned(wrapped, [*fixed, *given], keywords | named)
        if function is _AUTOGRAD_APPLY:
            for name in "forward", "backward":
                self._guard((*owner.path, name), getattr(owner.value, name), is_callee=True)
            return self._apply_custom(owner.value, given, named)
        return self._apply(function, given if owner.value is None else [owner, *given], named)

    def _apply_custom(self, kind: Any, given: list[Any], named: dict[str, Any]) -> Any:
        """A custom autograd function is its `forward`, if its `backward` is the derivative."""
        if named or len(given) != 1 or kind.setup_context is not Function.setup_context:
            raise _OpaqueError
        z = _samples().requires_grad_()
        # A backward pass may treat gradients of some signs or sizes in its own way.
        for gradient in torch.ones_like(z), -torch.ones_like(z), _samples().roll(len(z) // 3):
            with torch.enable_grad():
                y = self._apply(kind.forward, [context := _Context(), z.clone()], {})
                (expected,) = torch.autograd.grad(y, z, gradient)
            found = self._apply(kind.backward, [context, gradient.clone()], {})
            if not (_is_like(found, z) and _agree(found, expected, gradient)):
                raise _OpaqueError
        return self._apply(kind.forward, [_Context(), *given], {})

    def _apply(self, function: Any, given: list[Any], named: dict[str, Any]) -> Any:
        if function in _PRIMITIVES:
            return _compute(function, given, named)
        if not isinstance(function, FunctionType) or self._depth == _MAX_DEPTH:
            raise _OpaqueError
        bound = inspect.signature(function, follow_wrapped=False).bind(*given, **named)
        bound.apply_defaults()
        values = bound.arguments
        if function in _DROPOUTS:
            if values["p"] and values["training"]:
                raise _OpaqueError
            return values["input"]
        definition = definition_of(function)
        if not str(function.__module__).startswith("torch."):  # a notebook may reload it in place
            self._guard(("__code__",), function.__code__, root=function)
        self._depth += 1
        try:
            variables = {name: values.get(name) for name in parameters_of(definition)}
            return self._run(definition.body, _Scope(function, variables))
        finally:
            self._depth -= 1

    def _run(self, body: Sequence[ast.stmt], scope: "_Scope") -> Any:
        for index, statement in enumerate(body):
            match statement:
                case ast.Expr(ast.Constant()) | ast.Pass():
                    pass
                case ast.Assign([ast.Name(name)], value):
                    scope.variables[name] = self._evaluate(value, scope)
                case ast.Assign([ast.Tuple([ast.Name(name)])], value):
                    scope.variables[name] = _only_item(self._evaluate(value, scope))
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
        raise _OpaqueError

    def _choose(self, test: ast.expr, scope: "_Scope", *branches: Callable[["_Scope"], Any]) -> Any:
        """The value of the branch that is taken. If that is not known, both must agree."""
        if not is_harmless(test):
            raise _OpaqueError
        try:
            is_true = _constant(self._evaluate(test, scope))
        except _OpaqueError:
            tensors = [each for each in scope.variables.values() if isinstance(each, Tensor)]
            versions = [each._version for each in tensors]
            first, second = (branch(scope.copy()) for branch in branches)
            is_intact = versions == [each._version for each in tensors]
            if is_intact and first is second:
                return first
            is_alike = isinstance(first, Tensor) and _is_like(second, first)
            if not (is_intact and is_alike and len(tensors) == 1):
                raise
            # The samples in 16 bits only show the result's dtype.
            if tensors[0].element_size() > 2 and not _agree(first, second, tensors[0]):
                raise
            return first.clone()
        return branches[not is_true](scope)

    def _evaluate(self, node: ast.expr, scope: "_Scope") -> Any:
        evaluate = partial(self._evaluate, scope=scope)
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._look_up(name, scope)
            case ast.Attribute(value, name):
                return self._attribute(evaluate(value), name)
            case ast.Subscript(value, ast.Constant(0)):
                return _only_item(evaluate(value))
            case ast.UnaryOp(ast.Not(), operand):
                return not _constant(evaluate(operand))
            case ast.UnaryOp(ast.USub(), operand):
                return _compute(operator.neg, [evaluate(operand)], {})
            case ast.BinOp(left, kind, right) if type(kind) in OPERATORS:
                return _compute(OPERATORS[type(kind)], [evaluate(left), evaluate(right)], {})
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
                if isinstance(function, _Owned):
                    return self._call_owned(function, given, named)
                if isinstance(getattr(function, "__self__", None), Tensor):
                    return _compute(function, given, named)
                if getattr(function, "__func__", None) is _AUTOGRAD_APPLY:
                    return self._apply_custom(function.__self__, given, named)
                return self._apply(function, given, named)
        raise _OpaqueError

    def _call_owned(self, callee: _Owned, given: list[Any], named: dict[str, Any]) -> Any:
        function, owner = function_of(callee.value)
        self._guard(callee.path, function, is_callee=True)
        path = (*callee.path, "__self__") if isinstance(callee.value, MethodType) else callee.path
        return self._apply_bound(function, _Owned(owner, path), given, named)

    def _attribute(self, value: Any, name: str) -> Any:
        if isinstance(value, Tensor) and (name == "dtype" or name in _METHODS):
            return _DtypeOf(value) if name == "dtype" else getattr(value, name)
        if isinstance(value, ModuleType):
            return self._global(vars(value), name)
        if isinstance(value, _Context) and name == "saved_tensors":
            return value.saved_tensors
        if isinstance(value, FunctionMeta) and name == "apply":
            return getattr(value, name)
        if not isinstance(value, _Owned) or not isinstance(value.value, nn.Module):
            raise _OpaqueError
        module, path = value.value, (*value.path, name)
        if isinstance(getattr(type(module), name, None), property) or not hasattr(module, name):
            raise _OpaqueError
        found = self._training if name == "training" else getattr(module, name)
        if isinstance(found, _CONSTANTS):
            self._guard(path, found)
            return found
        return _Owned(found, path)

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
            if isinstance(value, _FIXED) or any(value is p for p in _PRIMITIVES):
                return value
        raise _OpaqueError

    def _look_up(self, name: str, scope: "_Scope") -> Any:
        if name in scope.variables:
            return scope.variables[name]
        if name in scope.function.__code__.co_varnames:
            raise _OpaqueError
        if cell := cells_of(scope.function).get(name):
            return self._global(cell, "cell_contents")
        return self._global(scope.function.__globals__, name)


@dataclass
class _Scope:
    function: FunctionType
    variables: dict[str, Any]

    def copy(self) -> "_Scope":
        return _Scope(self.function, dict(self.variables))


def _constant(value: Any) -> Any:
    if not isinstance(value, _CONSTANTS):
        raise _OpaqueError
    return value


def _only_item(value: Any) -> Any:
    if type(value) is not tuple or len(value) != 1:
        raise _OpaqueError
    return value[0]


def _compute(function: Callable[..., Any], given: list[Any], named: dict[str, Any]) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, _DtypeOf):
            return value.tensor.dtype
        return value if isinstance(value, Tensor) else _constant(value)

    # A string for `to` names a device.
    if function.__name__ == "to" and any(
        isinstance(v, str | int) for v in (*given, *named.values())
    ):
        raise _OpaqueError
    return function(*map(plain, given), **{name: plain(value) for name, value in named.items()})
