"""Converts a plain linear layer to a lower precision in place, and back.

A plain layer's class is `nn.Linear`, Hugging Face's `Conv1D`, Inspan's `Linear`, or a subclass that
`plain.py` shows to compute the same. A converted layer gets a subclass of the same name.
"""

from collections.abc import Collection
from typing import Any, TypeVar

import torch
from torch import nn

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.linear.bare import is_bare, is_intercepted, is_patched, is_replaced
from inspan.linear.conversion.freezing import among_frozen
from inspan.linear.conversion.layers import ConvertedLayer, Fp8Layer, converted_class
from inspan.linear.conversion.plain import (
    SUBCLASSES,
    TORCHS_FORWARD,
    has_other_forward,
    is_conv1d,
    is_plain_subclass,
)
from inspan.linear.conversion.storage import quantized
from inspan.linear.functional import are_plain
from inspan.linear.precisions import Precision
from inspan.linear.projection import Projection
from inspan.linear.validation import check_options

Layer = TypeVar("Layer", bound=nn.Module)

_OUR_FORWARD = ConvertedLayer.forward


def adopt(kind: type[Layer]) -> type[Layer]:
    """Marks Inspan's `Linear`, which is defined later, as a plain layer's class."""
    marked: Any = kind
    marked._exact_class, marked._is_inspans = kind, True
    return kind


def projection_of(module: Any) -> Projection | None:
    """The operands of a bare layer, plain or converted, if `x @ weight.mT + bias` is all it does.

    Every call of a fused model asks this, so the commonest layer comes first.
    """
    kind = type(module)
    if kind is nn.Linear:
        if is_intercepted(module) or (kind.forward is not TORCHS_FORWARD and is_patched(kind)):
            return None
        own = module._parameters  # several times faster than `Module.__getattr__`
        if "weight" in own and "bias" in own:
            return Projection(own["weight"], own["bias"])
        return Projection(module.weight, module.bias)
    if getattr(kind, "_exact_class", None) is kind:
        # Only the layer's own `forward` applies its activation, or uses its snapshot.
        if kind._is_inspans and (module.activation is not None or module._takes_snapshots):
            return None
        is_usual = kind.forward is _OUR_FORWARD and kind._original_class.forward is TORCHS_FORWARD
        if is_intercepted(module) or (not is_usual and _is_patched_layer(kind)):
            return None
        return module._projection()  # type: ignore[no-any-return]
    if issubclass(kind, nn.Linear):
        return _projection_of_subclass(module)
    if kind.__name__ == "Conv1D" and is_conv1d(kind) and is_bare(module):  # the name spares a call
        return Projection(module.weight.T, module.bias)
    return None


def _projection_of_subclass(layer: nn.Linear) -> Projection | None:
    """It knows the classes that `is_layer` has seen, since compiled code cannot read source."""
    kind = type(layer)
    if SUBCLASSES.get(kind) is not kind.forward or is_intercepted(layer):
        return None
    # Under autocast, a bias that is added in a step of its own may widen the result.
    may_widen = layer.bias is not None and kind.forward is not TORCHS_FORWARD
    if may_widen and torch._C._is_any_autocast_enabled():
        return None
    return Projection(layer.weight, layer.bias)


def is_layer(module: Any) -> bool:
    """Whether this is a plain or converted layer. It may have hooks, or an activation."""
    kind = type(module)
    is_known = kind is nn.Linear or getattr(kind, "_exact_class", None) is kind or is_conv1d(kind)
    return is_known or is_plain_subclass(kind)


def is_converted(module: Any) -> bool:
    return isinstance(module, ConvertedLayer)


def is_fp8_only(module: Any) -> bool:
    return isinstance(module, Fp8Layer)


def obstacle_to_bypassing(layer: Any) -> str | None:
    """Why a module's own call has to run, as the end of a sentence, or None if it need not."""
    if not is_layer(layer):
        return f"its class, {type(layer).__name__}, is not a plain linear layer's"
    if is_intercepted(layer) or _is_patched_layer(type(layer)):
        return "it has a hook or a patched forward"
    return None


def obstacle_to(layer: Any) -> str | None:
    """Why a module cannot be converted, as the end of a sentence, or None if it can."""
    if reason := obstacle_to_bypassing(layer):
        return reason
    if is_fp8_only(layer):
        return None
    weight = layer._parameters.get("weight")
    if not are_plain(weight):
        return "its weight is not a plain, dense parameter"
    if weight.dim() != 2 or not weight.is_floating_point() or weight.element_size() < 2:
        return f"its weight is {weight.dtype} of shape {tuple(weight.shape)}"
    return None


def obstacle_to_restoring(layer: Any) -> str | None:
    if is_converted(layer) and not is_layer(layer):
        return "it has since got another class, as from a parametrization or from FSDP"
    if is_fp8_only(layer) and is_replaced(layer, "forward"):
        # An offloader would put the fp8 values that it saved into the new weight, with no scales.
        return "its forward is wrapped, as by accelerate's hooks. Remove those first"
    return None


def with_precision(layer: Layer, precision: Precision) -> Layer:
    """Makes a layer compute in `precision` from the parameters that it has. "full" undoes that."""
    check_options(None, precision)
    if is_fp8_only(layer):
        if precision == "fp8":
            return layer
        raise ValueError(
            f"This layer holds its weight only in fp8, so it cannot compute in {precision!r}. "
            "Call unfuse() first, which dequantises the weight."
        )
    if precision == "full":
        return restore(layer)
    _check_convertible(layer)
    _convert(layer, ConvertedLayer, precision)
    return layer


@reports_out_of_memory
def to_fp8(layer: Layer) -> Layer:
    """Makes a layer hold its weight only in fp8. If that fails, the layer stays as it was."""
    if not is_fp8_only(layer):
        _check_convertible(layer)
        weight: Any = layer.weight
        is_transposed = is_conv1d(_original_class(layer))
        fp8 = quantized(weight.detach().T if is_transposed else weight.detach())
        _convert(layer, Fp8Layer, "fp8")._replace_weight_by(fp8)
    return layer


@reports_out_of_memory
def restore(layer: Layer) -> Layer:
    """Gives a converted layer its original class, and dequantises a weight held only in fp8."""
    if not is_converted(layer):
        return layer
    converted: Any = layer
    if reason := obstacle_to_restoring(layer):
        raise RuntimeError(f"Cannot restore this layer, since {reason}.")
    if is_fp8_only(layer):
        converted._restore_weight()
    _set_class(layer, converted._original_class)
    attributes = vars(layer)
    del attributes["precision"]
    attributes.update(attributes.pop("_original_attributes"))
    return layer


def note_frozen(model: nn.Module, layers: Collection[nn.Module]) -> None:
    """Parameters that are frozen when `layers` are quantised say nothing about their weights."""
    for layer in set(among_frozen(model)).intersection(layers):
        layer._was_among_frozen = True


def follow_frozen(model: nn.Module) -> None:
    """Freezes the fp8 weights whose nearest parameters have been frozen since `note_frozen`."""
    for layer in filter(is_fp8_only, among_frozen(model)):
        if not layer._was_among_frozen:
            layer._required_grad = False


def _check_convertible(layer: nn.Module) -> None:
    if reason := obstacle_to(layer):
        raise TypeError(f"Cannot convert this layer, since {reason}.")


def _is_patched_layer(kind: Any) -> bool:
    if not issubclass(kind, ConvertedLayer):
        return has_other_forward(kind)
    return kind.forward is not _OUR_FORWARD or has_other_forward(kind._original_class)


def _original_class(layer: Any) -> Any:
    return layer._original_class if is_converted(layer) else type(layer)


def _convert(layer: nn.Module, mixin: type, precision: Precision) -> Any:
    attributes = vars(layer)
    if not is_converted(layer):
        names = {"precision", "_takes_snapshots"} & attributes.keys()
        attributes["_original_attributes"] = {name: attributes[name] for name in names}
        if "_takes_snapshots" in names:
            attributes["_takes_snapshots"] = attributes["_uses_snapshot"] = False
    attributes["precision"] = precision
    _set_class(layer, converted_class(_original_class(layer), mixin))
    return layer


def _set_class(layer: nn.Module, kind: type[nn.Module]) -> None:
    if not is_replaced(layer, "forward"):
        # A removed wrapper leaves the old class's method on the instance, where it hides the new.
        vars(layer).pop("forward", None)
    layer.__class__ = kind
