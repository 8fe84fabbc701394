"""The rewritten forms of a method."""

import ast
import dis
import inspect
from functools import cache, lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from inspan.linear.conversion import is_layer
from inspan.linear.dataflow import expressions, rewriting
from inspan.linear.dataflow.decorators import layers_of, return_results_unseen
from inspan.linear.dataflow.syntax import definition_of, function_from
from inspan.linear.fusing.callees import SKIPPED
from inspan.linear.fusing.flow import FLOW
from inspan.linear.modules import MLP, GatedMLP
from inspan.linear.parallel.parts import SplitLinear

_formulas: dict[tuple[FunctionType, str], FunctionType] = {}


class Form(NamedTuple):
    definition: ast.FunctionDef
    function: Any  # without the method's decorators
    formulas: dict[str, FunctionType]
    reasons: dict[ast.stmt, str]
    takes_deferred: bool


def may_rewrite(module: nn.Module) -> bool:
    """Whether the module can take a subclass, and might gain from one."""
    kind: Any = getattr(type(module), "_unfused_class", type(module))
    # Scripted and traced modules pickle themselves, and parametrizations replace the class.
    manages_class = (
        kind.__reduce__ is not object.__reduce__
        or kind.__reduce_ex__ is not object.__reduce_ex__
        or hasattr(kind, "cls_to_become")
        or is_parametrized(module)
        or _calls_super_by_type(kind)
    )
    return not (manages_class or is_layer(module) or is_inspans(module) or SKIPPED in vars(module))


@lru_cache(maxsize=1024)
def _calls_super_by_type(kind: type) -> bool:
    """In a subclass, `super(type(self), self).forward` would call itself for ever."""
    for method in map(inspect.unwrap, _methods(kind).values()):
        if isinstance(method, FunctionType) and "super" in method.__code__.co_names:
            steps = (step for step in dis.get_instructions(method) if "LOAD" in step.opname)
            loads = " ".join(str(step.argval) for step in steps if step.opname != "LOAD_DEREF")
            if "super type self" in loads or "super self __class__" in loads:
                return True
    return False


def is_inspans(module: nn.Module) -> bool:
    """Whether it is one of Inspan's own modules, which fuse their layers themselves."""
    return isinstance(module, MLP | GatedMLP | SplitLinear)


def methods_of(module: nn.Module, kind: type) -> dict[str, FunctionType]:
    """`forward`, and each other method of the class that names a submodule."""
    return {
        name: method
        for name, method in _methods(kind).items()
        if getattr(kind, name) is method
        and (name == "forward" or module._modules.keys() & _names_in(method))
    }


def _methods(kind: type) -> dict[str, FunctionType]:
    bases = (base for base in reversed(kind.__mro__) if base not in nn.Module.__mro__)
    members = {name: member for base in bases for name, member in vars(base).items()}
    return {
        name: member
        for name, member in members.items()
        if isinstance(member, FunctionType) and not name.endswith("__")
    }


def _names_in(method: FunctionType) -> set[str]:
    code = getattr(inspect.unwrap(method), "__code__", None)
    return set(code.co_names) if code else set()


def outer_form(method: FunctionType) -> Form:
    """The form for any caller. It raises `UnreadableError` if the method cannot be analysed."""
    function = layers_of(method)[-1]
    return _form(function, function.__code__, False, False)


def inner_form(method: FunctionType) -> Form | None:
    """The form for another rewritten method, unless a decorator would see its deferred result."""
    layers = tuple(layers_of(method))
    if not _return_results_unseen(layers):
        return None
    return _form(layers[-1], layers[-1].__code__, len(layers) == 1, True)


@cache
def _return_results_unseen(layers: tuple[FunctionType, ...]) -> bool:
    return return_results_unseen(layers)


@cache
def _form(function: FunctionType, code: CodeType, takes: bool, gives: bool) -> Form:
    """A notebook may replace a function's `code`, so that is part of the cache's key."""
    original = definition_of(function)
    definition, formulas, reasons = rewriting.rewrite(original, takes=takes, gives=gives)
    made: dict[str, Any] = {name: _formula(each, function) for name, each in formulas.items()}
    rewritten = function_from(definition, function, made | {expressions.FLOW: FLOW})
    takes = takes and rewriting.takes_deferred(definition) is not None
    return Form(definition, rewritten, made, reasons, takes)


def _formula(definition: ast.FunctionDef, method: FunctionType) -> FunctionType:
    """Both forms of a method share their formulas, and so what was learnt about them."""
    if (key := (method, ast.dump(definition))) not in _formulas:
        _formulas[key] = function_from(definition, method, {})
    return _formulas[key]
