"""Follows a model's rewritten methods without running them, to learn what will fuse.

The rules are those of `Flow`, applied to the model's real modules and to unknown tensors. The model
is taken to be in evaluation mode. Where a condition is not known, both branches are followed.
"""

import ast
import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from inspan.linear.bare import is_replaced
from inspan.linear.conversion import projection_of
from inspan.linear.dataflow import rewriting
from inspan.linear.dataflow.liveness import stores_in
from inspan.linear.dataflow.operators import OPERATORS
from inspan.linear.dataflow.syntax import UnreadableError, parameters_of
from inspan.linear.functional import run_group, run_layer, run_mlp
from inspan.linear.fusing.callees import SKIPPED
from inspan.linear.fusing.deferred import Deferred, Half, Packed
from inspan.linear.fusing.elementwise import Kind, learn
from inspan.linear.fusing.flow import Entry, Flow, kept
from inspan.linear.fusing.methods import Form, inner_form, may_rewrite, outer_form
from inspan.linear.projection import Projection

ORIGINAL_METHODS: dict[Any, FunctionType] = {}  # of the fused ones

_Frame = tuple[nn.Module, str]
_Variables = dict[str, Any]
_CONSTANTS = bool, int, float, str, type(None)
_CONTAINERS = nn.ModuleList, nn.Sequential
_BUILTINS: _Variables = {"len": len, "range": range, "enumerate": enumerate, "zip": zip}
_MAX_ITERATIONS = 1024


class _Unknown:
    """A tensor, or any other value that only a real call has."""


class Rehearsal(Flow):
    """Collects what each layer fuses with, and the methods that this takes."""

    def __init__(self) -> None:
        self.fusions: dict[nn.Module, dict[str, Any]] = defaultdict(dict)
        self.obstacles: dict[nn.Module, str] = {}  # for layers, and for unreadable modules
        self.methods: dict[nn.Module, set[str]] = defaultdict(set)
        self._followed: set[_Frame] = set()
        self._stack: list[_Frame] = []
        self._modules: dict[int, tuple[Projection, nn.Module]] = {}
        self._trails: dict[Any, set[_Frame]] = defaultdict(set)  # where a deferred value has been
        self._obstacle: str | None = None

    def follow(self, module: nn.Module, name: str, method: FunctionType) -> None:
        if (module, name) not in self._followed:
            try:
                self._call(outer_form(method), name, module)
            except UnreadableError as error:
                self.obstacles.setdefault(module, f"{type(module).__name__}.{name} {error}")

    def learn_activations(self, module: nn.Module, names: Iterable[str]) -> None:
        """For a module that was unpickled, perhaps in a process that has never called `fuse`."""
        for name in names:
            self.follow(module, name, ORIGINAL_METHODS[getattr(type(module), name)])

    # The interpreter.

    def _call(self, form: Form, name: str, module: nn.Module, *arguments: Any) -> Any:
        names = parameters_of(form.definition)
        variables = _BUILTINS | form.formulas | {rewriting.FLOW: self}
        variables |= {each: _Unknown() for each in names}
        variables |= zip(names, (module, *arguments[:1]), strict=False)
        results: list[Any] = []
        self._followed.add((module, name))
        self._stack.append((module, name))
        self._block(form, form.definition.body, variables, results)
        result = self._merged(results)
        self._visit(result)
        self._stack.pop()
        return result

    def _block(
        self, form: Form, body: Sequence[ast.stmt], variables: _Variables, results: list[Any]
    ) -> bool:
        """Returns whether the block may reach its end."""
        run = partial(self._block, form, results=results)
        for statement in body:
            is_second_read = statement in form.second_reads
            self._obstacle = "its output has more than one reader" if is_second_read else None
            match statement:
                case ast.Assign([target], value):
                    _bind(target, self._evaluate(value, variables), variables)
                case ast.AugAssign(target, _, value):
                    self._evaluate(value, variables)
                    _bind(target, _Unknown(), variables)
                case ast.Return(ast.expr() as value):
                    results.append(self._evaluate(value, variables))
                    return False
                case ast.Return() | ast.Raise():
                    return False
                case ast.If(test, first, second):
                    known = self._evaluate(test, variables)
                    taken = [first if known else second] if _is_known(known) else [first, second]
                    copies = [_fork(variables) for _ in taken] if len(taken) > 1 else [variables]
                    ends = [v for b, v in zip(taken, copies, strict=True) if run(b, v)]
                    if not ends:
                        return False
                    for name in {name for end in ends for name in end} if len(taken) > 1 else ():
                        variables[name] = self._merged([e[name] for e in ends if name in e])
                case ast.For(target, items, loop):
                    for item in _items_of(self._evaluate(items, variables)):
                        _bind(target, item, variables)
                        run(loop, variables)
                case ast.While(body=inner) | ast.With(body=inner):
                    run(inner, variables)
                case _:
                    variables |= {name: _Unknown() for name in stores_in(statement)}
        return True

    def _merged(self, values: Sequence[Any]) -> Any:
        """One value for those of several branches. All deferred ones but the first are computed."""
        lazy = [value for value in values if isinstance(value, Deferred | Half | Packed)]
        for value in lazy[1:]:
            if _recipe(value) != _recipe(lazy[0]):  # or it is the same, from before the branches
                self.real(value)
        if lazy:
            return lazy[0]
        return values[0] if values and all(each is values[0] for each in values) else _Unknown()

    def _evaluate(self, node: ast.AST, variables: _Variables) -> Any:
        evaluate = partial(self._evaluate, variables=variables)
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return variables[name] if name in variables else _Unknown()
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
            case ast.Tuple(items) | ast.List(items):
                values = tuple(map(evaluate, items))
                return _Unknown() if any(isinstance(i, ast.Starred) for i in items) else values
        parts = [
            evaluate(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)
        ]
        with suppress(LookupError, TypeError, ArithmeticError):
            return _folded(node, parts, evaluate)
        return _Unknown()

    def _attribute(self, value: Any, name: str) -> Any:
        if value is self or (isinstance(value, list) and name == "pop"):
            return getattr(value, name)
        if not isinstance(value, nn.Module):
            return _Unknown()
        if name == "training":
            return False
        # A property would run the user's code.
        for attributes in vars(value), vars(value).get("_modules", {}):
            if name in attributes:
                found = attributes[name]
                return tuple(found) if type(found) is list else found
        found = getattr(type(value), name, None)
        return getattr(value, name) if isinstance(found, FunctionType) else _Unknown()

    def _result_of(self, function: Any, given: list[Any]) -> Any:
        owner = getattr(function, "__self__", None)
        if owner is self:
            for value in given:
                self._visit(value)
            return self._visit(function(*given))
        if function is kept or isinstance(owner, list):
            return function(*given)
        if isinstance(function, MethodType) and isinstance(function.__func__, _Follower):
            return function(*given)
        is_builtin = any(function is each for each in _BUILTINS.values())
        if is_builtin and all(isinstance(each, (*_CONTAINERS, tuple, int)) for each in given):
            with suppress(TypeError, ValueError):
                result = function(*given)
                if isinstance(result, int):
                    return result
                return tuple(item for _, item in zip(range(_MAX_ITERATIONS), result, strict=False))
        return _Unknown()

    def _visit(self, value: Any) -> Any:
        """Notes that a deferred value passes through the current method."""
        inner = value[0] if isinstance(value, list | tuple) and value else value
        inner = inner.first if isinstance(inner, Packed) else inner
        inner = inner.whole if isinstance(inner, Half) else inner
        if isinstance(inner, Deferred):
            self._trails[id(inner.layer)].add(self._stack[-1])
        return value

    # What `Flow` would do with modules and tensors.

    def _after(self, x: Any, kind: Kind) -> Any:
        result = super()._after(x, kind)
        if isinstance(result, Deferred) and result is not x:
            self._require(result.layer)
        return result

    def multiply(self, left: Any, right: Any) -> Any:
        result = super().multiply(left, right)
        if isinstance(result, Deferred):
            self._require(result.layer, result.up)
        return result

    def _input_from(self, x: Any) -> Any:
        result = super()._input_from(x)
        if isinstance(result, Deferred):
            self._require(result.layer)
        return result

    def _require(self, *layers: Any) -> None:
        """Keeps the methods through which these layers' outputs have come."""
        for module, name in set.union({self._stack[-1]}, *(self._trails[id(e)] for e in layers)):
            self.methods[module].add(name)

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if function is run_group:
            self._require()
            for layer in arguments[1]:
                self._note(layer, group=[self._module_of(each) for each in arguments[1]])
            return [_Unknown() for _ in arguments[1]]
        if function is run_mlp:
            x, first, activation, up, second, residual = arguments
            self._run(run_layer, x, first, activation, up, None)
            self._run(run_layer, x, second, None, None, residual)
            self._note(second, after=self._module_of(first))
        elif function is run_layer:
            _, layer, activation, up, residual = arguments
            if residual is not None:
                self._require(layer)
                self._note(layer, residual=True)
            if isinstance(up, Projection):
                self._note(up, gate=self._module_of(layer))
                up = self._module_of(up)
            if activation:
                self._note(layer, activation=activation, up=up)
            elif obstacle := self._obstacle or _foreign(self._stack):
                self.obstacles.setdefault(self._module_of(layer), obstacle)
        return _Unknown()

    def _note(self, layer: Projection, **facts: Any) -> None:
        self.fusions[self._module_of(layer)] |= facts

    def _module_of(self, layer: Projection) -> nn.Module:
        return self._modules[id(layer)][1]

    def _read_by(self, reader: Any, x: Any) -> Any:
        self._obstacle = _goes_to(reader) if isinstance(reader, nn.Module) else None
        result, self._obstacle = self.real(x), None
        return result

    def _layer_of(self, callee: Any) -> Projection | None:
        if projection_of(callee) is None or SKIPPED in vars(callee):
            return None
        layer = Projection(_Unknown())  # type: ignore[arg-type]
        self._modules[id(layer)] = layer, callee
        return layer

    def _kind_of(self, function: Any, owner: Any, is_formula: bool = False) -> Kind:
        return learn(function, owner, is_formula) if function else None

    def _entry(self, function: Any, owner: Any) -> Entry | None:
        method = ORIGINAL_METHODS.get(function, function)
        if not (isinstance(owner, nn.Module) and isinstance(method, FunctionType)):
            return None
        name = _name_of(function, owner)
        if name is None or (owner, name) in self._stack or is_replaced(owner, name):
            return None
        with suppress(UnreadableError):
            if may_rewrite(owner) and (form := inner_form(method)):
                return Entry(_Follower(self._call, form, name), form.takes_deferred)
        return None

    def _may_defer(self, x: Any, layer: Projection) -> bool:
        return True

    def _is_residual(self, value: Any) -> bool:
        return isinstance(value, _Unknown)

    def _is_halving(self, x: Deferred, method: str, size: Any, dim: Any) -> bool:
        return not _is_known(size) or method == "split" or size == 2


class _Follower(partial[Any]):
    """Follows a callee's method in place of calling it."""


def _goes_to(module: nn.Module) -> str:
    return f"its output goes to a {type(module).__name__}, which the kernels do not compute"


def _foreign(stack: Sequence[_Frame]) -> str | None:
    """The reason, if a layer's output is computed inside a module such as a norm."""
    return _goes_to(stack[-1][0]) if stack and not stack[-1][0]._modules else None


def _name_of(function: Any, module: nn.Module) -> str | None:
    names = "forward", function.__name__
    return next((name for name in names if getattr(type(module), name, None) is function), None)


def _is_known(value: Any) -> bool:
    return isinstance(value, _CONSTANTS)


def _folded(node: ast.AST, parts: list[Any], evaluate: Callable[[ast.AST], Any]) -> Any:
    """The value of a subscript or an operator, if it follows from the model's structure."""
    match node, parts:
        case ast.Subscript(), [tuple() | nn.ModuleList() | nn.ModuleDict() as items, key]:
            return items[key] if isinstance(key, int | str | slice) else _Unknown()
        case ast.Subscript(), [nn.Sequential() as items, int(key)]:
            return list(items)[key]
        case ast.Slice(lower, upper, step), _ if all(map(_is_known, parts)):
            return slice(*(each and evaluate(each) for each in (lower, upper, step)))
        case ast.UnaryOp(ast.Not()), [value] if _is_known(value):
            return not value
        case ast.UnaryOp(ast.USub()), [int(value)]:
            return -value
        case ast.Compare(_, [ast.Is() | ast.IsNot() as kind]), [nn.Module(), None]:
            return isinstance(kind, ast.IsNot)
        case ast.BinOp(_, kind) | ast.Compare(_, [kind]), _ if all(map(_is_known, parts)):
            return _Unknown() if isinstance(kind, ast.Pow) else OPERATORS[type(kind)](*parts)
    return _Unknown()


def _items_of(value: Any) -> Iterable[Any]:
    return list(value) if isinstance(value, (*_CONTAINERS, tuple)) else [_Unknown()]


def _bind(target: ast.expr, value: Any, variables: _Variables) -> None:
    if isinstance(target, ast.Name):
        variables[target.id] = value
    elif isinstance(target, ast.Tuple | ast.List):
        values = value if isinstance(value, tuple) else ()
        for index, part in enumerate(target.elts):
            _bind(part, values[index] if index < len(values) else _Unknown(), variables)
    elif isinstance(target, ast.Starred):
        _bind(target.value, _Unknown(), variables)


def _recipe(value: Any) -> Any:
    if isinstance(value, Half):
        return _recipe(value.whole), value.index, value.activation
    return (id(value.layer), value.activation, id(value.up)) if type(value) is Deferred else value


def _fork(variables: _Variables) -> _Variables:
    """A branch's own variables. Computing a deferred value in it must not affect other branches."""
    copies: dict[int, Any] = {}

    def fork(value: Any) -> Any:
        if isinstance(value, Half):
            return Half(fork(value.whole), value.index, value.activation)
        return copies.setdefault(id(value), copy.copy(value)) if type(value) is Deferred else value

    return {name: fork(value) for name, value in variables.items()}
