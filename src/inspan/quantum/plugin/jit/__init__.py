"""Tracing a QNode once, and replaying it without PennyLane."""

from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar, overload

import torch
from pennylane.qnn import TorchLayer

from inspan.quantum.plugin.jit.function import JitFunction
from inspan.quantum.plugin.jit.layer import jitted_layer

_P = ParamSpec("_P")
_Result = TypeVar("_Result")


@overload
def jit(node: torch.nn.Module) -> torch.nn.Module: ...


@overload
def jit(
    node: Callable[_P, _Result],
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
) -> Callable[_P, _Result]: ...


def jit(
    node: Callable[..., Any],
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
) -> Callable[..., object]:
    """Traces a QNode once for each kind of call, and then replays it without PennyLane.

    The quantum function runs once for each set of shapes, dtypes and static values. Results and
    their derivatives are those of the QNode, in the framework of the arguments: torch, autograd,
    JAX or NumPy. What the function closes over is followed if it changes. A call that cannot be
    replayed runs as the plain QNode, with one warning that says why.

    Args:
        node: A QNode on one of Inspan's devices, a function that calls some, or a `TorchLayer`.
        static_argnums: The positions of arguments whose values decide the circuit's structure.
            They must be hashable, and each new value is traced anew.
        static_argnames: The names of such arguments.

    Returns:
        A function with the arguments of `node`. For a layer, a module with the same parameters.

    Raises:
        TypeError: In a call, if the function branches on an argument that is not static.

    Example:
        >>> import pennylane as qml, torch
        >>> from inspan.quantum import jit
        >>> @jit
        ... @qml.qnode(qml.device("inspan.qubit", wires=2))
        ... def circuit(angles):
        ...     qml.RY(2 * angles[0], 0)
        ...     qml.CNOT([0, 1])
        ...     return qml.expval(qml.Z(1))
        >>> angles = torch.tensor([0.25], dtype=torch.float64, requires_grad=True)
        >>> circuit(angles).backward()
        >>> print(f"{angles.grad.item():.4f}")
        -0.9589
    """
    if not isinstance(node, torch.nn.Module):
        if not callable(node):
            raise TypeError(f"Expected a QNode or a TorchLayer, but got {type(node).__name__}.")
        return JitFunction(node, static_argnums, static_argnames)
    if not isinstance(node, TorchLayer):
        raise TypeError(
            f"Expected a QNode or a TorchLayer, but got a {type(node).__name__} module. Apply jit "
            "to the QNodes or the TorchLayers in it, or to its forward method."
        )
    if static_argnums != () or static_argnames != ():
        raise ValueError("A TorchLayer has no static arguments.")
    return jitted_layer(node)
