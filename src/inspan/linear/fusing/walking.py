"""Interprets rewritten methods on real modules and unknown tensors.

Only the operations of the flow are carried out. The model is taken to be in evaluation mode, and
where a condition is not known, both branches are followed.
"""

import ast
import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

from torch import nn

from inspan.linear.dataflow import expressions
from inspan.linear.dataflow.liveness import stores_in
from inspan.linear.dataflow.operators import OPERATORS
from inspan.linear.dataflow.syntax import parameters_of
from inspan.linear.fusing.deferred import Chunk, Deferred, Packed
from inspan.linear.fusing.flow import Flow, kept
from inspan.linear.fusing.methods import Form

Frame = tuple[nn.Module, str]
_Variables = dict[str, Any]
_CONSTANTS = bool, int, float, str, type(None)
_CONTAINERS = nn.ModuleList, nn.Sequential
_BUILTINS: _Variables = {"len": len, "range": range, "enumerate": enumerate, "zip": zip}
_MAX_ITERATIONS = 1024
_NOT_REWRITTEN = (
    *(ast.Lambda, ast.IfExp, ast.BoolOp, ast.Dict),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)


class Unknown:
    """A tensor, or any other value that only a real call has."""


class _Route(list[Any]):
    """What `Flow.route` gives. The user's own lists must not be changed."""


@dataclass
class Follower:
    """Follows a callee's method in place of calling it."""

    walker: "Walker"
    form: Form
    name: str

    def __call__(self, module: nn.Module, *arguments: Any) -> Any:
        return self.walker.call(self.form, self.name, module, *arguments)


class Walker:
    def __init__(self, flow: Flow) -> None:
        self.stack: list[Frame] = []
        self.followed: set[Frame] = set()
        self.trails: dict[int, set[Frame]] = defaultdict(set)  # by the id of a `Projection`
        self.called: set[nn.Module] = set()
        self.reason: str | None = None  # why the current statement computes a deferred value
        self._weak_flow = weakref.ref(flow)  # a cycle would keep the model alive

    @property
    def _flow(self) -> Any:
        return self._weak_flow()

    def call(self, form: Form, name: str, module: nn.Module, *arguments: Any) -> Any:
        names = parameters_of(form.definition)
        variables = (
            _BUILTINS
            | _functions_of(form.function)
            | form.formulas
            | {expressions.FLOW: self._flow}
        )
        variables |= {each: Unknown() for each in names}
        variables |= zip(names, (module, *arguments[:1]), strict=False)
        results: list[Any] = []
        self.followed.add((module, name))
        self.stack.append((module, name))
        self._block(form, form.definition.body, variables, results)
        result = self._merged(results)
        self._visit(result)
        self.stack.pop()
        return result

    def _block(
        self, form: Form, body: Sequence[ast.stmt], variables: _Variables, results: list[Any]
    ) -> bool:
        """Returns whether the block may reach its end."""
        run = partial(self._block, form, results=results)
        for statement in body:
            self.reason = form.reasons.get(statement)
            match statement:
                case ast.Assign([target], value):
                    _bind(target, self._evaluate(value, variables), variables)
                case ast.AugAssign(target, _, value):
                    self._evaluate(value, variables)
                    _bind(target, Unknown(), variables)
                case ast.Return(ast.expr() as value):
                    results.append(self._evaluate(value, variables))
                    return False
                case ast.Return() | ast.Raise():
                    return False
                case ast.If(test, first, second):
                    known = self._evaluate(test, variables)
                    taken = [first if known else second] if is_known(known) else [first, second]
                    copies = [_fork(variables) for _ in taken] if len(taken) > 1 else [variables]
                    ends = [v for b, v in zip(taken, copies, strict=True) if run(b, v)]
                    if not ends:
                        return False
                    for name in {name for end in ends for name in end} if len(taken) > 1 else ():
                        variables[name] = self._merged([e[name] for e in ends if name in e])
                case ast.For(target, items, loop):
                    for item in _items_of(self._evaluate(items, variables), self.stack[-1][0]):
                        _bind(target, item, variables)
                        run(loop, variables)
                case ast.While(body=inner) | ast.With(body=inner):
                    run(inner, variables)
                case _:
                    variables |= {name: Unknown() for name in stores_in(statement)}
        return True

    def _merged(self, values: Sequence[Any]) -> Any:
        """One value for those of several branches. All deferred ones but the first are computed."""
        lazy = [value for value in values if isinstance(value, Deferred | Chunk | Packed)]
        for value in lazy[1:]:
            if _recipe(value) != _recipe(lazy[0]):  # or it is the same, from before the branches
                self._flow.real(value)
        if lazy:
            return lazy[0]
        return values[0] if values and all(each is values[0] for each in values) else Unknown()

    def _evaluate(self, node: ast.AST, variables: _Variables) -> Any:
        evaluate = partial(self._evaluate, variables=variables)
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return variables[name] if name in variables else Unknown()
            case ast.NamedExpr(ast.Name(name), value):
                variables[name] = evaluate(value)
                return variables[name]
            case ast.Attribute(value, name):
                return self._attribute(evaluate(value), name)
            case ast.Call(callee, arguments, keywords):
                function, given = evaluate(callee), [*map(evaluate, arguments)]
                for keyword in keywords:
                    evaluate(keyword.value)
                return self._result_of(function, given)
            case ast.IfExp(ast.Compare(ast.Name(name)), alone, sibling) if "_inspan_group" in name:
                return evaluate(alone if variables[name] is None else sibling)
            case _ if isinstance(node, _NOT_REWRITTEN):
                return Unknown()
            case ast.Tuple(items) | ast.List(items):
                values = tuple(map(evaluate, items))
                return Unknown() if any(isinstance(i, ast.Starred) for i in items) else values
        parts = [
            evaluate(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)
        ]
        with suppress(LookupError, TypeError, ArithmeticError):
            return _folded(node, parts, evaluate)
        return Unknown()

    def _attribute(self, value: Any, name: str) -> Any:
        if value is self._flow or (isinstance(value, _Route) and name == "pop"):
            return getattr(value, name)
        if not isinstance(value, nn.Module):
            return Unknown()
        if name == "training":
            return False
        # A property would run the user's code.
        for attributes in vars(value), vars(value).get("_modules", {}):
            if name in attributes:
                found = attributes[name]
                return tuple(found) if type(found) is list else found
        found = getattr(type(value), name, None)
        return getattr(value, name) if isinstance(found, FunctionType) else Unknown()

    def _result_of(self, function: Any, given: list[Any]) -> Any:
        owner = function.__self__ if isinstance(function, MethodType | BuiltinMethodType) else None
        if owner is self._flow:
            for value in given:
                self._visit(value)
            result = self._visit(function(*given))
            return _Route(result) if isinstance(result, list) else result
        if isinstance(function, nn.Module):
            self.called.add(function)
        if function is kept or isinstance(owner, _Route):
            return function(*given)
        if isinstance(function, partial) and isinstance(function.func, Follower):
            return function(*given)
        is_builtin = any(function is each for each in _BUILTINS.values())
        if is_builtin and all(isinstance(each, (*_CONTAINERS, tuple, int)) for each in given):
            with suppress(TypeError, ValueError):
                result = function(*given)
                if isinstance(result, int):
                    return result
                return tuple(item for _, item in zip(range(_MAX_ITERATIONS), result, strict=False))
        return Unknown()

    def _visit(self, value: Any) -> Any:
        """Notes that a deferred value passes through the current method."""
        inner = value[0] if isinstance(value, list | tuple) and value else value
        inner = inner.first if isinstance(inner, Packed) else inner
        inner = inner.whole if isinstance(inner, Chunk) else inner
        if isinstance(inner, Deferred):
            self.trails[id(inner.layer)].add(self.stack[-1])
        return value


def is_known(value: Any) -> bool:
    return isinstance(value, _CONSTANTS)


def _functions_of(method: FunctionType) -> _Variables:
    """The global functions that it names. A gate may be among them."""
    found = {name: method.__globals__.get(name) for name in method.__code__.co_names}
    return {name: value for name, value in found.items() if isinstance(value, FunctionType)}


def _folded(node: ast.AST, parts: list[Any], evaluate: Callable[[ast.AST], Any]) -> Any:
    """The value of a subscript or an operator, if it follows from the model's structure."""
    match node, parts:
        case ast.Subscript(), [tuple() | nn.ModuleList() | nn.ModuleDict(), key]:
            return parts[0][key] if isinstance(key, int | str | slice) else Unknown()
        case ast.Subscript(), [nn.Sequential() as items, int(key)]:
            return list(items)[key]
        case ast.Slice(lower, upper, step), _ if all(map(is_known, parts)):
            return slice(*(each and evaluate(each) for each in (lower, upper, step)))
        case ast.UnaryOp(ast.Not()), [value] if is_known(value):
            return not value
        case ast.UnaryOp(ast.USub()), [int(value)]:
            return -value
        case ast.Compare(_, [ast.Is() | ast.IsNot() as kind]), [nn.Module(), None]:
            return isinstance(kind, ast.IsNot)
        case ast.BinOp(_, kind) | ast.Compare(_, [kind]), _ if all(map(is_known, parts)):
            return Unknown() if isinstance(kind, ast.Pow) else OPERATORS[type(kind)](*parts)
    return Unknown()


def _items_of(value: Any, module: nn.Module) -> Iterable[Any]:
    """A count matters only as an index of submodules, and not as a sampler's thousand steps."""
    if not isinstance(value, (*_CONTAINERS, tuple)):
        return [Unknown()]
    items = list(value)
    if all(isinstance(item, int) for item in items):
        return items[: max([2, *(len(child._modules) for child in module.children())])]
    return items


def _bind(target: ast.expr, value: Any, variables: _Variables) -> None:
    if isinstance(target, ast.Name):
        variables[target.id] = value
    elif isinstance(target, ast.Tuple | ast.List):
        values = value if isinstance(value, tuple) else ()
        for index, part in enumerate(target.elts):
            _bind(part, values[index] if index < len(values) else Unknown(), variables)
    elif isinstance(target, ast.Starred):
        _bind(target.value, Unknown(), variables)


def _recipe(value: Any) -> Any:
    if isinstance(value, Chunk):
        return _recipe(value.whole), value.index, value.activation
    return (id(value.layer), value.activation, id(value.up)) if type(value) is Deferred else value


def _fork(variables: _Variables) -> _Variables:
    """A branch's own variables. Computing a deferred value in it must not affect other branches."""
    copies: dict[int, Any] = {}

    def fork(value: Any) -> Any:
        if isinstance(value, Chunk):
            return Chunk(fork(value.whole), value.index, value.activation)
        return copies.setdefault(id(value), copy.copy(value)) if type(value) is Deferred else value

    return {name: fork(value) for name, value in variables.items()}
