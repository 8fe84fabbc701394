"""From a function to its syntax tree, and from a changed tree to a function."""

import __future__

import ast
import copy
import dis
import inspect
import linecache
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from types import CellType, CodeType, FunctionType
from typing import Any

from inspan.linear.dataflow.recording import record

# Whether a call loads a method or an attribute depends on the imports in the rest of its file.
_CALL_OPCODES = "PUSH_NULL", "EXTENDED_ARG", "NOP"
_known: dict[tuple[CodeType, str], ast.FunctionDef | None] = {}


class UnreadableError(Exception):
    """A function cannot be analysed. The message completes a sentence that begins with its name."""


def definition_of(function: FunctionType) -> ast.FunctionDef:
    """The function's `def`, with no decorators, defaults or annotations. It must not be changed."""
    code = function.__code__
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise UnreadableError("is a generator or a coroutine")
    if (key := (code, code.co_filename)) not in _known:
        source = "".join(linecache.getlines(code.co_filename, function.__globals__))
        _known[key] = _find(code, source) or record(function)
    if definition := _known[key]:
        return definition
    raise UnreadableError("has no source code, or not the one that it was compiled from")


def function_from(
    definition: ast.FunctionDef, like: FunctionType, values: Mapping[str, Any]
) -> FunctionType:
    """A function with the file, globals and closure of `like`, which also sees `values`."""
    cells = cells_of(like) | {name: CellType(value) for name, value in values.items()}
    code = _compile(definition, like.__code__, tuple(cells))
    _known[code, code.co_filename] = definition
    closure = tuple(cells[name] for name in code.co_freevars)
    return FunctionType(code, like.__globals__, definition.name, None, closure)


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def parameters_of(definition: ast.FunctionDef) -> list[str]:
    """The names that a call binds, the positional ones first."""
    given = definition.args
    every = *given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg
    return [each.arg for each in every if each]


def _find(code: CodeType, source: str) -> ast.FunctionDef | None:
    """The file may have changed since its import, so the tree must compile to the same code."""
    found = _definitions(source).get((code.co_name, code.co_firstlineno))
    if found is None:
        return None
    definition = copy.deepcopy(found)
    definition.decorator_list, definition.returns = [], None
    given = definition.args
    given.defaults, given.kw_defaults = [], [None] * len(given.kwonlyargs)
    for node in ast.walk(given):
        if isinstance(node, ast.arg):
            node.annotation = None
    # Pytest compiles assertions to other code.
    assertions = (node for node in ast.walk(definition) if isinstance(node, ast.Assert))
    ignored = {n for a in assertions for n in range(a.lineno, (a.end_lineno or a.lineno) + 1)}
    try:
        again = _compile(definition, code, code.co_freevars)
    except SyntaxError:
        return None
    return definition if _fingerprint(again, ignored) == _fingerprint(code, ignored) else None


@lru_cache(maxsize=16)
def _definitions(source: str) -> dict[tuple[str, int], ast.FunctionDef]:
    """By name and first line, which is that of the first decorator."""
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):
        return {}
    found = (node for node in nodes if isinstance(node, ast.FunctionDef))
    return {(f.name, min([f.lineno, *(d.lineno for d in f.decorator_list)])): f for f in found}


def _compile(definition: ast.FunctionDef, like: CodeType, free_names: tuple[str, ...]) -> CodeType:
    """Compiles it in a function, for the free names, and a class, for the mangling of `__names`."""
    scopes = like.co_qualname.split(".")
    owners = [a for a, b in pairwise(scopes) if "<locals>" not in (a, b)]
    owner = owners[-1] if owners and owners[-1].isidentifier() else "_"
    # The class's own name must stay what it was: a global, or else one of the free names.
    scope = "pass" if owner in free_names else f"global {owner}"
    module: Any = ast.parse(f"def _({', '.join(free_names)}):\n {scope}\n class {owner}: pass")
    module.body[0].body[1].body = [definition]
    flags = like.co_flags & __future__.annotations.compiler_flag
    code: CodeType = compile(
        ast.fix_missing_locations(module), like.co_filename, "exec", flags, True
    )
    for _ in "module", "function", "class":
        code = next(each for each in code.co_consts if isinstance(each, CodeType))
    return code.replace(co_qualname=like.co_qualname)


def _fingerprint(code: CodeType, ignored_lines: set[int]) -> list[Any]:
    """Every operation and operand. The variables' places in the file stand in for jump targets."""
    marks: list[Any] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
    for step in dis.get_instructions(code):
        place = step.positions or dis.Positions()
        if place.lineno in ignored_lines or step.opname in _CALL_OPCODES:
            continue
        if isinstance(step.argval, CodeType):
            marks += _fingerprint(step.argval, ignored_lines)
        elif step.opcode in dis.haslocal:
            marks.append((step.argval, place))
        elif step.opcode not in dis.hasjrel and place.col_offset is not None:
            operand = sorted(map(repr, v)) if isinstance(v := step.argval, frozenset) else repr(v)
            marks.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), operand))
    return marks
