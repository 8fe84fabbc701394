"""Which of a model's modules `skip` names, and which of its layers a lower precision leaves out."""

import warnings
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from inspan.linear.backends import HALF_DTYPES
from inspan.linear.bare import is_intercepted
from inspan.linear.conversion import is_fp8_only, obstacle_to
from inspan.linear.functional import are_plain

SKIP_REASON = "skip names it"

# Below either size, rounding costs accuracy and gains neither time nor memory.
_MIN_FEATURES, _MIN_WEIGHTS = 64, 1 << 14
_HEAD_GETTERS = "get_output_embeddings", "get_classifier"  # of transformers, and of timm
_HEAD_NAMES = {"lm_head", "classifier", "score", "qa_outputs"}
_TOP_HEAD_NAMES = {"head", "output", "fc"}  # which elsewhere name ordinary layers
_ROUTER_NAMES = {"gate", "router"}  # beside a module named "experts"
_FLOAT32_LISTS = "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"


def skipped_modules(model: nn.Module, skip: str | Iterable[str] | None) -> set[nn.Module]:
    """The modules whose names match a pattern, and all that they contain."""
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    skipped: set[nn.Module] = set()
    for pattern in () if skip is None else patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                "Expected skip to hold patterns of module names, such as '*.down_proj', but got "
                f"a {type(pattern).__name__}."
            )
        named = model.named_modules(remove_duplicate=False)
        found = [m for name, m in named if name == pattern or fnmatchcase(name, pattern)]
        if not found:
            warnings.warn(
                f"No module's name matches {pattern!r} in skip. A pattern must match a whole name "
                f"from named_modules(), as '*.{pattern.lstrip('*.')}' might.",
                stacklevel=4,
            )
        skipped.update(inner for module in found for inner in module.modules())
    return skipped


def reasons_to_keep_precision(
    model: nn.Module, layers: dict[nn.Module, str], skipped: set[nn.Module]
) -> dict[nn.Module, str]:
    """For those of the named `layers` that are left out, the reason."""
    heads, routers, wide = _heads(model), _routers(model), _kept_in_float32(model)
    owners = Counter(
        _identity(tensor)
        for module in model.modules()
        for tensor in (*module._parameters.values(), *module._buffers.values())
        if tensor is not None
    )
    managed = {inner for m in model.modules() if is_intercepted(m) for inner in m.modules()}

    def reason_for(layer: Any, name: str) -> str | None:
        if is_fp8_only(layer):
            return None
        if layer in skipped:
            return SKIP_REASON
        if reason := obstacle_to(layer):
            return reason
        weight = layer.weight
        if weight.is_meta and layer in managed:
            return "its weight is offloaded"
        if layer is model:
            return None
        if layer in heads:
            return "it is the output head"
        if layer in routers:
            return "it chooses the experts"
        if layer in wide:
            return "the model keeps it in float32"
        if owners[_identity(weight)] > 1:
            return "its weight is tied to another module's"
        if "lora_" in name or ".modules_to_save." in name:
            return "it is an adapter"
        is_tiny = min(weight.shape) < _MIN_FEATURES or weight.numel() < _MIN_WEIGHTS
        return "it is too small to gain" if is_tiny else None

    reasons = {layer: reason_for(layer, name) for layer, name in layers.items()}
    return {layer: reason for layer, reason in reasons.items() if reason}


def _heads(model: nn.Module) -> set[nn.Module]:
    heads = [model._modules[name] for name in _TOP_HEAD_NAMES & model._modules.keys()]
    for module in model.modules():
        heads += [module._modules[name] for name in _HEAD_NAMES & module._modules.keys()]
        for getter in filter(None, (getattr(type(module), name, None) for name in _HEAD_GETTERS)):
            with suppress(NotImplementedError, AttributeError):
                heads.append(getter(module))
    return {inner for head in heads if isinstance(head, nn.Module) for inner in head.modules()}


def _routers(model: nn.Module) -> set[nn.Module]:
    """A small error in their output sends a token to other experts."""
    mixtures = (each._modules for each in model.modules() if "experts" in each._modules)
    routers = (parts[name] for parts in mixtures for name in _ROUTER_NAMES & parts.keys())
    return {inner for router in routers if router is not None for inner in router.modules()}


def _kept_in_float32(model: nn.Module) -> set[nn.Module]:
    """Hugging Face's loaders leave these in float32 in a 16-bit model, for their accuracy."""
    if not any(each.dtype in HALF_DTYPES for each in model.parameters()):
        return set()
    kept = set()
    for owner in model.modules():
        names = [name for field in _FLOAT32_LISTS for name in getattr(owner, field, None) or ()]
        for path, module in owner.named_modules() if names else ():
            weight = module._parameters.get("weight")
            is_wide = weight is not None and weight.dtype == torch.float32
            if is_wide and any(f".{name}." in f".{path}." for name in names):
                kept.add(module)
    return kept


def _identity(tensor: Tensor) -> Any:
    """What two tensors have in common if they start in the same memory."""
    if not are_plain(tensor):
        return id(tensor)
    return tensor.untyped_storage()._cdata, tensor.storage_offset()
