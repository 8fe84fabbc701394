"""Running the JAX primitive: on arrays, or from compiled code on XLA's own buffers."""

from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from inspan.core.out_of_memory import SMALL_BYTES
from inspan.quantum.plugin.convert.parameters import to_array
from inspan.quantum.plugin.gradients.point import ONE_GRADIENT, point_at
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
    elif task is Task.RESULT_AND_GRADIENT:
        point = point_at(products.function, values.astype(float, copy=False))
        result = np.concatenate(point.result_and_gradient(), axis=1)
    else:
        result = products.results(values, gradient_follows=task is Task.RESULTS_FOR_DERIVATIVE)
    return result.astype(dtype, copy=False)


def compiled(*operands: Any, products: Products, task: Task | Kind, platform: str | None) -> Any:
    """`platform` is None if the program runs on several devices, and would call back on each."""
    shape = shape_of(products, task, operands[0])
    if not shape.size:
        return jnp.zeros(shape.shape, shape.dtype)
    _check_room(products, task, len(operands[0]))
    products.function.is_reused = True
    if buffer_callback is not None and platform == "cpu":
        return buffer_callback(partial(_on_host, products, task), shape)(*operands)
    if buffer_callback is not None and platform == "cuda" and _stays(products, task, operands):
        if task is Task.RESULT_AND_GRADIENT:
            return _side_by_side(products, operands[0][0])
        return buffer_callback(partial(_on_gpu, products, task), shape)(*operands)
    return jax.pure_callback(partial(run, products, task, shape.dtype), shape, *operands)


def _stays(products: Products, task: Task | Kind, operands: Sequence[Any]) -> bool:
    """Whether a GPU's buffers should go straight to a resident job.

    Only the host can tell that a backward pass has the values of the latest forward pass. So on
    this path it runs forward again, which for a large state would cost more than the copies.
    """
    function, copies = products.function, len(operands[0])
    if copies > 1 or function.has_cones or not (resident := function.resident):
        return False
    is_two_step = task is Task.RESULTS_FOR_DERIVATIVE or (
        task is Kind.REVERSE and len(operands) == 2
    )
    is_one_step = task in (Task.RESULTS, Task.RESULT_AND_GRADIENT)
    return resident.device.type == "cuda" and (
        is_one_step or (is_two_step and resident.is_replayed)
    )


def _on_host(products: Products, task: Task | Kind, _: Any, output: Any, *operands: Any) -> None:
    result = np.asarray(output)
    result[...] = run(products, task, result.dtype, *operands)


def _on_gpu(products: Products, task: Task | Kind, context: Any, *buffers: Any) -> None:
    function, (output, values, *vectors) = products.function, map(_tensor_of, buffers)
    with _stream_of(context, output.device):
        if not function.takes_tensors_on(output.device):
            output.copy_(_through_host(products, task, values, *vectors))
        elif vectors:
            output.copy_(point_at(function, values).vjp(*vectors))
        else:
            output.copy_(point_at(function, values).results(gradient_follows=False))


def _side_by_side(products: Products, values: Any) -> Any:
    """XLA cancels this concatenation against the slices that follow, so it launches no kernel."""
    shapes = [jax.ShapeDtypeStruct((size,), values.dtype) for size in (1, len(values))]
    parts = buffer_callback(partial(_gradient_on_gpu, products), shapes)(values)
    return jnp.concatenate([part[None] for part in parts], axis=1)


def _gradient_on_gpu(products: Products, context: Any, outputs: Any, operand: Any) -> None:
    function, (result, gradient, values) = products.function, map(_tensor_of, (*outputs, operand))
    with _stream_of(context, device := values.device):
        if (resident := function.resident) and resident.device == device:
            resident.write_results_and_gradient(values, result, gradient)
            function.track(**ONE_GRADIENT)
        else:
            (both,) = _through_host(products, Task.RESULT_AND_GRADIENT, values[None])
            result.copy_(both[:1])
            gradient.copy_(both[1:])


def _through_host(products: Products, task: Task | Kind, *operands: torch.Tensor) -> torch.Tensor:
    """For when JAX and the simulator use different GPUs."""
    return torch.from_numpy(run(products, task, np.dtype(float), *map(to_array, operands)))


def _tensor_of(buffer: Any) -> torch.Tensor:
    return from_dlpack(buffer.__dlpack__())


def _stream_of(context: Any, device: torch.device) -> torch.cuda.Stream:
    """XLA's stream, to enter directly, since `torch.cuda.stream` is slow.

    The object is new each time, because it remembers the stream that its thread had before.
    """
    return torch.cuda.Stream(**_stream_fields(context.stream, device))


@lru_cache(64)
def _stream_fields(handle: int, device: torch.device) -> dict[str, Any]:
    stream = torch.cuda.ExternalStream(handle, device)
    return {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}


def _check_room(products: Products, task: Task | Kind, copies: int) -> None:
    """XLA allocates the results before the callback runs, and wraps the callback's errors."""
    for wiring in products.function.wirings:
        job, batch_size = wiring.job, copies * wiring.job.inputs.batch_size
        if 16 * batch_size << job.circuit.state_bits > SMALL_BYTES:
            angles = np.broadcast_to(0.0, (job.circuit.angle_count, batch_size))
            products.function.simulator.check_room(
                job._replace(inputs=job.inputs._replace(angles=angles)),
                gradient=task not in (Task.RESULTS, Task.RESULTS_FOR_DERIVATIVE),
            )
