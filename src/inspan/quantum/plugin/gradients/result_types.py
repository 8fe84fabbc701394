"""Giving results the types, and the devices, that PennyLane's own interfaces would."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pennylane as qml
import torch
from pennylane.math import Interface


def in_framework(framework: Interface, parameters: Sequence[Any], result: Any) -> Any:
    """Converts a result that no framework has recorded."""
    if framework is Interface.TORCH:
        trained = (p for p in parameters if isinstance(p, torch.Tensor) and p.requires_grad)
        device = next((tensor.device for tensor in trained if tensor.is_cuda), None)
        return map_results(partial(torch.as_tensor, device=device), result)
    if framework in (Interface.JAX, Interface.JAX_JIT):
        return map_results(partial(qml.math.asarray, like="jax"), result)
    return map_results(np.asarray, result)


def map_results(convert: Callable[[Any], Any], result: Any) -> Any:
    """Converts each array. Counts stay as they are."""
    if isinstance(result, tuple | list):
        return type(result)(map_results(convert, part) for part in result)
    return result if isinstance(result, dict) else convert(result)
