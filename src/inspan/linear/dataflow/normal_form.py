"""Spells out Python's shorthands, so that the analysis meets fewer kinds of statement."""

import ast
import copy
from collections.abc import Iterator
from itertools import count, permutations
from typing import Any

from inspan.linear.dataflow.effects import root_of
from inspan.linear.dataflow.liveness import escaping_names, reads_in, stores_in
from inspan.linear.dataflow.siblings import share_input
from inspan.linear.dataflow.splits import boundary_of
from inspan.linear.dataflow.syntax import parameters_of

# Within one statement, these may evaluate their parts later, or never.
_CONDITIONAL = ast.IfExp, ast.BoolOp, ast.Compare, ast.Lambda, ast.comprehension, ast.NamedExpr


def normal_form(definition: ast.FunctionDef) -> ast.FunctionDef:
    """A copy that computes the same."""
    result = copy.deepcopy(definition)
    _Normaliser().generic_visit(result)
    _name_halves(result, count())
    _separate_pairs(result, parameters_of(result)[0], escaping_names(result.body))
    return result


def substitute(node: ast.expr, name: str, value: ast.expr) -> ast.expr:
    """A copy of an expression that binds no name, with `value` for each read of `name`."""

    class Substitution(ast.NodeTransformer):
        def visit_Name(self, found: ast.Name) -> ast.expr:
            return copy.deepcopy(value) if found.id == name else found

    return Substitution().visit(copy.deepcopy(node))  # type: ignore[no-any-return]


class _Normaliser(ast.NodeTransformer):
    def visit_FunctionDef(self, node: Any) -> Any:
        return node

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if node.value is None:
            return node
        return self.visit(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_Return(self, node: ast.Return | ast.Assign) -> Any:
        if not isinstance(choice := node.value, ast.IfExp):
            return node
        branches = copy.deepcopy(node), copy.deepcopy(node)
        branches[0].value, branches[1].value = choice.body, choice.orelse
        body, orelse = ([self.visit(branch)] for branch in branches)
        return ast.copy_location(ast.If(choice.test, body, orelse), node)

    def visit_Assign(self, node: ast.Assign) -> Any:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.GeneratorExp() | ast.ListComp() as value):
                if (items := _unrolled(value)) and len(items) == len(targets):
                    node.value = ast.copy_location(ast.Tuple(items, ast.Load()), value)
        return self.visit_Return(node)


def _unrolled(value: ast.GeneratorExp | ast.ListComp) -> list[ast.expr]:
    """The items of `f(x) for f in (self.q, self.k, self.v)`."""
    match value.generators:
        case [ast.comprehension(ast.Name(name), ast.Tuple(items) | ast.List(items), [])]:
            is_plain = not stores_in(value.elt) and not any(
                isinstance(node, ast.Lambda) for node in ast.walk(value.elt)
            )
            if is_plain and reads_in(value.elt).count(name) == 1 and all(map(root_of, items)):
                return [substitute(value.elt, name, item) for item in items]
    return []


def _separate_pairs(parent: ast.AST, owner: str, escaping: set[str]) -> None:
    """Gives each call in `gate, up = self.a(x), self.b(x)` a statement of its own."""
    for field in "body", "orelse":
        after: list[ast.stmt] = []
        for statement in getattr(parent, field, ()):
            match statement:
                case ast.If() | ast.For() | ast.While():
                    _separate_pairs(statement, owner, escaping)
                case ast.Assign(
                    [ast.Tuple([ast.Name() as a, ast.Name() as b])], ast.Tuple([one, other])
                ):
                    is_unseen = a.id not in {*escaping, *reads_in(other)}
                    if is_unseen and share_input([one, other], owner):
                        steps = ast.Assign([a], one), ast.Assign([b], other)
                        after += [ast.copy_location(each, statement) for each in steps]
                        continue
            after.append(statement)
        if after:
            setattr(parent, field, after)


def _name_halves(owner: ast.AST, numbers: Iterator[int]) -> None:
    """Gives `h[..., :d]` and `h[..., d:]` one statement, `a, b = h[..., :d], h[..., d:]`."""
    for field in "body", "orelse":
        before, after = list(getattr(owner, field, ())), []
        while before:
            statement = before.pop(0)
            if isinstance(statement, ast.If | ast.For | ast.While | ast.With):
                _name_halves(statement, numbers)
            if before and (both := _merged(statement, before[0])):
                statement = both
                del before[0]
            after += [ast.copy_location(e, statement) for e in _hoisted(statement, numbers)]
        if after:
            setattr(owner, field, after)


def _merged(first: ast.stmt, second: ast.stmt) -> ast.stmt | None:
    match first, second:
        case ast.Assign([ast.Name() as a], left), ast.Assign([ast.Name() as b], right):
            if boundary_of(left, right) and a.id not in reads_in(right):
                target, value = ast.Tuple([a, b], ast.Store()), ast.Tuple([left, right], ast.Load())
                return ast.copy_location(ast.Assign([target], value), first)
    return None


def _hoisted(statement: ast.stmt, numbers: Iterator[int]) -> list[ast.stmt]:
    if not isinstance(statement, ast.Assign | ast.Return) or statement.value is None:
        return [statement]
    nodes = list(ast.walk(statement.value))
    slices = [node for node in nodes if isinstance(node, ast.Subscript)]
    pair: Any = next((each for each in permutations(slices, 2) if boundary_of(*each)), None)
    if pair is None or any(isinstance(node, _CONDITIONAL) for node in nodes):
        return [statement]
    whole, size = pair[0].value.id, pair[0].slice.elts[1].upper
    a, b, d = (f"_inspan_half{next(numbers)}" for _ in range(3))
    start: Any = ast.parse(f"{d} = 0; {a}, {b} = {whole}[..., :{d}], {whole}[..., {d}:]").body
    for node in (each for step in start for each in ast.walk(step)):
        ast.copy_location(node, statement)
    start[0].value = size
    names = {pair[0]: a, pair[1]: b}

    class Replacement(ast.NodeTransformer):
        def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
            return ast.Name(names[node], ast.Load()) if node in names else self.generic_visit(node)

    if isinstance(statement.value, ast.Tuple) and tuple(statement.value.elts) == pair:
        statement.value = start[1].value
        return [start[0], statement]
    result: list[ast.stmt] = [*start, Replacement().visit(statement)]
    if isinstance(statement, ast.Assign):  # the views must not keep their tensor alive
        result.append(ast.Delete([ast.Name(name, ast.Del()) for name in (a, b)]))
    return result
