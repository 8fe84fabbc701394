"""The numbers inside PennyLane's operators, and which of them are being differentiated."""

import sys
from collections.abc import Iterable, Sequence
from operator import is_
from typing import Any

import numpy as np
import pennylane as qml
import scipy.sparse
import torch
from autograd.tracer import getval, isbox
from pennylane.operation import Operator
from pennylane.ops import Conditional
from pennylane.tape import QuantumScript
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.autograd.forward_ad import unpack_dual

from inspan.core.out_of_memory import require_host_memory
from inspan.quantum.plugin.tracing.calls import is_discrete, shape_of
from inspan.quantum.plugin.tracing.graph import Origin
from inspan.quantum.plugin.tracing.trace import active_trace

_PLAIN_NUMBERS = frozenset({int, float, complex, np.int64, np.float64, np.complex128})
_DENSE_COPIES = 3  # that exist at once while an array is read


def numbers_of(op: Operator) -> Sequence[Any]:
    """All its parameters. `op.data` misses inner operators' and those in object arrays."""
    if isinstance(op, Conditional):
        return numbers_of(op.base)
    leaves = qml.pytrees.flatten(op)[0] if holds_operators(op) else op.data
    return [
        number
        for leaf in leaves
        for number in (
            leaf.flat if isinstance(leaf, np.ndarray) and leaf.dtype == object else [leaf]
        )
    ]


def holds_operators(op: Operator) -> bool:
    if not op.hyperparameters or type(op) is qml.CNOT:
        return False
    values = (v[0] if isinstance(v, list | tuple) and v else v for v in op.hyperparameters.values())
    return any(isinstance(value, Operator) for value in values)


def are_plain(values: Iterable[Any]) -> bool:
    return _PLAIN_NUMBERS.issuperset(map(type, values))


def is_trainable(value: Any) -> bool:
    """Whether PennyLane will ask for its derivative, even if it then discards that."""
    if type(value) in _PLAIN_NUMBERS or value is None:
        return False
    return bool(isbox(value) or qml.math.requires_grad(value)) or _may_be_trained(value)


def _may_be_trained(value: Any) -> bool:
    """While `jit` traces, any float from an argument may need a gradient in a later call."""
    if not ((trace := active_trace()) and (variable := trace.variable_of(value))):
        return False
    return trace.origin_of(variable) >= Origin.ARGUMENT and not is_discrete(variable.sample)


def traced_numbers(tape: QuantumScript) -> list[Any]:
    return [value for op in tape.operations for value in numbers_of(op) if is_traced(value)]


def has_history(value: Any) -> bool:
    """Unlike `is_traced`, this also holds while torch has recording turned off."""
    if isinstance(value, torch.Tensor):
        return value.requires_grad
    return not isinstance(value, np.ndarray) and is_trainable(value)


def has_complex_type(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_complex()
    return bool(np.iscomplexobj(getval(value)))


def is_real(value: Any) -> bool:
    """Whether it is real, and must stay real when it is trained."""
    return not has_complex_type(value) or not (is_traced(value) or to_array(value).imag.any())


def is_traced(value: Any) -> bool:
    """Whether a framework is recording it, so that its derivative matters."""
    if type(value) in _PLAIN_NUMBERS:
        return False
    if _may_be_trained(value):
        return True
    if isinstance(value, torch.Tensor):
        records = value.requires_grad and torch.is_grad_enabled()
        return records or is_functorch_wrapped_tensor(value) or has_tangent(value)
    return not isinstance(value, np.ndarray) and is_trainable(value)


def has_tangent(value: Any) -> bool:
    """Whether it is a dual tensor of torch's forward mode."""
    return isinstance(value, torch.Tensor) and unpack_dual(value).tangent is not None


def is_tracer(value: Any) -> bool:
    """Whether JAX or `torch.func` stands in for it, so that its value cannot be read."""
    if isinstance(value, torch.Tensor):
        return is_functorch_wrapped_tensor(value)
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].core.Tracer)


def is_differentiated(value: Any) -> bool:
    """As `is_traced`, but false for a value that only `jax.jit` or `jax.vmap` traces."""
    return is_traced(value) and type(value).__name__ not in ("DynamicJaxprTracer", "BatchTracer")


def to_array(value: Any) -> np.ndarray:
    if (trace := active_trace()) and trace.variable_of(value):
        return np.asarray(trace.read(to_array, value))
    if type(value) in _PLAIN_NUMBERS or isinstance(value, np.ndarray | list | tuple):
        return np.asarray(value)
    if scipy.sparse.issparse(value):
        needed = _DENSE_COPIES * 16 * value.shape[0] * value.shape[1]
        require_host_memory(
            needed, f"A sparse array of the shape {value.shape}", "It is made dense."
        )
        return np.asarray(value.toarray())
    if isinstance(value, torch.Tensor):
        with torch._C._DisableFuncTorch():  # A transform would wrap even a constant's copy.
            return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.asarray(qml.math.to_numpy(value))


def placeholder(value: Any) -> np.ndarray:
    """Zeros that stand for a traced value while a tape is read."""
    return np.zeros(shape_of(value), complex if has_complex_type(value) else float)


def in_one_framework(left: Any, right: Any) -> tuple[Any, Any]:
    """Torch takes no NumPy operand, nor a tensor from another device. The others mix freely."""
    if isinstance(right, torch.Tensor) and isinstance(left, torch.Tensor | np.ndarray):
        return _tensor_on(right.device, left), right
    if isinstance(left, torch.Tensor) and isinstance(right, np.ndarray):
        return left, _tensor_on(left.device, right)
    return left, right


def _tensor_on(device: torch.device, value: torch.Tensor | np.ndarray) -> torch.Tensor:
    tensor = value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
    return tensor.to(device)


def times(left: Any, right: Any) -> Any:
    left, right = in_one_framework(left, right)
    # NumPy's scalars would try to read a traced operand on their right.
    return right * left if isinstance(left, np.generic) else left * right


def stacked(scalars: Sequence[Any]) -> Any:
    if any(map(is_traced, scalars)):
        return qml.math.stack(scalars)
    return np.array(list(map(to_array, scalars)))


def are_same(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Compares by identity, since comparing operators is slow."""
    return len(left) == len(right) and all(map(is_, left, right))
