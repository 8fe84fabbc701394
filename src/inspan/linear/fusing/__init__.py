"""Fusing and quantising the layers of an existing model.

The layers stay where they are. A module that calls them gets a subclass, whose methods are
rewritten (`dataflow`) to inspect the layers on every call (`flow.py`). So hooks and adapters, even
those added later, and direct calls to a layer work as before.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from torch import nn

from inspan.linear import conversion
from inspan.linear.backends import HALF_DTYPES
from inspan.linear.bare import is_replaced
from inspan.linear.functional import linear
from inspan.linear.fusing.callees import SKIPPED
from inspan.linear.fusing.classes import _new_fused as _new_fused
from inspan.linear.fusing.classes import (
    fused_methods,
    original_class,
    set_fused_methods,
    set_fused_norm,
)
from inspan.linear.fusing.methods import may_rewrite, methods_of
from inspan.linear.fusing.norms import learn_norm
from inspan.linear.fusing.rehearsal import Rehearsal
from inspan.linear.fusing.report import fusion_lines, norm_lines, precision_lines
from inspan.linear.fusing.selection import reasons_to_keep_precision, skipped_modules
from inspan.linear.precisions import Precision
from inspan.linear.validation import check_options

Model = TypeVar("Model", bound=nn.Module)
Report = Callable[[str], object] | None
Skip = str | Iterable[str] | None


def fuse(
    model: Model, *, precision: Precision = "full", skip: Skip = None, report: Report = print
) -> Model:
    """Fuses each linear layer of a model with what follows it, in place.

    A layer fuses with its activation, with a second layer that gates it, with a residual that is
    added to it, or with the layers that share its input. These are found in the data flow of the
    modules' methods. On a GPU, RMS norms that are written as separate steps use torch's kernel.
    Parameters and `state_dict` keys stay as they are, and the model still trains.

    Args:
        model: The module to change, with all its submodules.
        precision: "full", "fp16" or "fp8", as in `linear`, for every plain linear layer. The output
            head, tied weights and tiny layers keep full precision.
        skip: Glob patterns of the names of modules to leave alone, with all that they contain.
        report: Called with a line for each fusion and each layer that was left, and then with a
            total. None is silent.

    Returns:
        `model` itself.

    Raises:
        DeviceError: If a layer's GPU cannot compute in `precision`. The model is then unchanged.

    Example:
        >>> from torch import nn
        >>> from inspan.linear import fuse
        >>> model = fuse(nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8)))
        Fused 0 with gelu
        Fused 1 linear layer in all.
        >>> list(model.state_dict())
        ['0.weight', '0.bias', '2.weight', '2.bias']
    """
    check_options(None, precision)
    _change(model, skip, report, precision, partial(_set_precision, precision=precision))
    return model


def quantize(model: Model, *, skip: Skip = None, report: Report = print) -> Model:
    """Fuses a model for inference, and holds its linear layers' weights only in fp8, in place.

    The weights take half their 16-bit size, and the old ones are freed. The output head, tied
    weights and tiny layers stay as they are. `state_dict` gives each converted `weight` in e4m3,
    with a `weight_scale`, and a model that is quantised in the same way loads that.

    Args:
        model: The module to change, with all its submodules.
        skip: Glob patterns of the names of modules to leave alone, with all that they contain.
        report: As in `fuse`.

    Returns:
        `model` itself.

    Example:
        >>> from torch import nn
        >>> from inspan.linear import quantize
        >>> model = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 2)).bfloat16()
        >>> state = quantize(model).state_dict()
        Fused 0 with gelu
        Left 2 in its precision: it is too small to gain
        Converted 1 linear layer to fp8 weights.
        Fused 1 linear layer in all.
        >>> state["0.weight"].dtype, state["0.weight_scale"].shape
        (torch.float8_e4m3fn, torch.Size([512, 1, 1]))
    """
    _change(model, skip, report, "fp8 weights", partial(_hold_in_fp8, model))
    return model


def unfuse(model: Model) -> Model:
    """Undoes `fuse`, in place: the modules get their own classes, and give eager's exact results.

    After `quantize`, the layers get 16-bit weights again, which keep their rounding to fp8.

    Args:
        model: The module to change, with all its submodules.

    Returns:
        `model` itself.

    Example:
        >>> from torch import nn
        >>> from inspan.linear import fuse, unfuse
        >>> model = fuse(nn.Sequential(nn.Linear(8, 32), nn.GELU()), report=None)
        >>> type(model) is nn.Sequential, type(unfuse(model)) is nn.Sequential
        (False, True)
    """
    _check_model(model)
    _check_restorable(model.modules())
    conversion.follow_frozen(model)
    for module in list(model.modules()):
        conversion.restore(module)
        set_fused_methods(module, ())
        vars(module).pop(SKIPPED, None)
    return model


def _change(
    model: nn.Module,
    skip: Skip,
    report: Report,
    precision: str,
    convert: Callable[[list[Any], list[Any]], None],
) -> None:
    """What can fail comes before the first change, or is undone."""
    _check_model(model)
    if report is not None and not callable(report):
        raise TypeError(f"Expected report to be a function or None, but got {report!r}.")
    skipped = skipped_modules(model, skip)
    layers = {
        module: name or "the model"
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) or conversion.is_layer(module)
    }
    kept = {} if precision == "full" else reasons_to_keep_precision(model, layers, skipped)
    before = {module for module in model.modules() if SKIPPED in vars(module)}
    _mark_skipped(model, skipped)
    try:
        rehearsal, norms = _rehearse(model), set(filter(_is_norm, model.modules()))
        convert([layer for layer in layers if layer not in kept], list(kept))
    except BaseException:
        _mark_skipped(model, before)
        raise
    for module in model.modules():
        if module in skipped:
            set_fused_methods(module, ())
        elif module in norms:
            set_fused_norm(module)
        elif module in rehearsal.methods:
            set_fused_methods(module, rehearsal.methods[module].union(fused_methods(module)))
    if report:
        lines, total = fusion_lines(model, layers, rehearsal, skipped)
        lines += norm_lines(model, norms, skipped)
        lines += [] if precision == "full" else precision_lines(layers, kept, precision)
        for line in *lines, total:
            report(line)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, but got {type(model).__name__}.")


def _check_restorable(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if conversion.obstacle_to_restoring(module):
            conversion.restore(module)  # which raises, with the reason


def _mark_skipped(model: nn.Module, skipped: set[nn.Module]) -> None:
    for module in model.modules():
        vars(module).pop(SKIPPED, None)
    for module in skipped:
        vars(module)[SKIPPED] = True


def _rehearse(model: nn.Module) -> Rehearsal:
    rehearsal = Rehearsal()
    for module in model.modules():
        if may_rewrite(module) and any(map(conversion.is_layer, module.modules())):
            for name, method in methods_of(module, original_class(type(module))).items():
                if not is_replaced(module, name):
                    rehearsal.follow(module, name, method)
    return rehearsal


def _is_norm(module: nn.Module) -> bool:
    may_change = may_rewrite(module) and not is_replaced(module, "forward")
    return may_change and learn_norm(module, original_class(type(module)).forward)


def _set_precision(chosen: list[Any], others: list[Any], precision: Precision) -> None:
    chosen, others = (
        [e for e in each if not conversion.is_fp8_only(e)] for each in (chosen, others)
    )
    _check_restorable([*others, *chosen])
    if precision == "fp8":  # a card that has no fp8 says so now, and not in the model's first call
        for weight in {layer.weight.device: layer.weight for layer in chosen}.values():
            sample = weight.new_empty((0, 0), dtype=HALF_DTYPES[0], requires_grad=False)
            linear(sample, sample, precision=precision)
    for layer in others:
        conversion.restore(layer)
    for layer in chosen:
        conversion.with_precision(layer, precision)


def _hold_in_fp8(model: nn.Module, chosen: list[Any], others: list[Any]) -> None:
    _check_restorable(others)
    new = [layer for layer in chosen if not conversion.is_fp8_only(layer)]
    # Each conversion frees memory. So if any runs out of it, the largest does, and that is first.
    for layer in sorted(chosen, key=lambda layer: -layer.weight.numel()):
        conversion.to_fp8(layer)
    conversion.note_frozen(model, new)
    for layer in others:
        conversion.restore(layer)
