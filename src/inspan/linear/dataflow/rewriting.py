"""Rewrites a method, so that a layer's GEMM can wait until the reader of its output is known.

    h = self.fc(x)              h = (_r := flow.route((), self.fc, x)).pop()(_r.pop())
    return x + h                return flow.add(x, h)

`flow` is a `fusing.flow.Flow`. Its `route` gives the function to call and that function's argument.
So what does not fuse is still called from the user's own frame, where tracebacks and torch.compile
expect it. For a plain layer, that call returns a deferred value in place of a tensor.

The rewritten method keeps two rules, on every branch:

1. A deferred value has one reader, which is an operation of `flow`. Any other read, and any read
   of a variable that may be read again, gets the tensor.
2. Nothing is deferred while other code runs, since that might change the layer's operands.
"""

import ast
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from inspan.linear.dataflow.effects import is_harmless, root_of
from inspan.linear.dataflow.expressions import ExpressionRewriter, assign, load, operation
from inspan.linear.dataflow.liveness import (
    Liveness,
    deleted_in,
    escaping_names,
    only_unbinds,
    reads_in,
    stores_in,
)
from inspan.linear.dataflow.normal_form import normal_form
from inspan.linear.dataflow.siblings import siblings_from
from inspan.linear.dataflow.splits import Split, split_of
from inspan.linear.dataflow.syntax import UnreadableError, parameters_of

_READS_VARIABLES = {"locals", "vars", "dir", "eval", "exec", "breakpoint"}
_READS_FRAMES = {"currentframe", "_getframe", "set_trace"}
# Another context manager might swallow an error, and so leave a deferred value in a variable.
_CONTEXTS = "autocast", "grad", "grad_enabled", "inference_mode", "record_function", "sdpa_kernel"


class Rewritten(NamedTuple):
    definition: ast.FunctionDef
    formulas: dict[str, ast.FunctionDef]  # the free names that it needs, besides FLOW
    reasons: dict[ast.stmt, str]  # why these statements compute a deferred value


def rewrite(definition: ast.FunctionDef, *, takes: bool, gives: bool) -> Rewritten:
    """With `takes`, its first argument may be a deferred value. With `gives`, so may its result."""
    for node in ast.walk(definition):
        if isinstance(node, ast.Call) and (name := _introspection(node.func)):
            raise UnreadableError(f"calls {name}, which can read any of its variables")
    if not (definition.args.posonlyargs or definition.args.args):
        raise UnreadableError("has no parameter for self")
    definition = normal_form(definition)
    rewriter = _StatementRewriter(definition, takes, gives)
    definition.body = rewriter.block(definition.body)
    return Rewritten(definition, rewriter.formulas, rewriter.reasons)


def takes_deferred(definition: ast.FunctionDef) -> str | None:
    """The parameter after `self`, if it may hold a deferred value."""
    positional = [each.arg for each in (*definition.args.posonlyargs, *definition.args.args)]
    is_free = len(positional) > 1 and positional[1] not in escaping_names(definition.body)
    return positional[1] if is_free else None


class _StatementRewriter(ExpressionRewriter):
    def __init__(self, definition: ast.FunctionDef, takes: bool, gives: bool) -> None:
        super().__init__(definition)
        self._gives = gives
        self._liveness = Liveness(definition.body)
        self._escaping = escaping_names(definition.body) | {self._owner}
        self._deleted = deleted_in(definition)
        # These variables have a value on every path to the current statement.
        self._bound = set(parameters_of(definition)) - self._deleted
        if takes and (first := takes_deferred(definition)):
            self._waiting.add(first)

    def block(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        result = []
        for index, statement in enumerate(body):
            self._waiting &= self._liveness.before[statement]
            for each in *self._group(body[index:]), *self._statement(statement):
                result.append(
                    each if hasattr(each, "lineno") else ast.copy_location(each, statement)
                )
            self._waiting &= self._liveness.after[statement]
        return result

    def _group(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        siblings = siblings_from(statements, self._owner, self._variables)
        if siblings is None or any(call in self._groups for call in siblings.calls):
            return []
        calls = siblings.calls
        (shared,) = reads_in(calls[0].args[0])
        if shared in self._escaping:
            return []
        self._begin(calls, set())
        self._compute([shared])
        name = self._new_name("group")
        self._groups |= {call: (name, index) for index, call in enumerate(calls)}
        callees = [call.func for call in calls], siblings.between
        lists = (ast.Tuple(each, ast.Load()) for each in callees)
        group = operation("group", load(shared), *lists, ast.Constant(siblings.meet))
        return [*self._prelude, assign(name, group)]

    def _statement(self, statement: ast.stmt) -> list[ast.stmt]:
        live = self._liveness.after[statement]
        match statement:
            case ast.If():
                return self._if(statement)
            case ast.For(orelse=[]) | ast.While(orelse=[]):
                return self._loop(statement)
            case ast.With(items) if all(map(_is_known_context, items)):
                return self._with(statement)
            case ast.Assign([target]):
                self._begin([statement], live - stores_in(target))
                statement.value = self._assigned(target, statement.value)
            case ast.Return(ast.expr() as value):
                self._begin([statement], set())
                statement.value = self._returned(value)
                self._temporaries.clear()
            case ast.AugAssign(target, _, value):
                self._begin([statement], live)
                self._opaque(target)
                self._compute(stores_in(target))
                statement.value = self._tensor(value)
                self._effect()
            case ast.Delete() if only_unbinds(statement):
                self._waiting -= stores_in(statement)
                return [statement]
            case ast.Expr(ast.Constant()) | ast.Pass():
                return [statement]
            case _:
                self._begin([statement], live)
                self._effect()
        # A temporary must not keep its tensor alive.
        unbinds = [ast.Delete([ast.Name(name, ast.Del())]) for name in self._temporaries]
        return [*self._prelude, statement, *unbinds]

    def _assigned(self, target: ast.expr, value: ast.expr) -> ast.expr:
        parts = target.elts if isinstance(target, ast.Tuple) else [target]
        names = [part.id for part in parts if isinstance(part, ast.Name)]
        deferred: list[str] = []
        if len(names) < len(parts) or len(set(names)) < len(names) or self._escaping & set(names):
            self._opaque(target)
            value = self._tensor(value)
            self._effect()
        elif isinstance(target, ast.Name):
            value, is_deferred = self._expression(value)
            deferred = names if is_deferred else []
        elif len(names) == 2 and (split := split_of(value)) and self._may_be_deferred(split.whole):
            value, deferred = self._halves(split), names
        else:
            value, is_deferred = self._expression(value)
            if is_deferred:
                value, deferred = operation("unpack", value), names[:1]
        self._waiting = self._waiting - stores_in(target) | set(deferred)
        self._bound |= stores_in(target) - self._deleted
        return value

    def _may_be_deferred(self, node: ast.expr) -> bool:
        is_waiting = isinstance(node, ast.Name) and node.id in self._waiting
        return is_waiting or isinstance(node, ast.Call)

    def _halves(self, split: Split) -> ast.expr:
        whole = split.whole
        if isinstance(whole, ast.Name):
            self._take(whole.id, split.reads)
        else:
            whole, _ = self._expression(whole)
        self._opaque(split.size)
        self._opaque(split.dim)
        how = ast.Constant(split.method), split.size, split.dim, ast.Constant(split.keywords)  # type: ignore[arg-type]
        return operation("halves", self._others(), whole, *how)

    def _returned(self, value: ast.expr) -> ast.expr:
        match value:
            case ast.Tuple([first, *others]) if self._gives and not isinstance(first, ast.Starred):
                if all(map(is_harmless, others)):
                    first, _ = self._expression(first)
                    return operation("pack", first, *map(self._tensor, others))
        return self._expression(value)[0] if self._gives else self._tensor(value)

    def _if(self, statement: ast.If) -> list[ast.stmt]:
        branches = [statement.body, statement.orelse]
        after = self._liveness.after[statement]
        starts = (self._liveness.before[b[0]] if b else after for b in branches)
        self._begin([statement.test], set().union(*starts))
        self._opaque(statement.test)
        prelude, waiting, bound = self._prelude, self._waiting, self._bound
        ends = []
        for branch in branches:
            self._waiting, self._bound = set(waiting), set(bound)
            branch[:] = self.block(branch)
            if not (branch and isinstance(branch[-1], ast.Return | ast.Raise)):
                ends.append((branch, self._waiting & after, self._bound))
        self._bound = set.intersection(*(end[2] for end in ends)) if ends else bound
        for branch, self._waiting, _ in ends:
            branch += self._computed(self._waiting - self._bound)
        self._waiting = set().union(*(end[1] for end in ends))
        return [*prelude, statement]

    def _loop(self, loop: ast.For | ast.While) -> list[ast.stmt]:
        """A value stays deferred from one iteration to the next only in a loop over submodules."""
        carried: set[str] = set()
        if isinstance(loop, ast.For) and root_of(loop.iter) == self._owner:
            carried = stores_in(*loop.body) & self._bound & self._liveness.before[loop]
            carried -= {*self._escaping, *stores_in(loop.target), *reads_in(loop.iter, loop.target)}
        prelude, bound = self._computed(self._waiting - carried), set(self._bound)
        self._waiting = set(carried)
        loop.body = self.block(loop.body)
        loop.body += self._computed(self._waiting - carried)
        if carried and isinstance(loop, ast.For):
            # Any other iterator runs code of its own between the iterations.
            items, runs_code = self._new_name("items"), self._new_name("runs_code")
            prelude.append(assign(items, loop.iter))
            prelude.append(assign(runs_code, operation("runs_code", load(items))))
            for statements in prelude, loop.body:
                computed = [assign(n, operation("real", load(n))) for n in sorted(carried)]
                statements.append(ast.If(load(runs_code), computed, []))
            loop.iter = load(items)
        self._waiting, self._bound = carried, bound
        return [*prelude, loop]

    def _with(self, statement: ast.With) -> list[ast.stmt]:
        prelude = self._computed(self._waiting)
        gives, self._gives = self._gives, False
        statement.body = self.block(statement.body)
        statement.body += self._computed(self._waiting)
        self._gives = gives
        return [*prelude, statement]

    def _computed(self, names: Iterable[str]) -> list[ast.stmt]:
        self._begin([], set())
        self._compute(names)
        return self._prelude


def _introspection(callee: ast.expr) -> str | None:
    match callee:
        case ast.Name(name) if name in _READS_VARIABLES:
            return name
        case ast.Name(name) | ast.Attribute(_, name) if name in _READS_FRAMES:
            return name
    return None


def _is_known_context(item: ast.withitem) -> bool:
    match item:
        case ast.withitem(ast.Call(ast.Name(name) | ast.Attribute(_, name)), None):
            return name.endswith(_CONTEXTS)
    return False
