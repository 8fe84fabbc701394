"""Finds expressions of one tensor that may be activations, such as `h * sigmoid(1.702 * h)`."""

import ast
import copy
from typing import Any, NamedTuple

from inspan.linear.dataflow.effects import root_of
from inspan.linear.dataflow.liveness import reads_in, stores_in
from inspan.linear.dataflow.normal_form import substitute

_METHODS = {"relu", "relu_", "square", "pow"}
_OPERAND = "_inspan_operand"


class Formula(NamedTuple):
    operand: ast.expr
    reads: int  # how often the operand is read
    body: ast.expr  # the expression, with a name in the operand's place

    def applied_to(self, operand: ast.expr) -> ast.expr:
        return substitute(self.body, _OPERAND, operand)

    def definition(self, owner: str) -> ast.FunctionDef:
        """A function of the operand and the method's `self`."""
        definition: Any = ast.parse(f"def formula({_OPERAND}, {owner}): return").body[0]
        definition.body[0].value = self.body
        for node in definition, definition.body[0]:
            ast.copy_location(node, self.body)
        return definition  # type: ignore[no-any-return]


def formula_of(node: ast.expr, owner: str, variables: set[str]) -> Formula | None:
    """Besides its operand, a formula reads only constants, globals and attributes of `owner`."""
    variables = variables - {owner}

    def is_fixed(*parts: ast.AST) -> bool:
        calls = (each for part in parts for each in ast.walk(part) if isinstance(each, ast.Call))
        return not (variables & set(reads_in(*parts)) or stores_in(*parts) or any(calls))

    name = ast.Name(_OPERAND, ast.Load())
    body: Any = copy.copy(node)
    match node:
        case ast.Call(ast.Attribute(operand, method), arguments, keywords) if (
            method in _METHODS and not is_fixed(operand) and is_fixed(*arguments, *keywords)
        ):
            body.func = ast.Attribute(name, method, ast.Load())
            return Formula(operand, 1, body)
        case ast.Call(callee, [operand, *others], keywords) if (
            root_of(callee) not in (None, owner)
            and not isinstance(operand, ast.Starred)
            and is_fixed(callee, *others, *keywords)
        ):
            body.args = [name, *others]
            return Formula(operand, 1, body)
        case ast.BinOp(operand, ast.Pow(), ast.Constant()):
            body.left = name
            return Formula(operand, 1, body)
        case ast.BinOp(_, ast.Mult() | ast.Div()) if not stores_in(node):
            reads = [each for each in reads_in(node) if each in variables]
            if len(reads) > 1 and len(set(reads)) == 1 and _is_self_contained(node, owner):
                operand = ast.copy_location(ast.Name(reads[0], ast.Load()), node)
                return Formula(operand, len(reads), substitute(node, reads[0], name))
    return None


def _is_self_contained(node: ast.expr, owner: str) -> bool:
    """Whether it can move to a function of its own, and hides no call of a layer."""
    for each in ast.walk(node):
        is_call = isinstance(each, ast.Call) and root_of(each.func) in (owner, "super")
        if is_call or isinstance(each, ast.Lambda):
            return False
    return True
