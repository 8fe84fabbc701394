"""The metric tensor under JAX. This module is loaded only for arguments of that framework."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from inspan.quantum.plugin.convert.parameters import is_tracer
from inspan.quantum.plugin.metric.geometry import Geometry, derivative_error


def under_jax(geometry: Geometry, arguments: Sequence[Any]) -> Any:
    arrays = [jnp.asarray(each, jnp.result_type(each, float)) for each in arguments]
    flat = jnp.concatenate([array.ravel() for array in arrays])
    result = jax.ShapeDtypeStruct((len(flat), len(flat)), flat.dtype)

    def parameters(vector: Any) -> tuple[Any, Any]:
        pieces = jnp.split(vector, np.cumsum([array.size for array in arrays])[:-1])
        shaped = [piece.reshape(a.shape) for piece, a in zip(pieces, arrays, strict=True)]
        traced = geometry.parameters(shaped, is_tracer)
        values = jnp.concatenate([jnp.zeros(0, flat.dtype), *(each.ravel() for each in traced)])
        return values, values

    def on_host(values: Any, jacobian: Any) -> np.ndarray:
        tensor = geometry.tensor(np.asarray(values, float), np.asarray(jacobian, float))
        return tensor.astype(result.dtype)

    @jax.custom_jvp
    def tensor(values: Any, jacobian: Any) -> Any:
        if is_tracer(values) or is_tracer(jacobian):
            return jax.pure_callback(on_host, result, values, jacobian, vmap_method="sequential")
        return jnp.asarray(on_host(values, jacobian))  # A callback would compile at every call.

    @tensor.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise derivative_error()

    jacobian, values = jax.jacfwd(parameters, has_aux=True)(flat)
    return tensor(values, jacobian)
