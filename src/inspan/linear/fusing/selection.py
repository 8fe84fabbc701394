"""Which of a model's modules `skip` names, and which of its layers a lower precision leaves out."""

import warnings
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from inspan.linear.bare import is_intercepted
from inspan.linear.conversion import is_fp8_only, obstacle_to
from inspan.linear.functional import are_plain

SKIP_REASON = "skip names it"

# Below either size, rounding costs accuracy and gains neither time nor memory.
_MIN_FEATURES, _MIN_WEIGHTS = 64, 1 << 14
_HEAD_GETTERS = "get_output_embeddings", "get_classifier"  # of transformers, and of timm
_HEAD_NAMES = {"lm_head", "classifier", "score", "qa_outputs"}
_TOP_HEAD_NAMES = {"head", "output", "fc"}  # which elsewhere name ordinary layers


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
    heads = _heads(model)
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


def _identity(tensor: Tensor) -> Any:
    """What two tensors have in common if they start in the same memory."""
    if not are_plain(tensor):
        return id(tensor)
    return tensor.untyped_storage()._cdata, tensor.storage_offset()
