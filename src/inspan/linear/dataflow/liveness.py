"""Which variables a function may still read after each of its statements."""

import ast
from collections.abc import Iterable, Sequence

# Their bodies run later. A list's comprehension runs at once, and is only a read.
_SCOPES = ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.GeneratorExp


def reads_in(*nodes: ast.AST) -> list[str]:
    """Each name, as often as it is read."""
    names = []
    for node in (each for root in nodes for each in ast.walk(root)):
        match node:
            case ast.Name(name, ast.Load() | ast.Del()) | ast.AugAssign(ast.Name(name)):
                names.append(name)
    return names


def stores_in(*nodes: ast.AST) -> set[str]:
    """The names that are bound, by any kind of statement."""
    names = set()
    for node in (each for root in nodes for each in ast.walk(root)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            names.add(name)
    return names


def escaping_names(body: Iterable[ast.stmt]) -> set[str]:
    """The variables that can be read or unbound out of the statements' order."""
    names: set[str] = set()
    for node in (each for statement in body for each in ast.walk(statement)):
        if isinstance(node, _SCOPES):
            names |= {*reads_in(node), *stores_in(node)}
        match node:
            case ast.Global(declared) | ast.Nonlocal(declared):
                names.update(declared)
            case ast.NamedExpr(ast.Name(name)) | ast.ExceptHandler(name=str(name)):
                names.add(name)
    return names


def deleted_in(*nodes: ast.AST) -> set[str]:
    names = (each for root in nodes for each in ast.walk(root) if isinstance(each, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Del)}


def only_unbinds(statement: ast.stmt) -> bool:
    is_del = isinstance(statement, ast.Delete)
    return is_del and all(isinstance(each, ast.Name) for each in ast.iter_child_nodes(statement))


class Liveness:
    """`before` and `after` hold the live variables of each statement outside `try` and `match`.

    A loop's `before` holds for the start of every iteration.
    """

    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self.before: dict[ast.stmt, set[str]] = {}
        self.after: dict[ast.stmt, set[str]] = {}
        self._block(body, set(), set())

    def _block(self, body: Sequence[ast.stmt], live: set[str], at_jump: set[str]) -> set[str]:
        for statement in reversed(body):
            self.after[statement] = live
            self.before[statement] = live = self._statement(statement, live, at_jump)
        return live

    def _statement(self, statement: ast.stmt, live: set[str], at_jump: set[str]) -> set[str]:
        match statement:
            case ast.Return() | ast.Raise():
                return set(reads_in(statement))
            case ast.Assign(targets):
                return live - stores_in(*targets) | set(reads_in(statement))
            case ast.If(test, body, orelse):
                branches = (self._block(branch, live, at_jump) for branch in (body, orelse))
                return set(reads_in(test)).union(*branches)
            case ast.Delete() if only_unbinds(statement):
                return live
            case ast.With(items, body):  # which may swallow an error, and so skip any assignment
                return self._block(body, live, at_jump) | live | set(reads_in(*items))
            case ast.For(target, header, body, []) | ast.While(header as target, body, []):
                head = live | set(reads_in(header, target))
                # What one iteration reads of the last one's variables is found by a first pass.
                head |= self._block(body, head, head)
                return head | self._block(body, head, head)
        jumps = any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(statement))
        return live | set(reads_in(statement)) | (at_jump if jumps else set())
