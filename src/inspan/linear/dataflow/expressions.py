"""Rewrites the expressions of a statement, under the rules that `rewriting.py` states."""

import ast
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

from torch import Tensor

from inspan.linear.dataflow.effects import is_harmless, root_of
from inspan.linear.dataflow.formulas import Formula, formula_of
from inspan.linear.dataflow.liveness import reads_in, stores_in
from inspan.linear.dataflow.siblings import share_input
from inspan.linear.dataflow.syntax import parameters_of

FLOW = "_inspan_flow"
_ROUTE = "_inspan_route"
_DATA_METHODS = {name for kind in (Tensor, list, dict, set, str, deque) for name in dir(kind)}


class ExpressionRewriter:
    """Rewrites the expressions of one statement, in the order of their evaluation."""

    def __init__(self, definition: ast.FunctionDef) -> None:
        self.formulas: dict[str, ast.FunctionDef] = {}
        self.reasons: dict[ast.stmt, str] = {}
        self._owner = parameters_of(definition)[0]
        self._variables = {*parameters_of(definition), *stores_in(*definition.body)}
        self._numbers = count()
        self._waiting: set[str] = set()  # the variables that may hold a deferred value
        self._groups: dict[ast.Call, tuple[str, int]] = {}
        self._effects = 0
        self._begin([], set())

    def _begin(self, nodes: Iterable[ast.AST], live: set[str]) -> None:
        self._reads, self._live = Counter(reads_in(*nodes)), live
        self._prelude: list[ast.stmt] = []
        self._held: list[str] = []  # left operands, while their right ones are evaluated
        self._temporaries: list[str] = []

    def _tensor(self, node: ast.expr) -> ast.expr:
        result, is_deferred = self._expression(node, False)
        return operation("real", result) if is_deferred else result

    def _expression(self, node: ast.expr, may_defer: bool = True) -> tuple[ast.expr, bool]:
        """The new expression, and whether its value may be deferred."""
        if isinstance(node, ast.Call) and self._may_be_gate(node):
            result = self._pair(node)
        elif formula := formula_of(node, self._owner, self._variables):
            result = self._formula(formula)
        else:
            result = self._operation(node, may_defer)
        return ast.copy_location(result[0], node), result[1]

    def _operation(self, node: ast.expr, may_defer: bool) -> tuple[ast.expr, bool]:
        match node:
            case ast.Name(name):
                return node, self._take(name, 1)
            case ast.Subscript(ast.Attribute(ast.Name(name), "shape"), index) if self._peeks(node):
                return operation("size", load(name), index, ast.Constant(False)), False
            case ast.Call(ast.Attribute(ast.Name(name), "size"), [index], []) if self._peeks(node):
                return operation("size", load(name), index, ast.Constant(True)), False
            case ast.BinOp(_, ast.Add() | ast.Mult()):
                return self._binary(node)
            case ast.Call() if self._may_call_module(node):
                return self._call(node, may_defer)
            case ast.Subscript(ast.Call() as call, ast.Constant(0)) if may_defer:
                items, is_deferred = self._expression(call)
                node.value = operation("unpack", items) if is_deferred else items
                return node, is_deferred
            case ast.Call() if not is_harmless(node):
                node.func = self._tensor(node.func)
                self._arguments(node, 0)
                self._effect()
            case ast.BinOp():
                node.left, node.right = self._tensor(node.left), self._tensor(node.right)
            case ast.Tuple() | ast.List():
                node.elts = [self._tensor(item) for item in node.elts]
            case ast.Attribute() | ast.Starred():
                node.value = self._tensor(node.value)
            case _:
                self._opaque(node)
        return node, False

    def _peeks(self, size: ast.Subscript | ast.Call) -> bool:
        """Whether it reads one size of a deferred value, which is known without the tensor."""
        index = size.slice if isinstance(size, ast.Subscript) else size.args[0]
        is_number = isinstance(index, ast.Constant | ast.UnaryOp) and not reads_in(index)
        return is_number and reads_in(size)[0] in self._waiting

    def _may_call_module(self, call: ast.Call) -> bool:
        match call:
            case ast.Call(ast.Attribute(ast.Attribute() | ast.Subscript(), name)) if (
                name in _DATA_METHODS
            ):
                return False  # torch.compile cannot ask what `self.mask.to` is
            case ast.Call(ast.Name(name), [_], []) if name in self._variables:
                return True
        return root_of(call.func) == self._owner

    def _may_be_gate(self, call: ast.Call) -> bool:
        """Whether it takes two results that may both be deferred, as `swiglu(gate, up)` does."""
        if len(call.args) != 2 or call.keywords:
            return False
        names = [each.id for each in call.args if isinstance(each, ast.Name)]
        if len(names) == 2:
            are_lazy = all(self._is_last_read(name, 1) for name in names)
        else:
            are_lazy = share_input(call.args, self._owner)
        # torch.compile cannot ask what a library's `Function.apply` is.
        is_global = isinstance(call.func, ast.Name) and call.func.id not in self._variables
        return are_lazy and (is_global or self._may_call_module(call))

    def _pair(self, node: ast.Call) -> tuple[ast.expr, bool]:
        self._opaque(node.func)
        (first, _), (second, _) = self._operands(*node.args)
        route = operation("route_pair", self._others(), node.func, first, second)
        return _routed(route, [_popped(load(_ROUTE))]), True

    def _call(self, node: ast.Call, may_defer: bool) -> tuple[ast.expr, bool]:
        self._opaque(node.func)
        if not node.args or isinstance(node.args[0], ast.Starred):
            self._arguments(node, 0)
            self._effect()
            node.func = operation("callee", node.func) if may_defer else node.func
            return node, may_defer
        is_alone = len(node.args) == 1 and not node.keywords
        first, is_deferred = self._expression(node.args[0])
        effects = self._effects
        self._arguments(node, 1)
        others = [*node.args[1:], *node.keywords]
        if is_deferred and (effects != self._effects or not all(map(is_harmless, others))):
            first, is_deferred = operation("real", first), False
        if not (may_defer or is_deferred or node in self._groups):
            node.args[0] = first
            self._effect()
            return node, False
        if is_alone:
            call = _routed(operation("route", self._others(), node.func, first))
            if group := self._groups.get(node):
                sibling = operation("sibling", load(group[0]), ast.Constant(group[1]))
                is_none = ast.Compare(load(group[0]), [ast.Is()], [ast.Constant(None)])
                call = ast.IfExp(is_none, call, sibling)
            return call, True
        self._effect()
        route = operation("route_first", node.func, first)
        return _routed(route, node.args[1:], node.keywords), True

    def _arguments(self, node: ast.Call, start: int) -> None:
        node.args[start:] = [self._tensor(argument) for argument in node.args[start:]]
        for keyword in node.keywords:
            keyword.value = self._tensor(keyword.value)

    def _formula(self, formula: Formula) -> tuple[ast.expr, bool]:
        operand = formula.operand
        if isinstance(operand, ast.Name):
            is_deferred = self._take(operand.id, formula.reads)
        else:
            operand, is_deferred = self._expression(operand)
        if not is_deferred:
            if not is_harmless(formula.body):
                self._effect()
            return formula.applied_to(operand), False
        name, owner = self._new_name("formula"), load(self._owner)
        self.formulas[name] = formula.definition(self._owner)
        route = operation("route_formula", self._others(), load(name), operand, owner)
        return _routed(route, [owner]), True

    def _operands(self, first: ast.expr, second: ast.expr) -> list[tuple[ast.expr, bool]]:
        """The first stays deferred while the second is evaluated, unless other code runs there."""
        left, defers_left = self._expression(first)
        holds = defers_left and not is_harmless(second)
        if holds:
            self._held.append(self._new_name("left"))
        effects = self._effects
        right, defers_right = self._expression(second)
        if defers_left and effects != self._effects:
            left = operation("real", left)
        if holds:
            self._temporaries.append(name := self._held.pop())
            left = ast.NamedExpr(ast.Name(name, ast.Store()), left)
        return [(left, defers_left), (right, defers_right)]

    def _binary(self, node: ast.BinOp) -> tuple[ast.expr, bool]:
        (left, defers_left), (right, defers_right) = self._operands(node.left, node.right)
        if not (defers_left or defers_right):
            node.left, node.right = left, right
            return node, False
        is_product = isinstance(node.op, ast.Mult)
        return operation("multiply" if is_product else "add", left, right), is_product

    def _take(self, name: str, reads: int) -> bool:
        """Hands a variable's deferred value to this reader, if it is the only one."""
        if self._is_last_read(name, reads):
            self._waiting.remove(name)
            return True
        self._compute([name])
        return False

    def _is_last_read(self, name: str, reads: int) -> bool:
        return name in self._waiting and self._reads[name] == reads and name not in self._live

    def _opaque(self, node: ast.AST) -> None:
        self._compute(reads_in(node))
        if not is_harmless(node):
            self._effect()

    def _effect(self) -> None:
        """Other code runs here. What still waits is computed before the statement begins."""
        self._effects += 1
        self._compute(self._waiting)

    def _compute(self, names: Iterable[str]) -> None:
        for name in sorted(self._waiting.intersection(names)):
            self._prelude.append(assign(name, operation("real", load(name))))
            self._waiting.remove(name)
            if self._reads[name] + (name in self._live) > 1:
                self.reasons[self._prelude[-1]] = "its output has more than one reader"
            elif not self._reads[name]:
                self.reasons[self._prelude[-1]] = "other code runs before its output is read"

    def _others(self) -> ast.expr:
        return ast.Tuple([*map(load, [*sorted(self._waiting), *self._held])], ast.Load())

    def _new_name(self, kind: str) -> str:
        return f"_inspan_{kind}{next(self._numbers)}"


def _routed(route: ast.expr, others: Sequence[ast.expr] = (), keywords: Any = ()) -> ast.expr:
    function = _popped(ast.NamedExpr(ast.Name(_ROUTE, ast.Store()), route))
    return ast.Call(function, [_popped(load(_ROUTE)), *others], list(keywords))


def _popped(node: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(node, "pop", ast.Load()), [], [])


def operation(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(load(FLOW), name, ast.Load()), list(arguments), [])


def load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)
