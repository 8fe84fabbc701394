"""Recognises linear layers, activations and chains of them in a user's modules."""

import dis
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from inspan.linear.activations import Activation
from inspan.linear.bare import is_bare

# Classes are matched exactly, since a subclass may compute anything. They are matched by name, so
# that Inspan need not import transformers.
_CONV1D = "transformers.pytorch_utils.Conv1D"
_ACTIVATION_CLASSES: dict[str, Activation] = {
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.PytorchGELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.FastGELUActivation": "gelu_tanh",
    "transformers.activations.AccurateGELUActivation": "gelu_tanh",
}
_GELUS: dict[str, Activation] = {"none": "gelu", "tanh": "gelu_tanh"}
_ACTIVATION_FUNCTIONS: tuple[tuple[Any, Activation], ...] = (
    (functional.relu, "relu"),
    (torch.relu, "relu"),
    (functional.gelu, "gelu"),
    (functional.silu, "silu"),
)

# With only this bytecode, a method cannot branch, read a global or store anything but locals.
_STRAIGHT_LINE_OPCODES = (
    *("RESUME", "NOP", "RETURN_VALUE", "LOAD_FAST", "STORE_FAST"),
    *("LOAD_ATTR", "LOAD_METHOD", "PUSH_NULL", "PRECALL", "CALL"),
)


def linear_parameters(step: Any) -> tuple[Tensor, Tensor | None] | None:
    """The weight, as (N, K), and the bias, if `step` is a linear layer and nothing more."""
    if type(step) is nn.Linear and is_bare(step):
        return step.weight, step.bias
    if _class_name(step) == _CONV1D and is_bare(step):
        return step.weight.T, step.bias
    return None


def activation_of(step: Any) -> Activation:
    if not isinstance(step, nn.Module):
        for function, activation in _ACTIVATION_FUNCTIONS:
            if step is function:
                return activation
        return None
    if not is_bare(step):
        return None
    if type(step) is nn.GELU:
        return _GELUS.get(step.approximate)
    return _ACTIVATION_CLASSES.get(_class_name(step))


def is_identity(step: Any) -> bool:
    is_inactive_dropout = type(step) is nn.Dropout and (step.p == 0 or not step.training)
    return (is_inactive_dropout or type(step) is nn.Identity) and is_bare(step)


def chain_of(method: Any) -> tuple[str, ...]:
    """The attributes that `method(self, x)` passes x through in turn, if that is all it does."""
    if not inspect.isfunction(method) or len(inspect.signature(method).parameters) != 2:
        return ()
    if not all(i.opname.startswith(_STRAIGHT_LINE_OPCODES) for i in dis.get_instructions(method)):
        return ()
    names: list[str] = []
    values = [object()]

    class Recorder:
        def __getattribute__(self, name: str) -> Any:
            def step(value: object, /) -> object:
                if value is not values[-1]:
                    raise TypeError("not a chain")
                names.append(name)
                values.append(object())
                return values[-1]

            return step

    try:
        return tuple(names) if method(Recorder(), values[0]) is values[-1] else ()
    except (AttributeError, TypeError):
        return ()


def _class_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"
