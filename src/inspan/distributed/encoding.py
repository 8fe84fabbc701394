"""Results as JSON and raw bytes, so that ranks can share them without pickle."""

import json
import sys
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inspan.core.devices import HOST
from inspan.core.views import flat_input

_LENGTH_BYTES = 8
_ALIGNMENT = 16


def encode(value: object) -> Tensor:
    blobs: list[bytes] = []

    def blob(content: bytes) -> list[int]:
        start = sum(map(len, blobs))
        blobs.append(content + bytes(-len(content) % _ALIGNMENT))
        return [start, len(content)]

    def tree(node: Any) -> Any:
        if node is None or type(node) in (bool, int, float, str):
            return node
        if isinstance(node, Tensor):
            content = flat_input(node, HOST).view(torch.uint8).numpy().tobytes()
            return ["tensor", blob(content), str(node.dtype), [*node.shape], node.is_cpu]
        if isinstance(node, np.ndarray | np.generic) and node.dtype.kind in "biufc":
            is_scalar = isinstance(node, np.generic)
            return ["array", blob(node.tobytes()), node.dtype.str, [*node.shape], is_scalar]
        if type(node) is bytes:
            return ["bytes", blob(node)]
        if type(node) is complex:
            return ["complex", node.real, node.imag]
        if type(node) is dict:
            return ["dict", *([tree(key), tree(item)] for key, item in node.items())]
        if type(node) in (list, tuple):
            return [type(node).__name__, *map(tree, node)]
        if type(node).__module__ == "torch.return_types":
            return ["returned", type(node).__name__, *map(tree, node)]
        if isinstance(node, tuple) and _named_tuple(*_path(type(node))) is type(node):
            return ["named", *_path(type(node)), *map(tree, node)]
        raise TypeError(
            "Ranks can share tensors, NumPy arrays, numbers, strings, bytes and None, in lists, "
            f"tuples, named tuples and dicts, but got a {type(node).__name__}."
        )

    text = json.dumps(tree(value)).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
    content = bytearray().join([len(text).to_bytes(_LENGTH_BYTES, "little"), text, *blobs])
    return torch.frombuffer(content, dtype=torch.uint8)


def decode(encoded: Tensor, device: torch.device) -> Any:
    """Tensors that were not on a CPU go to `device`."""
    end = _LENGTH_BYTES + int.from_bytes(encoded[:_LENGTH_BYTES].numpy().tobytes(), "little")

    def blob(start: int, size: int) -> Tensor:
        return encoded[end + start : end + start + size].clone()

    def value(node: Any) -> Any:
        match node:
            case ["tensor", place, dtype, shape, is_cpu]:
                tensor = blob(*place).view(getattr(torch, dtype.removeprefix("torch.")))
                return tensor.view(shape).to(HOST if is_cpu else device)
            case ["array", place, dtype, shape, is_scalar]:
                array = blob(*place).numpy().view(dtype).reshape(shape)
                return array[()] if is_scalar else array
            case ["bytes", place]:
                return blob(*place).numpy().tobytes()
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case ["dict", *items]:
                return {value(key): value(item) for key, item in items}
            case ["list", *items]:
                return list(map(value, items))
            case ["tuple", *items]:
                return tuple(map(value, items))
            case ["returned", name, *items]:
                return getattr(torch.return_types, name)(tuple(map(value, items)))
            case ["named", module, name, *items]:
                return tuple.__new__(_named_tuple(module, name) or tuple, map(value, items))
        return node

    return value(json.loads(encoded[_LENGTH_BYTES:end].numpy().tobytes()))


def _path(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__


def _named_tuple(module: str, name: str) -> Any:
    """Only among what is imported already, and none of its code is run."""
    found: Any = reduce(
        lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module)
    )
    return (
        found
        if isinstance(found, type) and issubclass(found, tuple) and hasattr(found, "_fields")
        else None
    )
