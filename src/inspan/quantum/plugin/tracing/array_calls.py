"""The functions that a trace records for NumPy. Each takes arrays, numbers and boxes alike."""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any

import autograd.numpy
import numpy as np
from autograd.tracer import getval, isbox

from inspan.quantum.plugin import autograd_entries


def plain_array(value: Any) -> np.ndarray:
    return np.asarray(getval(value))


def item(value: Any) -> Any:
    return plain_array(value).item()


def tolist(value: Any) -> Any:
    return plain_array(value).tolist()


def converter_to(kind: type) -> Callable[[Any], Any]:
    return wraps(kind, updated=())(lambda value: kind(getval(value)))


def astype(value: Any, dtype: Any) -> Any:
    return (value if isbox(value) else np.asanyarray(value)).astype(dtype)


def getitem(value: Any, index: Any) -> Any:
    """A Python number shares its trace with arrays of no dimensions, but takes no index."""
    return autograd.numpy.array(value)[index]


@cache
def differentiable(function: Any) -> Any:
    """Autograd's version of a NumPy function, which takes boxes as well as arrays."""
    if (name := function.__name__) == "eigvalsh":
        return lambda matrix: autograd.numpy.linalg.eigh(matrix)[0]
    if function is np.stack:
        return autograd_entries.stack
    for module in ("numpy", "numpy.linalg", "numpy.fft", "scipy.special"):
        if vars(import_module(module)).get(name) is function:
            return getattr(import_module(f"autograd.{module}"), name, function)
    return function
