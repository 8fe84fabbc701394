"""Restoring a model after FSDP2 has failed partway through sharding it."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def rollback_on_failure(modules: Sequence[nn.Module]) -> Iterator[None]:
    """FSDP2 marks modules, adds hooks and moves tensors before it has checked its arguments."""
    from torch.distributed import _composable_state

    states = getattr(_composable_state, "_module_state_mapping", {})
    stateless = [module for module in modules if module not in states]
    classes = [type(module) for module in modules]
    contents = [(each, each.copy()) for module in modules for each in _containers(module)]
    tensors = [
        (tensor, tensor.data)
        for module in modules
        for tensor in (*dict.values(module._parameters), *module._buffers.values())
        if tensor is not None
    ]
    try:
        yield
    except BaseException:
        for module, kind in zip(modules, classes, strict=True):
            object.__setattr__(module, "__class__", kind)
        for container, content in contents:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for tensor, data in tensors:
            if tensor.device != data.device:
                tensor.data = data
        for module in stateless:
            states.pop(module, None)
        raise


def _containers(module: nn.Module) -> list[Any]:
    """A module's dicts and lists. They are restored in place, since hook handles refer to them."""
    plain = dict, OrderedDict, list
    inner = [
        value
        for value in vars(module).values()
        if type(value) in plain or value is module._parameters
    ]
    return [vars(module), *inner]
