"""Finds calls that share their input, as q, k and v do, and that may therefore run as one.

The later calls then run early. That is right only if nothing between the first and the last can
change the input. So whatever is called there must get fresh tensors alone: the siblings' results.
"""

import ast
from collections.abc import Sequence

from inspan.linear.dataflow.effects import is_harmless, root_of
from inspan.linear.dataflow.liveness import stores_in

MAX_SIBLINGS = 3
_RESHAPES = {"view", "reshape", "transpose", "permute", "unflatten", "flatten", "contiguous"}


def siblings_from(
    statements: Sequence[ast.stmt], owner: str, variables: set[str]
) -> list[ast.Call]:
    """The calls `owner.layer(x)` on one variable, of which the first is in the first statement."""
    for node in ast.walk(statements[0]):
        if shared := _input_of(node, owner):
            calls = _scan(statements, owner, shared, variables - {owner})
            if len(calls) > 1:
                return calls[:MAX_SIBLINGS]
    return []


def _input_of(node: ast.AST, owner: str) -> str | None:
    match node:
        case ast.Call(ast.Attribute() as callee, [ast.Name(name)], []) if _is_path(callee, owner):
            return name
    return None


def _is_path(node: ast.AST, owner: str) -> bool:
    """Whether it reads no variable but `owner`, so that it can be evaluated early."""
    names = (each.id for each in ast.walk(node) if isinstance(each, ast.Name))
    return root_of(node) == owner and set(names) == {owner}


class _UnsafeError(Exception):
    pass


def _scan(
    statements: Sequence[ast.stmt], owner: str, shared: str, variables: set[str]
) -> list[ast.Call]:
    calls: list[ast.Call] = []
    fresh: set[str] = set()

    def is_inert(node: ast.AST) -> bool:
        return is_harmless(node) and not stores_in(node)

    def is_fresh(node: ast.expr) -> bool:
        """Collects the siblings in the order of evaluation, up to the first unsafe call."""
        match node:
            case ast.Call() if _input_of(node, owner) == shared:
                calls.append(node)
                return True
            case ast.Name(name):
                return name in fresh
            case ast.Constant():
                return True
            case ast.BinOp(left, _, right):
                return any([is_fresh(left), is_fresh(right)])
            case ast.Tuple(items):
                return all([is_fresh(item) for item in items])  # noqa: C419
            case _ if is_inert(node):
                return False
            case ast.Call(ast.Attribute(tensor, method), arguments, keywords) if (
                method in _RESHAPES
            ):
                result = is_fresh(tensor)
                if all(map(is_inert, [*arguments, *keywords])):
                    return result
            case ast.Call(callee, [argument, *others], keywords) if root_of(callee):
                others += [each.value for each in keywords]
                is_method = isinstance(callee, ast.Attribute) and root_of(callee) in variables
                if is_fresh(argument) and not is_method and all(map(is_fresh, others)):
                    return True
        raise _UnsafeError

    try:
        for statement in statements:
            match statement:
                case ast.Assign([ast.Name() | ast.Tuple() as target], value):
                    names = stores_in(target)
                    fresh = fresh | names if is_fresh(value) else fresh - names
                    parts = target.elts if isinstance(target, ast.Tuple) else [target]
                    if names & {shared, owner} or not all(isinstance(p, ast.Name) for p in parts):
                        break
                case ast.Return(ast.expr() as value):
                    is_fresh(value)
                    break
                case _:
                    break
            if not calls:
                break
    except _UnsafeError:
        pass
    return calls
