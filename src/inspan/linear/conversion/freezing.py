"""Follows requests to freeze or train a weight that is held in fp8, and so is no parameter.

A request to train it gets a warning, and one to freeze it holds after `unfuse`.
"""

import warnings
from collections.abc import Iterator
from functools import cache, wraps
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook


@cache
def watch_requests(fp8_layer: type[nn.Module]) -> None:
    """`Module.requires_grad_` calls no method of a submodule and has no hook, so it is wrapped."""
    original = nn.Module.requires_grad_

    def layers_in(module: nn.Module) -> list[Any]:
        return [each for each in nn.Module.modules(module) if isinstance(each, fp8_layer)]

    @wraps(original)
    def requires_grad_(self: Any, requires_grad: bool = True) -> Any:
        layers = layers_in(self)
        if layers and requires_grad:
            _warn("requires_grad_(True)")
        for layer in layers:
            layer._required_grad = requires_grad
        return original(self, requires_grad)

    def check_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        is_wrapper = name == "original_module" and type(parent).__name__ == "ModulesToSaveWrapper"
        if is_wrapper and child is not None and layers_in(child):
            _warn("peft's modules_to_save")

    nn.Module.requires_grad_ = requires_grad_  # type: ignore[method-assign]
    register_module_module_registration_hook(check_wrapper)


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


def _warn(request: str) -> None:
    warnings.warn(
        f"Weights that are held only in fp8 will not train, despite {request}. To train them, call "
        "unfuse() first, or leave their layers out with quantize(model, skip=...).",
        stacklevel=3,
    )
