"""Putting a method's decorators around another function."""

import ast
from collections.abc import Sequence
from functools import update_wrapper
from itertools import pairwise
from types import CellType, FunctionType
from typing import Any

from inspan.linear.dataflow.syntax import UnreadableError, cells_of, definition_of


def layers_of(method: FunctionType) -> list[FunctionType]:
    """The decorators' wrappers from the outside in, and last the function that they wrap."""
    layers = [method]
    while (inner := vars(layers[-1]).get("__wrapped__")) is not None:
        if not isinstance(inner, FunctionType) or not _names_of(inner, layers[-1]):
            raise UnreadableError("has a decorator that hides the function it wraps")
        layers.append(inner)
    return layers


def redecorate(
    layers: Sequence[FunctionType], innermost: FunctionType, method: FunctionType
) -> FunctionType:
    """Copies of the wrappers, around `innermost`.

    A wrapper may check that it is the class's method, as gradient checkpointing does in
    transformers. So the outermost one's copy finds `method` where it found itself.
    """
    function = innermost if innermost is layers[-1] else _dressed_as(layers[-1], innermost)
    for wrapper, wrapped in reversed(list(pairwise(layers))):
        cells, itself = cells_of(wrapper), CellType(method)
        cells |= dict.fromkeys(_names_of(wrapped, wrapper), CellType(function))
        cells |= dict.fromkeys(_names_of(wrapper, wrapper), itself)
        closure = tuple(cells.values())
        function = FunctionType(wrapper.__code__, wrapper.__globals__, None, None, closure)
        if wrapper is not layers[0]:
            itself.cell_contents = function
        _dressed_as(wrapper, function)
    return function


def return_results_unseen(layers: Sequence[FunctionType]) -> bool:
    """Whether every wrapper only ever calls the next as `return function(...)`."""
    try:
        return all(_returns_unseen(wrapper, wrapped) for wrapper, wrapped in pairwise(layers))
    except UnreadableError:
        return False


def _returns_unseen(wrapper: FunctionType, wrapped: FunctionType) -> bool:
    names = _names_of(wrapped, wrapper)

    def resets_context_variable(statement: ast.stmt) -> bool:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "reset"), [ast.Name()])):
                # Transformers has a class of its own, which torch.compile can trace.
                return type(wrapper.__globals__.get(name)).__name__.endswith("ContextVar")
        return False

    def is_unseen(node: ast.AST, is_last: bool) -> bool:
        """With `is_last`, nothing that a layer depends on can change after `node` has returned."""
        parts = list(ast.iter_child_nodes(node))
        match node:
            case ast.Attribute(ast.Name(), "__name__" | "__qualname__"):
                return True
            case ast.Name(name):
                return name not in names
            case ast.Return(ast.Call(ast.Name(), arguments, keywords)) if is_last:
                return all(is_unseen(part, False) for part in (*arguments, *keywords))
            case ast.Try(_, [], [], final) if all(map(resets_context_variable, final)):
                return all(is_unseen(part, is_last) for part in parts)
        return all(is_unseen(part, is_last and isinstance(node, ast.If)) for part in parts)

    return all(is_unseen(statement, True) for statement in definition_of(wrapper).body)


def _names_of(value: Any, function: FunctionType) -> set[str]:
    """The free names by which `function` knows `value`."""
    names = set()
    for name, cell in cells_of(function).items():
        try:
            if cell.cell_contents is value:
                names.add(name)
        except ValueError:  # the variable was never assigned
            continue
    return names


def _dressed_as(original: FunctionType, function: FunctionType) -> FunctionType:
    update_wrapper(function, original)
    function.__defaults__, function.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
    return function
