"""Serializing results as JSON and raw bytes, so that ranks can share them without pickle."""

import json
import sys
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from inspan.core.devices import HOST
from inspan.core.views import flat_input

_LENGTH_BYTES = 8
_MIN_OUT_OF_BAND_BYTES = 256 << 10


class Serialized(NamedTuple):
    message: Tensor
    buffers: list[Tensor]  # large arrays, which are sent out of band, with no copy on the host


def serialize(value: object) -> Serialized:
    blobs = bytearray()
    buffers: list[Tensor] = []

    def blob(content: Tensor) -> int | list[int]:
        if len(content) >= _MIN_OUT_OF_BAND_BYTES:
            buffers.append(content)
            return len(buffers) - 1
        blobs.extend(content.numpy(force=True).data)
        return [len(blobs) - len(content), len(content)]

    def tree(node: Any) -> Any:
        if node is None or type(node) in (bool, int, float, str):
            return node
        if isinstance(node, Tensor):
            content = flat_input(node, node.device).view(torch.uint8)
            return ["tensor", blob(content), str(node.dtype), [*node.shape], node.is_cpu]
        if isinstance(node, np.ndarray | np.generic) and node.dtype.kind in "biufc":
            is_scalar = isinstance(node, np.generic)
            return ["array", blob(_bytes_of(node)), node.dtype.str, [*node.shape], is_scalar]
        if type(node) is bytes:
            return ["bytes", blob(_bytes_of(np.frombuffer(node, np.uint8)))]
        if type(node) is complex:
            return ["complex", node.real, node.imag]
        if type(node) is slice:
            return ["slice", *map(tree, (node.start, node.stop, node.step))]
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

    text = json.dumps([tree(value), [[len(each), each.is_cpu] for each in buffers]]).encode()
    content = bytearray().join([len(text).to_bytes(_LENGTH_BYTES, "little"), text, blobs])
    return Serialized(torch.frombuffer(content, dtype=torch.uint8), buffers)


class Deserializer:
    """A received message, whose out-of-band buffers are still to be allocated and received."""

    def __init__(self, message: Tensor) -> None:
        end = _LENGTH_BYTES + int.from_bytes(message[:_LENGTH_BYTES].numpy().tobytes(), "little")
        self._tree, self._buffers = json.loads(message[_LENGTH_BYTES:end].numpy().tobytes())
        self._blobs, self.has_buffers = message[end:], bool(self._buffers)

    def allocate_buffers(self, device: torch.device) -> list[Tensor]:
        return [
            torch.empty(size, dtype=torch.uint8, device=HOST if is_cpu else device)
            for size, is_cpu in self._buffers
        ]

    def deserialize(self, buffers: Sequence[Tensor], device: torch.device) -> Any:
        """Rebuilds the value. Tensors that the sender had on a GPU go to `device`."""
        return _decode(self._tree, self._blobs, buffers, device)


def _decode(tree: Any, blobs: Tensor, buffers: Sequence[Tensor], device: torch.device) -> Any:
    def blob(place: int | list[int]) -> Tensor:
        return buffers[place] if isinstance(place, int) else blobs.narrow(0, *place).clone()

    def value(node: Any) -> Any:
        match node:
            case ["tensor", place, dtype, shape, is_cpu]:
                content = blob(place).to(HOST if is_cpu else device)
                return content.view(getattr(torch, dtype.removeprefix("torch."))).view(shape)
            case ["array", place, dtype, shape, is_scalar]:
                array = blob(place).numpy().view(dtype).reshape(shape)
                return array[()] if is_scalar else array
            case ["bytes", place]:
                return blob(place).numpy().tobytes()
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case ["slice", *limits]:
                return slice(*map(value, limits))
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

    return value(tree)


def _bytes_of(array: np.ndarray | np.generic) -> Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8))


def _path(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__


def _named_tuple(module: str, name: str) -> Any:
    """Looks the class up among modules that are already imported, so a message runs no code."""
    found: Any = reduce(
        lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module)
    )
    return (
        found
        if isinstance(found, type) and issubclass(found, tuple) and hasattr(found, "_fields")
        else None
    )
