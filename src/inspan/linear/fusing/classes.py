"""The subclasses that hold a module's rewritten methods, or a norm's fused `forward`."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, update_wrapper
from inspect import Signature
from types import FunctionType
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from inspan.core.out_of_memory import raise_if_out_of_memory
from inspan.core.subclasses import is_sharded, stand_in
from inspan.linear.bare import is_replaced
from inspan.linear.dataflow.decorators import layers_of, redecorate
from inspan.linear.dataflow.syntax import UnreadableError
from inspan.linear.functional import is_host_bound_in_training, is_host_bound_when_compiled
from inspan.linear.fusing.flow import ENTRIES, Entry
from inspan.linear.fusing.methods import inner_form, outer_form
from inspan.linear.fusing.norm_calls import norm_method
from inspan.linear.fusing.norms import learn_norm
from inspan.linear.fusing.rehearsal import ORIGINAL_METHODS, Rehearsal

_USUAL_EXPANSION = 4  # of a hidden layer's width over its input's


class _PlainSignature(Signature):
    """Its parameters are a dictionary, since torch.compile cannot trace a stored mapping proxy."""

    def __init__(self, parameters: Any = None, **options: Any) -> None:
        self._parameters = {each.name: each for each in parameters or ()}
        self._return_annotation = options.get("return_annotation", Signature.empty)


def set_fused_methods(module: nn.Module, names: Iterable[str]) -> None:
    """Gives the module the class in which just these methods are rewritten."""
    _set_class(module, fused_class(original_class(type(module)), *names))


def set_fused_norm(module: nn.Module) -> None:
    _set_class(module, _norm_class(original_class(type(module))))


def _set_class(module: nn.Module, after: Any) -> None:
    if after is not type(module):
        for name in {*getattr(after, "_fused_methods", ()), *fused_methods(module)}:
            if not is_replaced(module, name):
                # A removed wrapper leaves the old method on the instance, where it hides the new.
                vars(module).pop(name, None)
        module.__class__ = after


def fused_methods(module: nn.Module) -> tuple[str, ...]:
    return getattr(type(module), "_fused_methods", ())


def original_class(kind: Any) -> Any:
    if "_unfused_class" in vars(kind):
        return kind._unfused_class
    return _without_fused_base(kind) if hasattr(kind, "_unfused_class") else kind


@cache
def _without_fused_base(kind: Any) -> Any:
    """Makes anew the subclass that a wrapper or a parametrization made of a fused class."""
    members = {k: v for k, v in vars(kind).items() if k not in ("__dict__", "__weakref__")}
    return type(kind)(kind.__name__, tuple(map(original_class, kind.__bases__)), members)


def fused_class(original: type, *names: str) -> Any:
    methods = []
    for name in sorted(names):
        # A pickle may name a method that has changed since, or is gone.
        with suppress(UnreadableError):
            if isinstance(method := getattr(original, name, None), FunctionType):
                methods.append((name, method, outer_form(method).function))
    return _fused_class(original, *methods) if methods else original


@cache
def _fused_class(original: Any, *methods: tuple[str, FunctionType, FunctionType]) -> Any:
    names = tuple(name for name, *_ in methods)
    return _subclass(
        original,
        {name: _fused_method(original, name, method) for name, method, _ in methods},
        of_other=lambda other: fused_class(other, *names),
        reduced=(_new_fused, (original, *names)),
        learn=lambda module: Rehearsal().learn_activations(module, names),
    )


@cache
def _norm_class(original: Any) -> Any:
    return _subclass(
        original,
        {"forward": norm_method(original)},
        of_other=_norm_class,
        reduced=(_new_norm, (original,)),
        learn=lambda module: learn_norm(module, original.forward),
    )


def _subclass(
    original: Any,
    methods: dict[str, Any],
    of_other: Callable[[type], type],
    reduced: tuple[Any, ...],
    learn: Callable[[nn.Module], object],
) -> Any:
    """`of_other` fuses another class alike. Unpickling calls `reduced`, and at its end `learn`."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return *reduced, self.__getstate__()

    def set_state(self: nn.Module, state: Any) -> None:
        original.__setstate__(self, state)
        learn(self)

    def set_attribute(self: nn.Module, name: str, value: Any) -> None:
        """FSDP2 gives a module a subclass of its original class, which is then fused in turn."""
        loses_fusion = name == "__class__" and not hasattr(value, "_unfused_class")
        if loses_fusion and is_sharded(value) and not is_sharded(original):
            value = of_other(value)
        original.__setattr__(self, name, value)

    members = methods | {"_unfused_class": original, "_fused_methods": tuple(methods)}
    members |= {"__reduce_ex__": reduce, "__setstate__": set_state, "__setattr__": set_attribute}
    # FSDP2 finds the class of a container's slice by its place in the MRO.
    if is_sharded(original):
        members["__new__"] = lambda _, *given, **options: original(*given, **options)
    return stand_in(original, members)


def _new_fused(original: type, *names: str) -> Any:
    """Pickles call this by name, since a fused class cannot be imported. Do not rename it."""
    kind = fused_class(original, *names)
    return object.__new__(kind)


def _new_norm(original: type) -> Any:
    """Pickles call this by name too."""
    return object.__new__(_norm_class(original))


def _fused_method(original: type, name: str, method: FunctionType) -> Any:
    def fused(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if (function := getattr(original, name)) is method:  # the class may be patched at any time
            is_compiled = is_dynamo_compiling()
            is_loaded = is_compiled or innermost.__code__ is code  # a notebook may reload it
            may_be_small = is_compiled or is_grad_enabled()
            is_small = may_be_small and _is_small(self, *arguments, *keywords.values())
            function = rewritten if is_loaded and not is_small else as_written
        try:
            return function(self, *arguments, **keywords)
        except (MemoryError, RuntimeError) as error:
            raise_if_out_of_memory(error)
            raise

    def is_current() -> bool:
        is_loaded = is_dynamo_compiling() or innermost.__code__ is code
        return is_loaded and getattr(original, name) is method

    # torch.compile's recompile limit is per code object, so each class gets its own copy.
    fused.__code__ = fused.__code__.replace(co_name=f"fused_{original.__name__}")
    result: Any = update_wrapper(fused, method)
    # Some models inspect a method on every call, as BERT does. This spares them most of that time.
    result.__signature__ = _PlainSignature.from_callable(method)
    layers = layers_of(method)
    innermost, code = layers[-1], layers[-1].__code__
    rewritten = redecorate(layers, outer_form(method).function, result)
    as_written = redecorate(layers, innermost, result)
    if inner := inner_form(method):
        entry = Entry(redecorate(layers, inner.function, result), inner.takes_deferred)
        ENTRIES[result] = lambda: entry if is_current() else None
    ORIGINAL_METHODS[result] = method
    return result


def _is_small(module: nn.Module, x: Any = None, *others: Any) -> bool:
    """Whether a method that is compiled or trains would leave its layers to torch.

    Finding that out for each layer would cost host time, in guards or in Python.
    """
    if not (type(x) is Tensor and x.dim() > 0 and x.is_floating_point()) or x.is_nested:
        return False
    # An image's features may come first, as in ConvNeXt.
    features = x.shape[-1] if x.dim() < 4 else max(x.shape[1], x.shape[-1])
    if is_dynamo_compiling():
        return is_host_bound_when_compiled(x, _USUAL_EXPANSION * features)
    return is_host_bound_in_training(x, _columns_of(module, _USUAL_EXPANSION * features))


def _columns_of(module: nn.Module, most: int) -> int:
    """The outputs of all its layers together, if those are its own children and have fewer."""
    columns = 0
    for child in module._modules.values():
        if child is None or child._modules:
            return most
        columns += child.__dict__.get("out_features", 0)
    return columns if 0 < columns < most else most


_new_fused.__module__ = __package__
