"""Calls that stop a replay, if it would go another way than the traced call did."""

import sys
import traceback
from collections.abc import Callable, Iterable
from copy import deepcopy
from enum import Enum, auto
from types import FrameType
from typing import Any

import numpy as np
import torch
from autograd.tracer import getval

from inspan.quantum.plugin.tracing.calls import shape_of
from inspan.quantum.plugin.tracing.errors import GuardError
from inspan.quantum.plugin.tracing.graph import leaves_of

# A read inside one of these modules is made for its caller.
_GO_BETWEENS = (
    "inspan.quantum.plugin.tracing.",
    "pennylane.math.",
    "pennylane.numpy.",
    "torch._tensor.",
    "torch.overrides.",
    "torch.utils._device.",
    "numpy.",
    "autoray.",
    "autograd.",
    "jax.",
)
_LIBRARIES = ("inspan.", "pennylane.", "torch.", "scipy.")


class Reader(Enum):
    USER = auto()
    LIBRARY = auto()
    BASIS_STATE = auto()  # Its constructor reads the bits just to validate them.


def current_reader() -> tuple[Reader, str]:
    """Who is reading a traced value, and the name of that function."""
    return reader_among(frame for frame, _ in traceback.walk_stack(sys._getframe()))


def reader_among(frames: Iterable[FrameType]) -> tuple[Reader, str]:
    """As `current_reader`, for a stack whose innermost frame comes first."""
    frame = next(each for each in frames if not _module_of(each).startswith(_GO_BETWEENS))
    name = frame.f_code.co_qualname
    if not _module_of(frame).startswith(_LIBRARIES):
        return Reader.USER, frame.f_code.co_name
    return Reader.BASIS_STATE if name == "BasisState.__init__" else Reader.LIBRARY, name


def is_users(frame: FrameType) -> bool:
    return not _module_of(frame).startswith(_GO_BETWEENS + _LIBRARIES)


def _module_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


def same_reading(read: Callable[..., Any], expected: Any) -> Callable[..., None]:
    expected = deepcopy(expected)  # An array may be a view of the tensor that was read.

    def guard(*args: Any, **kwargs: Any) -> None:
        found = read(*args, **kwargs)
        if not (np.array_equal(found, expected) or repr(found) == repr(expected) == "nan"):
            raise GuardError("a value that PennyLane or the function reads changed")

    return guard


def same_entries(tensor: torch.Tensor) -> Callable[[torch.Tensor], None]:
    expected = tensor.detach().clone()

    def guard(found: torch.Tensor) -> None:
        if not torch.equal(found, expected):
            raise GuardError("a closed-over tensor whose values were read changed")

    return guard


def same_shapes(result: Any) -> Callable[[Any], None]:
    expected = list(map(shape_of, leaves_of(getval(result))))

    def guard(found: Any) -> None:
        if list(map(shape_of, leaves_of(getval(found)))) != expected:
            raise GuardError("a shape that depends on values changed")

    return guard


def only_bits(state: Any) -> None:
    if not ((state == 0) | (state == 1)).all():
        raise ValueError(f"Basis state must only consist of 0s and 1s; got {state.tolist()}")
