"""Recovers the syntax tree of a straight-line function by running it on symbols.

That serves functions with no source: lambdas, and modules that are typed at a prompt.
"""

import ast
import dis
import inspect
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import CellType, FunctionType
from typing import Any

# With only this bytecode, a function cannot branch, or store anything but its locals.
_STRAIGHT_LINE_OPCODES = (
    *("RESUME", "NOP", "COPY_FREE_VARS", "RETURN_VALUE", "POP_TOP", "PUSH_NULL", "STORE_FAST"),
    *("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"),
    *("LOAD_METHOD", "KW_NAMES", "PRECALL", "CALL", "BINARY_OP", "UNARY_NEGATIVE"),
    "UNPACK_SEQUENCE",
)
_OPERATORS = {"add": ast.Add, "sub": ast.Sub, "mul": ast.Mult, "truediv": ast.Div, "pow": ast.Pow}


def record(function: FunctionType) -> ast.FunctionDef | None:
    code = function.__code__
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        return None
    steps = list(dis.get_instructions(code))
    if not all(map(_is_recordable, steps)) or "super" in code.co_names:
        return None
    if not all(_may_follow(*pair) for pair in pairwise(step.opname for step in steps)):
        return None
    tape = _Tape(step.argval for step in steps if step.opname == "UNPACK_SEQUENCE")
    names = code.co_varnames[: code.co_argcount]
    closure = tuple(CellType(tape.name(name)) for name in code.co_freevars)
    symbolic = FunctionType(code, {n: tape.name(n) for n in code.co_names}, None, None, closure)
    try:
        tape.statements.append(ast.Return(_node_of(symbolic(*map(tape.name, names)))))
    except (AttributeError, TypeError, ArithmeticError):
        return None
    name = code.co_name if code.co_name.isidentifier() else "function"
    definition: Any = ast.parse(f"def {name}({', '.join(names)}): pass").body[0]
    definition.body = tape.statements
    return ast.increment_lineno(ast.fix_missing_locations(definition), code.co_firstlineno - 1)  # type: ignore[no-any-return]


def _is_recordable(step: dis.Instruction) -> bool:
    is_in_place = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
    unpacks_arguments = step.opname == "CALL_FUNCTION_EX"
    return step.opname.startswith(_STRAIGHT_LINE_OPCODES) and not (is_in_place or unpacks_arguments)


def _may_follow(before: str, after: str) -> bool:
    if after == "UNPACK_SEQUENCE":
        return before.startswith("CALL")
    # An attribute is recorded where it is used, so one that is kept for later might be stale.
    return not (before == "LOAD_ATTR" and after.startswith("STORE"))


class _Tape:
    def __init__(self, unpacked_lengths: Iterator[int]) -> None:
        self.statements: list[ast.stmt] = []
        self.attribute_times: dict[ast.expr, int] = {}  # the count of statements at each read
        self._unpacked_lengths = unpacked_lengths

    def name(self, name: str) -> "_Symbol":
        return _Symbol(self, ast.Name(name, ast.Load()))

    def assign(self, value: ast.expr) -> "_Symbol":
        name = f"_recorded{len(self.statements)}"
        self.statements.append(ast.Assign([ast.Name(name, ast.Store())], value))
        return self.name(name)

    def unpack(self) -> list["_Symbol"]:
        """Gives the last call's result to several names."""
        call: Any = self.statements.pop()
        count = next(self._unpacked_lengths)
        names = [f"_recorded{len(self.statements)}_{index}" for index in range(count)]
        target = ast.Tuple([ast.Name(name, ast.Store()) for name in names], ast.Store())
        self.statements.append(ast.Assign([target], call.value))
        return [self.name(name) for name in names]


class _Symbol:
    """Every attribute of a symbol is a symbol, so its own state is read through `_state`."""

    def __init__(self, tape: _Tape, node: ast.expr) -> None:
        self.state = tape, node

    def __getattribute__(self, name: str) -> "_Symbol":
        tape, node = _state(self)
        attribute = ast.Attribute(node, name, ast.Load())
        tape.attribute_times[attribute] = len(tape.statements)
        return _Symbol(tape, attribute)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> "_Symbol":
        tape, node = _state(self)
        named = [ast.keyword(name, _node_of(value)) for name, value in keywords.items()]
        return tape.assign(ast.Call(node, [*map(_node_of, arguments)], named))

    def __iter__(self) -> Iterator["_Symbol"]:
        return iter(_state(self)[0].unpack())

    def __neg__(self) -> "_Symbol":
        tape, node = _state(self)
        return tape.assign(ast.UnaryOp(ast.USub(), node))


def _state(symbol: _Symbol) -> tuple[_Tape, ast.expr]:
    return object.__getattribute__(symbol, "state")  # type: ignore[no-any-return]


def _node_of(value: Any) -> ast.expr:
    if type(value) is not _Symbol:
        return ast.Constant(value)
    tape, node = _state(value)
    if tape.attribute_times.get(node, len(tape.statements)) != len(tape.statements):
        raise TypeError("An attribute is recorded where it is used, and a call came in between.")
    return node


def _operator(kind: type[ast.operator], is_reflected: bool) -> Callable[[_Symbol, Any], _Symbol]:
    def method(self: _Symbol, other: Any) -> _Symbol:
        left, right = map(_node_of, (other, self) if is_reflected else (self, other))
        return _state(self)[0].assign(ast.BinOp(left, kind(), right))

    return method


for _name, _kind in _OPERATORS.items():
    setattr(_Symbol, f"__{_name}__", _operator(_kind, is_reflected=False))
    setattr(_Symbol, f"__r{_name}__", _operator(_kind, is_reflected=True))
