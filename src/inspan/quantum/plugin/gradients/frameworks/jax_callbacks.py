"""Running the JAX primitive: on arrays, or from compiled code on XLA's own buffers."""

from enum import Enum, auto
from functools import partial
from typing import Any

import jax
import numpy as np

from inspan.core.out_of_memory import SMALL_BYTES
from inspan.quantum.plugin.gradients.products import Kind, Products

try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:
    buffer_callback = None


class Task(Enum):
    """What the primitive computes from the values alone. With vectors, it takes a `Kind`."""

    RESULTS = auto()
    RESULTS_FOR_DERIVATIVE = auto()
    RESULT_AND_GRADIENT = auto()  # of a scalar, side by side


def shape_of(products: Products, task: Task | Kind, values: Any) -> jax.ShapeDtypeStruct:
    function, (copies, count) = products.function, values.shape
    if task in (Kind.REVERSE, Task.RESULT_AND_GRADIENT):
        return jax.ShapeDtypeStruct((copies, count + (task is not Kind.REVERSE)), values.dtype)
    dtype = jax.dtypes.canonicalize_dtype(function.dtype)
    return jax.ShapeDtypeStruct((copies, function.result_count), dtype)


def run(products: Products, task: Task | Kind, dtype: np.dtype, *operands: Any) -> np.ndarray:
    values, *vectors = map(np.asarray, operands)
    if isinstance(task, Kind):
        result = products.compute(task, values, *vectors)
    else:
        result = products.results(values, gradient_follows=task is not Task.RESULTS)
    if task is Task.RESULT_AND_GRADIENT:
        gradient = products.compute(Kind.REVERSE, values, np.ones_like(result))
        result = np.concatenate([result, gradient], axis=1)
    return result.astype(dtype, copy=False)


def compiled(*operands: Any, products: Products, task: Task | Kind, platform: str | None) -> Any:
    """`platform` is None if the program runs on several devices, and would call back on each."""
    _check_room(products, task, len(operands[0]))
    shape = shape_of(products, task, operands[0])
    if buffer_callback is not None and platform == "cpu":
        return buffer_callback(partial(_on_host, products, task), shape)(*operands)
    return jax.pure_callback(partial(run, products, task, shape.dtype), shape, *operands)


def _on_host(products: Products, task: Task | Kind, _: Any, output: Any, *operands: Any) -> None:
    result = np.asarray(output)
    result[...] = run(products, task, result.dtype, *operands)


def _check_room(products: Products, task: Task | Kind, copies: int) -> None:
    """XLA allocates the results before the callback runs, and wraps the callback's errors."""
    for wiring in products.function.wirings:
        job, batch_size = wiring.job, copies * wiring.job.inputs.batch_size
        if 16 * batch_size << job.circuit.wire_count > SMALL_BYTES:
            angles = np.broadcast_to(0.0, (job.circuit.angle_count, batch_size))
            products.function.simulator.check_room(
                job._replace(inputs=job.inputs._replace(angles=angles)),
                gradient=task not in (Task.RESULTS, Task.RESULTS_FOR_DERIVATIVE),
            )
