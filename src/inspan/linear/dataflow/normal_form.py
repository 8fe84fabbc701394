"""Spells out Python's shorthands, so that the analysis meets fewer kinds of statement."""

import ast
import copy
from typing import Any

from inspan.linear.dataflow.effects import root_of
from inspan.linear.dataflow.liveness import reads_in, stores_in


def normal_form(definition: ast.FunctionDef) -> ast.FunctionDef:
    """A copy that computes the same."""
    result = copy.deepcopy(definition)
    _Normaliser().generic_visit(result)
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
