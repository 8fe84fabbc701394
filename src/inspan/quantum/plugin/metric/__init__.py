"""`inspan.quantum.metric_tensor`."""

import sys
from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
import pennylane as qml
import torch
from pennylane.exceptions import QuantumFunctionError

from inspan.quantum.plugin.convert.parameters import has_complex_type, is_trainable
from inspan.quantum.plugin.device import QubitDevice
from inspan.quantum.plugin.jit.function import JitFunction
from inspan.quantum.plugin.metric.frameworks import under_autograd, under_torch
from inspan.quantum.plugin.metric.geometry import Geometry


def metric_tensor(
    node: Callable[..., Any], *, argnums: int | Sequence[int] | None = None
) -> Callable[..., Any]:
    """The full Fubini-Study metric tensor of a QNode, as `qml.metric_tensor(node, approx=None)`.

    Args:
        node: A QNode on `inspan.qubit`, or its `jit`. The device needs no auxiliary wire.
        argnums: The positions of the arguments to differentiate. By default they are those that
            require a gradient, or under JAX the first.

    Returns:
        A function of the QNode's arguments. For an argument of the shape `s` it gives a tensor of
        the shape `s + s`, and for several arguments a tuple of those.

    Example:
        >>> import pennylane as qml
        >>> from inspan.quantum import metric_tensor
        >>> @qml.qnode(qml.device("inspan.qubit", wires=1))
        ... def circuit(angles):
        ...     qml.RY(angles[0], 0)
        ...     qml.RZ(angles[1], 0)
        ...     return qml.expval(qml.X(0))
        >>> angles = qml.numpy.array([0.5, 0.3])
        >>> print(metric_tensor(circuit)(angles).diagonal().round(4))
        [0.25   0.0575]
        >>> optimizer = qml.QNGOptimizer(0.1)
        >>> print(optimizer.step(circuit, angles, metric_tensor_fn=metric_tensor(circuit)).round(4))
        [0.1646 0.5466]
    """
    qnode = node
    while isinstance(qnode, JitFunction):  # Any other wrapper may change the arguments.
        qnode = qnode.__wrapped__
    if not isinstance(qnode, qml.QNode):
        raise TypeError(
            f"Expected a QNode, but got {type(qnode).__name__}. Move any classical preprocessing "
            "into the quantum function."
        )
    if not isinstance(qnode.device, QubitDevice):
        raise TypeError(
            f"Expected a QNode on inspan.qubit, but its device is {qnode.device.name}. For other "
            "devices, use qml.metric_tensor."
        )

    def tensors(*args: Any, **kwargs: Any) -> Any:
        positions = _positions(args, argnums)
        arguments = [args[position] for position in positions]
        shapes = [tuple(np.shape(argument)) for argument in arguments]
        geometry = Geometry(qnode, args, kwargs, positions)
        tensor = _framework_of(arguments)(geometry, arguments)
        ends = list(accumulate(map(prod, shapes)))
        blocks = [
            tensor[start:end, start:end].reshape(shape + shape)
            for start, end, shape in zip([0, *ends], ends, shapes, strict=False)
        ]
        return blocks[0] if len(blocks) == 1 else tuple(blocks)

    return tensors


def _positions(args: Sequence[Any], argnums: int | Sequence[int] | None) -> list[int]:
    if argnums is None and args and _is_jax(args[0]):
        argnums = 0
    if argnums is None:
        positions = [at for at, arg in enumerate(args) if _requires_gradient(arg)]
    else:
        positions = [argnums] if isinstance(argnums, int) else list(argnums)
    if not positions:
        raise QuantumFunctionError(
            "No trainable parameters. Pass an array that requires a gradient, or name the "
            "arguments in argnums."
        )
    if len(set(positions)) < len(positions) or not set(positions) <= set(range(len(args))):
        raise ValueError(
            f"Expected argnums to be distinct positions among {len(args)} positional arguments, "
            f"but got {argnums}."
        )
    for position in positions:
        argument = args[position]
        if not (hasattr(argument, "shape") or isinstance(argument, float)):
            raise TypeError(
                f"Expected argument {position} to be an array, but got {type(argument).__name__}."
            )
        if has_complex_type(argument):
            raise TypeError(
                f"Expected argument {position} to be real. Pass its real and imaginary parts."
            )
    return positions


def _requires_gradient(argument: Any) -> bool:
    return hasattr(argument, "shape") and not _is_jax(argument) and is_trainable(argument)


def _is_jax(value: Any) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)


def _framework_of(arguments: Sequence[Any]) -> Callable[[Geometry, Sequence[Any]], Any]:
    if any(map(_is_jax, arguments)):
        from inspan.quantum.plugin.metric.jax_framework import under_jax

        return under_jax
    return under_torch if any(isinstance(a, torch.Tensor) for a in arguments) else under_autograd
