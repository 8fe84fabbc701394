"""Rewrites a method, so that a layer's GEMM can wait until the reader of its output is known.

    h = self.fc(x)              h = (_r := flow.route((), self.fc, x)).pop()(_r.pop())
    return x + h                return flow.add(x, h)

`flow` is a `fusing.flow.Flow`. Its `route` gives the function to call and that function's argument.
So what does not fuse is still called from the user's own frame, where tracebacks and torch.compile
expect it. For a plain layer, that call returns a deferred value in place of a tensor.

The rewritten method keeps two rules, on every branch:

1. A deferred value has one reader, which is an operation of `flow`. Any other read, and any read
   of a variable that may be read again, gets the tensor.
2. Nothing is deferred while other code runs, since that might change the layer's operands.
"""

import ast
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple

from inspan.linear.dataflow.effects import is_harmless, root_of
from inspan.linear.dataflow.formulas import Formula, formula_of
from inspan.linear.dataflow.liveness import Liveness, escaping_names, reads_in, stores_in
from inspan.linear.dataflow.normal_form import normal_form
from inspan.linear.dataflow.siblings import siblings_from
from inspan.linear.dataflow.syntax import UnreadableError, parameters_of

FLOW = "_inspan_flow"
_ROUTE = "_inspan_route"
_INTROSPECTION = {
    "locals",
    "vars",
    "dir",
    "eval",
    "exec",
    "breakpoint",
    "currentframe",
    "_getframe",
}
# Another context manager might swallow an error, and so leave a deferred value in a variable.
_CONTEXTS = "autocast", "grad", "grad_enabled", "inference_mode", "record_function", "sdpa_kernel"


class Rewritten(NamedTuple):
    definition: ast.FunctionDef
    formulas: dict[str, ast.FunctionDef]  # the free names that it needs, besides FLOW
    second_reads: set[ast.stmt]  # the statements that compute a value for having several readers


def rewrite(definition: ast.FunctionDef, *, takes: bool, gives: bool) -> Rewritten:
    """With `takes`, its first argument may be a deferred value. With `gives`, so may its result."""
    for node in ast.walk(definition):
        match node:
            case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if name in _INTROSPECTION:
                raise UnreadableError(f"calls {name}, which can read any of its variables")
    if not (definition.args.posonlyargs or definition.args.args):
        raise UnreadableError("has no parameter for self")
    definition = normal_form(definition)
    rewriter = _Statements(definition, takes, gives)
    definition.body = rewriter.block(definition.body)
    return Rewritten(definition, rewriter.formulas, rewriter.second_reads)


def takes_deferred(definition: ast.FunctionDef) -> str | None:
    """The parameter after `self`, if it may hold a deferred value."""
    positional = [each.arg for each in (*definition.args.posonlyargs, *definition.args.args)]
    is_free = len(positional) > 1 and positional[1] not in escaping_names(definition.body)
    return positional[1] if is_free else None


class _Expressions:
    """Rewrites the expressions of one statement, in the order of their evaluation."""

    def __init__(self, definition: ast.FunctionDef) -> None:
        self.formulas: dict[str, ast.FunctionDef] = {}
        self.second_reads: set[ast.stmt] = set()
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
        return _flow("real", result) if is_deferred else result

    def _expression(self, node: ast.expr, may_defer: bool = True) -> tuple[ast.expr, bool]:
        """The new expression, and whether its value may be deferred."""
        if formula := formula_of(node, self._owner, self._variables):
            result = self._formula(formula)
        else:
            result = self._operation(node, may_defer)
        return ast.copy_location(result[0], node), result[1]

    def _operation(self, node: ast.expr, may_defer: bool) -> tuple[ast.expr, bool]:
        match node:
            case ast.Name(name):
                return node, self._take(name, 1)
            case ast.BinOp(_, ast.Add() | ast.Mult()):
                return self._binary(node)
            case ast.Call(callee) if self._may_be_module(callee):
                return self._call(node, may_defer)
            case ast.Subscript(ast.Call() as call, ast.Constant(0)) if may_defer:
                items, is_deferred = self._expression(call)
                node.value = _flow("unpack", items) if is_deferred else items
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

    def _may_be_module(self, callee: ast.expr) -> bool:
        is_variable = isinstance(callee, ast.Name) and callee.id in self._variables
        return is_variable or root_of(callee) == self._owner

    def _call(self, node: ast.Call, may_defer: bool) -> tuple[ast.expr, bool]:
        self._opaque(node.func)
        if not node.args or isinstance(node.args[0], ast.Starred):
            self._arguments(node, 0)
            self._effect()
            node.func = _flow("callee", node.func) if may_defer else node.func
            return node, may_defer
        is_alone = len(node.args) == 1 and not node.keywords
        first, is_deferred = self._expression(node.args[0])
        effects = self._effects
        self._arguments(node, 1)
        others = [*node.args[1:], *node.keywords]
        if is_deferred and (effects != self._effects or not all(map(is_harmless, others))):
            first, is_deferred = _flow("real", first), False
        if not (may_defer or is_deferred or node in self._groups):
            node.args[0] = first
            self._effect()
            return node, False
        if is_alone:
            group = self._groups.get(node)
            sibling = [_load(group[0]), ast.Constant(group[1])] if group else []
            return _routed(_flow("route", self._others(), node.func, first, *sibling)), True
        self._effect()
        return _routed(_flow("route_first", node.func, first), node.args[1:], node.keywords), True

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
        name, owner = self._new_name("formula"), _load(self._owner)
        self.formulas[name] = formula.definition(self._owner)
        route = _flow("route_formula", self._others(), _load(name), operand, owner)
        return _routed(route, [owner]), True

    def _binary(self, node: ast.BinOp) -> tuple[ast.expr, bool]:
        left, defers_left = self._expression(node.left)
        holds = defers_left and not is_harmless(node.right)
        if holds:
            self._held.append(self._new_name("left"))
        effects = self._effects
        right, defers_right = self._expression(node.right)
        if defers_left and effects != self._effects:
            left = _flow("real", left)
        if holds:
            self._temporaries.append(name := self._held.pop())
            left = ast.NamedExpr(ast.Name(name, ast.Store()), left)
        if not (defers_left or defers_right):
            node.left, node.right = left, right
            return node, False
        is_product = isinstance(node.op, ast.Mult)
        return _flow("multiply" if is_product else "add", left, right), is_product

    def _take(self, name: str, reads: int) -> bool:
        """Hands a variable's deferred value to this reader, if it is the only one."""
        if name in self._waiting and self._reads[name] == reads and name not in self._live:
            self._waiting.remove(name)
            return True
        self._compute([name])
        return False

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
            self._prelude.append(_assign(name, _flow("real", _load(name))))
            self._waiting.remove(name)
            if self._reads[name] + (name in self._live) > 1:
                self.second_reads.add(self._prelude[-1])

    def _others(self) -> ast.expr:
        return ast.Tuple([*map(_load, [*sorted(self._waiting), *self._held])], ast.Load())

    def _new_name(self, kind: str) -> str:
        return f"_inspan_{kind}{next(self._numbers)}"


class _Statements(_Expressions):
    def __init__(self, definition: ast.FunctionDef, takes: bool, gives: bool) -> None:
        super().__init__(definition)
        self._gives = gives
        self._liveness = Liveness(definition.body)
        self._escaping = escaping_names(definition.body) | {self._owner}
        self._bound = set(parameters_of(definition))  # on every path to this statement
        if takes and (first := takes_deferred(definition)):
            self._waiting.add(first)

    def block(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        result = []
        for index, statement in enumerate(body):
            self._waiting &= self._liveness.before[statement]
            for each in *self._group(body[index:]), *self._statement(statement):
                result.append(
                    each if hasattr(each, "lineno") else ast.copy_location(each, statement)
                )
            self._waiting &= self._liveness.after[statement]
        return result

    def _group(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        calls = siblings_from(statements, self._owner, self._variables)
        if not calls or any(call in self._groups for call in calls):
            return []
        (shared,) = reads_in(calls[0].args[0])
        if shared in self._escaping:
            return []
        self._begin(calls, set())
        self._compute([shared])
        name = self._new_name("group")
        self._groups |= {call: (name, index) for index, call in enumerate(calls)}
        group = _flow("group", _load(shared), *(call.func for call in calls))
        return [*self._prelude, _assign(name, group)]

    def _statement(self, statement: ast.stmt) -> list[ast.stmt]:
        live = self._liveness.after[statement]
        match statement:
            case ast.If():
                return self._if(statement)
            case ast.For(orelse=[]) | ast.While(orelse=[]):
                return self._loop(statement)
            case ast.With(items) if all(map(_is_known_context, items)):
                return self._with(statement)
            case ast.Assign([target]):
                self._begin([statement], live - stores_in(target))
                statement.value = self._assigned(target, statement.value)
            case ast.Return(ast.expr() as value):
                self._begin([statement], set())
                statement.value = self._returned(value)
                self._temporaries.clear()
            case ast.AugAssign(target, _, value):
                self._begin([statement], live)
                self._opaque(target)
                self._compute(stores_in(target))
                statement.value = self._tensor(value)
                self._effect()
            case ast.Expr(ast.Constant()) | ast.Pass():
                return [statement]
            case _:
                self._begin([statement], live)
                self._effect()
        # A temporary must not keep its tensor alive.
        unbinds = [ast.Delete([ast.Name(name, ast.Del())]) for name in self._temporaries]
        return [*self._prelude, statement, *unbinds]

    def _assigned(self, target: ast.expr, value: ast.expr) -> ast.expr:
        parts = target.elts if isinstance(target, ast.Tuple) else [target]
        names = [part.id for part in parts if isinstance(part, ast.Name)]
        deferred: list[str] = []
        if len(names) < len(parts) or len(set(names)) < len(names) or self._escaping & set(names):
            self._opaque(target)
            value = self._tensor(value)
            self._effect()
        elif isinstance(target, ast.Name):
            value, is_deferred = self._expression(value)
            deferred = names if is_deferred else []
        elif len(names) == 2 and (split := _split_of(value)):
            whole, is_deferred = self._expression(split[0])
            for option in split[1:]:
                self._opaque(option)
            value, deferred = _flow("halves", self._others(), whole, *split[1:]), names
        else:
            value, is_deferred = self._expression(value)
            if is_deferred:
                value, deferred = _flow("unpack", value), names[:1]
        self._waiting = self._waiting - stores_in(target) | set(deferred)
        self._bound |= stores_in(target)
        return value

    def _returned(self, value: ast.expr) -> ast.expr:
        match value:
            case ast.Tuple([first, *others]) if self._gives and not isinstance(first, ast.Starred):
                if all(map(is_harmless, others)):
                    first, _ = self._expression(first)
                    return _flow("pack", first, *map(self._tensor, others))
        return self._expression(value)[0] if self._gives else self._tensor(value)

    def _if(self, statement: ast.If) -> list[ast.stmt]:
        branches = [statement.body, statement.orelse]
        after = self._liveness.after[statement]
        starts = (self._liveness.before[b[0]] if b else after for b in branches)
        self._begin([statement.test], set().union(*starts))
        self._opaque(statement.test)
        prelude, waiting, bound = self._prelude, self._waiting, self._bound
        ends = []
        for branch in branches:
            self._waiting, self._bound = set(waiting), set(bound)
            branch[:] = self.block(branch)
            if not (branch and isinstance(branch[-1], ast.Return | ast.Raise)):
                ends.append((branch, self._waiting & after, self._bound))
        self._bound = set.intersection(*(end[2] for end in ends)) if ends else bound
        for branch, self._waiting, _ in ends:
            branch += self._computed(self._waiting - self._bound)
        self._waiting = set().union(*(end[1] for end in ends))
        return [*prelude, statement]

    def _loop(self, loop: ast.For | ast.While) -> list[ast.stmt]:
        """A value stays deferred from one iteration to the next only in a loop over submodules."""
        carried: set[str] = set()
        if isinstance(loop, ast.For) and root_of(loop.iter) == self._owner:
            carried = stores_in(*loop.body) & self._bound & self._liveness.before[loop]
            carried -= {*self._escaping, *stores_in(loop.target), *reads_in(loop.iter, loop.target)}
        prelude, bound = self._computed(self._waiting - carried), set(self._bound)
        self._waiting = set(carried)
        loop.body = self.block(loop.body)
        loop.body += self._computed(self._waiting - carried)
        self._waiting, self._bound = carried, bound
        return [*prelude, loop]

    def _with(self, statement: ast.With) -> list[ast.stmt]:
        prelude = self._computed(self._waiting)
        gives, self._gives = self._gives, False
        statement.body = self.block(statement.body)
        statement.body += self._computed(self._waiting)
        self._gives = gives
        return [*prelude, statement]

    def _computed(self, names: Iterable[str]) -> list[ast.stmt]:
        self._begin([], set())
        self._compute(names)
        return self._prelude


def _split_of(node: ast.expr) -> list[ast.expr]:
    """The tensor, method, size and dimension of a call of `chunk` or `split`."""
    match node:
        case ast.Call(ast.Attribute(whole, "chunk" | "split" as method), arguments, keywords):
            given = [*arguments, *(each.value for each in keywords)]
            if isinstance(whole, ast.Name) and whole.id == "torch" and arguments:
                whole, *given = given
            names = [each.arg for each in keywords]
            is_usual = names in ([], ["dim"], ["chunks", "dim"]) and len(given) == 2
            is_plain = not any(isinstance(each, ast.Starred) for each in arguments)
            if is_usual and is_plain and all(map(is_harmless, given)):
                return [whole, ast.Constant(method), *given]
    return []


def _is_known_context(item: ast.withitem) -> bool:
    match item:
        case ast.withitem(ast.Call(ast.Name(name) | ast.Attribute(_, name)), None):
            return name.endswith(_CONTEXTS)
    return False


def _routed(route: ast.expr, others: Sequence[ast.expr] = (), keywords: Any = ()) -> ast.expr:
    def popped(node: ast.expr) -> ast.expr:
        return ast.Call(ast.Attribute(node, "pop", ast.Load()), [], [])

    function = popped(ast.NamedExpr(ast.Name(_ROUTE, ast.Store()), route))
    return ast.Call(function, [popped(_load(_ROUTE)), *others], list(keywords))


def _flow(operation: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(_load(FLOW), operation, ast.Load()), list(arguments), [])


def _load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _assign(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)
