"""Finds calls that share their input, as q, k and v do, and that may therefore run as one.

The later calls then run early. That is right only if nothing between the first and the last can
change the input or a weight. So whatever is called there gets only the siblings' fresh results, and
is either a function of torch's or a submodule, which is checked when the method runs.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from inspan.linear.dataflow.effects import is_harmless, root_of
from inspan.linear.dataflow.liveness import reads_in, stores_in

MAX_SIBLINGS = 3
_RESHAPES = {"view", "reshape", "transpose", "permute", "unflatten", "flatten", "contiguous"}
_LIBRARIES = {"torch", "nn", "F", "functional", "einops", "rearrange"}


class Siblings(NamedTuple):
    calls: list[ast.Call]
    between: list[ast.expr]  # the submodules that are called before the last sibling
    meet: bool  # whether one operation reads all their results


def siblings_from(
    statements: Sequence[ast.stmt], owner: str, variables: set[str]
) -> Siblings | None:
    """The calls `owner.layer(x)` on one variable, of which the first is in the first statement."""
    if not isinstance(statements[0], ast.Assign | ast.Return):
        return None
    for node in ast.walk(statements[0]):
        if shared := _input_of(node, owner):
            scan = _Scan(owner, shared, variables)
            with suppress(_UnsafeError):
                scan.run(statements)
            meeting = _meeting(scan.calls, statements) if len(scan.calls) > 1 else None
            # Two layers that are multiplied are likely a gate, which has a kernel of its own.
            is_gate = isinstance(meeting, ast.BinOp) and isinstance(meeting.op, ast.Mult)
            if len(scan.calls) > 1 + is_gate:
                return Siblings(scan.calls, scan.between, meeting is not None)
    return None


def share_input(nodes: Sequence[ast.expr], owner: str) -> bool:
    """Whether all are calls `owner.layer(x)` on one variable."""
    inputs = {_input_of(node, owner) for node in nodes}
    return len(inputs) == 1 and None not in inputs


def _input_of(node: ast.AST, owner: str) -> str | None:
    match node:
        case ast.Call(ast.Attribute() as callee, [ast.Name(name)], []) if _is_path(callee, owner):
            return name
    return None


def _is_path(node: ast.AST, owner: str) -> bool:
    """Whether it reads no variable but `owner`, so that it can be evaluated early."""
    return root_of(node) == owner and set(reads_in(node)) == {owner}


def _is_inert(node: ast.AST) -> bool:
    return is_harmless(node) and not stores_in(node)


class _UnsafeError(Exception):
    pass


class _Scan:
    """Collects the siblings in the order of evaluation, up to the first unsafe step."""

    def __init__(self, owner: str, shared: str, variables: set[str]) -> None:
        self.calls: list[ast.Call] = []
        self.between: list[ast.expr] = []
        self._owner, self._shared, self._libraries = owner, shared, _LIBRARIES - variables
        self._since_last: list[ast.expr] = []
        self._fresh: set[str] = set()

    def run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            if not isinstance(statement, ast.Assign | ast.Return) or statement.value is None:
                return
            is_fresh = self._is_fresh(statement.value)
            match statement:
                case ast.Assign([ast.Name() | ast.Tuple() as target]) if not reads_in(target):
                    names = stores_in(target)
                    self._fresh = self._fresh | names if is_fresh else self._fresh - names
                    if self.calls and not names & {self._shared, self._owner}:
                        continue
            return

    def _is_fresh(self, node: ast.expr) -> bool:
        match node:
            case ast.Call() if _input_of(node, self._owner) == self._shared:
                if len(self.calls) == MAX_SIBLINGS:
                    raise _UnsafeError
                self.calls.append(node)
                self.between, self._since_last = self.between + self._since_last, []
                return True
            case ast.Name(name):
                return name in self._fresh
            case ast.Constant():
                return True
            case ast.BinOp(left, _, right):
                return any([self._is_fresh(left), self._is_fresh(right)])
            case ast.Tuple(items):
                return all([self._is_fresh(item) for item in items])  # noqa: C419
            case _ if _is_inert(node):
                return False
            case ast.Call(ast.Attribute(tensor, name), arguments, keywords) if (
                name in _RESHAPES and root_of(tensor) not in {self._owner, *self._libraries}
            ):
                result = self._is_fresh(tensor)
                if all(map(_is_inert, [*arguments, *keywords])):
                    return result
            case ast.Call(callee, [first, *others], keywords) if self._is_fresh(first):
                others += [each.value for each in keywords]
                if _is_path(callee, self._owner) and not others:
                    self._since_last.append(callee)
                    return True
                is_fixed = all(_is_path(e, self._owner) or self._is_fresh(e) for e in others)
                writes = any(each.arg == "out" for each in keywords)
                is_library = root_of(callee) in self._libraries and reads_in(first)
                if is_library and is_fixed and not writes:
                    return True
        raise _UnsafeError


def _meeting(calls: Sequence[ast.Call], statements: Sequence[ast.stmt]) -> ast.AST | None:
    """The first operation that reads all their results. A backward pass then takes in all."""
    sources: dict[str, set[ast.AST]] = defaultdict(set)

    def sources_of(node: ast.AST) -> set[ast.AST]:
        return {*calls}.intersection(ast.walk(node)).union(*(sources[n] for n in reads_in(node)))

    for node in (each for statement in statements for each in _in_order(statement)):
        match node:
            case ast.Call() | ast.BinOp() if len(sources_of(node)) == len(calls):
                return node
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                found = [*map(sources_of, values)]
                for target, each in zip(targets, found, strict=False):
                    sources |= dict.fromkeys(stores_in(target), each)
            case ast.Assign([target], value):
                sources |= dict.fromkeys(stores_in(target), sources_of(value))
    return None


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    """Each node after its parts."""
    for part in ast.iter_child_nodes(node):
        yield from _in_order(part)
    yield node
