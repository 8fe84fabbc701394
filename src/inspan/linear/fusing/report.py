"""The lines in which `fuse` and `quantize` say what they did, and what they left and why."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from inspan.linear.bare import is_replaced
from inspan.linear.conversion import obstacle_to_bypassing, projection_of
from inspan.linear.fusing.methods import is_inspans, may_rewrite
from inspan.linear.fusing.rehearsal import Rehearsal
from inspan.linear.fusing.selection import SKIP_REASON
from inspan.linear.modules import Linear


def fusion_lines(
    model: nn.Module, layers: dict[nn.Module, str], rehearsal: Rehearsal, skipped: set[nn.Module]
) -> tuple[list[str], str]:
    """The lines on single layers, and the total."""
    parents = {child: module for module in model.modules() for child in module.children()}
    fused, left, count = [], [], 0
    for layer, name in layers.items():
        if facts := rehearsal.fusions.get(layer):
            fused += [f"Fused {line}" for line in _fusions(layer, facts, layers)]
            count += facts.keys() != {"after"}
        elif layer not in parents or not is_inspans(parents[layer]):
            reason = SKIP_REASON if layer in skipped else _reason(layer, parents, rehearsal)
            left.append(f"Left {name} unfused: {reason}")
    for name, module in model.named_modules():
        if _holds_experts(module):
            left.append(f"Left {name or 'the model'} unfused: it holds its experts in one tensor")
    return fused + left, f"Fused {_layers(count)} in all."


def norm_lines(model: nn.Module, norms: set[nn.Module], skipped: set[nn.Module]) -> Iterator[str]:
    """Only its name tells that a module which was not recognised is meant as a norm."""
    for name, module in model.named_modules():
        name, kind = name or "the model", type(module)
        if module in norms:
            yield f"Fused {name} as an RMS norm"
        elif "rmsnorm" in kind.__name__.lower() and not isinstance(module, nn.RMSNorm):
            reason = "it does more than a plain RMS norm, or its code could not be followed"
            if is_replaced(module, "forward"):
                reason = "it has a patched forward"
            yield f"Left {name} unfused: {SKIP_REASON if module in skipped else reason}"


def precision_lines(layers: dict[nn.Module, str], kept: dict[nn.Module, str], to: str) -> list[str]:
    lines = [f"Left {layers[layer]} in its precision: {why}" for layer, why in kept.items()]
    return [*lines, f"Converted {_layers(len(layers) - len(kept))} to {to}."]


def _fusions(layer: nn.Module, facts: dict[str, Any], names: dict[nn.Module, str]) -> Iterator[str]:
    def listed(layers: Sequence[nn.Module]) -> str:
        *others, last = (names.get(each, "a layer outside the model") for each in layers)
        return f"{', '.join(others)} and {last}"

    if activation := facts.get("activation"):
        if (up := facts["up"]) is None:
            yield f"{names[layer]} with {activation}"
        else:
            whole = f"the halves of {names[layer]}" if isinstance(up, str) else listed([layer, up])
            yield f"{whole} as a gated layer with {activation}"
    if "residual" in facts:
        yield f"{names[layer]} with the residual"
    if "group" in facts and facts["group"][0] is layer:
        yield f"{listed(facts['group'])} into one launch"


def _reason(layer: nn.Module, parents: dict[nn.Module, nn.Module], rehearsal: Rehearsal) -> str:
    if reason := obstacle_to_bypassing(layer):
        return reason
    if isinstance(layer, Linear) and projection_of(layer) is None:
        return "it runs Inspan's kernels by itself"
    if reason := rehearsal.obstacles.get(layer):
        return reason
    owner = parents.get(layer)
    while isinstance(owner, nn.ModuleList | nn.ModuleDict):
        owner = parents.get(owner)
    if owner is not None:
        kind = type(owner).__name__
        if not may_rewrite(owner):
            return f"the {kind} around it cannot take another class"
        if is_replaced(owner, "forward"):
            return f"the {kind} around it has a patched forward"
        if reason := rehearsal.obstacles.get(owner):
            return reason
        if hasattr(owner, "base_layer"):
            return "an adapter wraps it"
    if not rehearsal.has_seen(layer):
        return "it is called where fuse does not look, such as a function or a try statement"
    return "its reader is no activation, gate or residual that the kernels have"


def _holds_experts(module: nn.Module) -> bool:
    stacks = [each for each in module.parameters(recurse=False) if each.dim() == 3]
    is_named = "expert" in type(module).__name__.lower()
    are_matrices = len(stacks) > 1 and all(min(each.shape) > 1 for each in stacks)
    return bool(stacks) and (is_named or are_matrices)


def _layers(count: int) -> str:
    return f"{count} linear layer{'s' * (count != 1)}"
