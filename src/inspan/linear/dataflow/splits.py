"""Finds the ways of cutting a tensor in two, as a gated layer does with one projection."""

import ast
from typing import NamedTuple

from inspan.linear.dataflow.effects import is_harmless
from inspan.linear.dataflow.liveness import reads_in

_METHODS = "chunk", "tensor_split", "split"


class Split(NamedTuple):
    whole: ast.expr
    reads: int  # how often `whole` is read
    method: str  # "chunk", "tensor_split", "split" or "slices"
    size: ast.expr
    dim: ast.expr
    keywords: tuple[str | None, ...] = ()  # the names by which the last of those two are passed


def split_of(node: ast.expr) -> Split | None:
    match node:
        case ast.Tuple([first, second]) if bound := boundary_of(first, second):
            assert isinstance(first, ast.Subscript)
            if not set(reads_in(first.value)) & set(reads_in(bound)):
                return Split(first.value, 2, "slices", bound, ast.Constant(-1))
        case ast.Call(ast.Attribute(whole, method), arguments, keywords) if method in _METHODS:
            given = [*arguments, *(each.value for each in keywords)]
            if isinstance(whole, ast.Name) and whole.id == "torch" and arguments:
                whole, *given = given
            names = tuple(each.arg for each in keywords)
            is_usual = names in ((), ("dim",), ("chunks", "dim")) and len(given) == 2
            is_plain = not any(isinstance(each, ast.Starred) for each in arguments)
            if is_usual and is_plain and all(map(is_harmless, given)):
                return Split(whole, 1, method, given[0], given[1], names)
    return None


def boundary_of(first: ast.AST, second: ast.AST) -> ast.expr | None:
    """`d`, if the two are `h[..., :d]` and `h[..., d:]` for a variable `h`."""
    match _last_slice(first), _last_slice(second):
        case (one, ast.Slice(None, ast.expr() as end, None)), (other, ast.Slice(start, None, None)):
            if one == other and start and ast.dump(start) == ast.dump(end) and is_harmless(end):
                return end
    return None


def _last_slice(node: ast.AST) -> tuple[str, ast.Slice] | None:
    match node:
        case ast.Subscript(ast.Name(name), ast.Tuple([ast.Constant(dots), ast.Slice() as last])):
            return (name, last) if dots is ... and isinstance(node.ctx, ast.Load) else None
    return None
