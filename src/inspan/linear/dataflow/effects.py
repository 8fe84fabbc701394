"""Which expressions cannot change a tensor, a layer or one of torch's modes."""

import ast

_QUERY_FUNCTIONS = {"len", "isinstance", "hasattr", "getattr"}
_QUERY_METHODS = {"dim", "size", "numel"}


def is_harmless(node: ast.AST) -> bool:
    """Whether it calls nothing but queries, such as `x.size(0)` and `torch.jit.is_tracing()`."""
    return all(_is_query(each) for each in ast.walk(node) if isinstance(each, ast.Call))


def root_of(node: ast.AST) -> str | None:
    """The variable at the start of a chain of attributes and subscripts that calls nothing."""
    if any(isinstance(each, ast.Call | ast.NamedExpr) for each in ast.walk(node)):
        return None
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _is_query(call: ast.Call) -> bool:
    match call.func:
        case ast.Name(name) if name in _QUERY_FUNCTIONS:
            return True
        case ast.Attribute(_, name) if name in _QUERY_METHODS:
            return True
        case ast.Name(name) | ast.Attribute(_, name):
            return name.startswith("is_") and not (call.args or call.keywords)
    return False
