"""Follows requests to freeze or train a weight that is held in fp8, and so is no parameter.

A request to train it gets a warning, and one to freeze it holds after `unfuse`.
"""

import warnings
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook


@cache
def watch_peft(fp8_layer: type[nn.Module]) -> None:
    """Peft asks only a wrapper's parameters to train, so an fp8 layer would not hear of it."""

    def check(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        is_wrapper = name == "original_module" and type(parent).__name__ == "ModulesToSaveWrapper"
        layers = child.modules() if is_wrapper and child is not None else ()
        if any(isinstance(each, fp8_layer) for each in layers):
            warn_of_training("peft's modules_to_save")

    register_module_module_registration_hook(check)


def among_frozen(module: nn.Module, is_frozen: bool = False) -> Iterator[Any]:
    """The modules whose nearest parameters, adapters aside, are all frozen.

    A loop over `parameters()`, as in peft, leaves no other sign that it meant their weights too.
    """
    if flags := list(_trainable(module)):
        is_frozen = not any(flags)
    if is_frozen:
        yield module
    for child in module.children():
        yield from among_frozen(child, is_frozen)


def _trainable(module: nn.Module) -> Iterator[bool]:
    yield from (each.requires_grad for each in module.parameters(recurse=False))
    adapters = getattr(module, "adapter_layer_names", ())  # peft's
    for name, child in module.named_children():
        if name not in adapters:
            yield from _trainable(child)


def warn_of_training(request: str) -> None:
    warnings.warn(
        f"Weights that are held only in fp8 will not train, despite {request}. To train them, call "
        "unfuse() first, or leave their layers out with quantize(model, skip=...).",
        stacklevel=3,
    )
