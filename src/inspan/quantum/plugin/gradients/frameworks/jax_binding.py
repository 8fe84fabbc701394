"""A `CircuitFunction` as a JAX primitive.

PennyLane's own routes give a silent zero for a second derivative, need whole Jacobians under `jit`,
and confuse `vmap` with broadcasting. Here `vmap` goes to the axis of copies, which the engine runs
as one batch. The modules that import JAX are loaded only for a circuit that uses it.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from inspan.quantum.plugin.convert.parameters import is_tracer
from inspan.quantum.plugin.gradients.frameworks.jax_callbacks import Task, compiled, run, shape_of
from inspan.quantum.plugin.gradients.function import CircuitFunction, Operand
from inspan.quantum.plugin.gradients.products import (
    MAX_ORDER,
    Kind,
    Products,
    third_derivative_error,
    transposed,
)
from inspan.quantum.plugin.gradients.wiring import Layout


def call(function: CircuitFunction, operands: Sequence[Any]) -> list[Any]:
    arrays = [each if isinstance(each, jax.Array) else np.asarray(each) for each in operands]
    function = function.narrowed(
        tuple(Operand(each.shape, each.dtype.kind == "c", is_tracer(each)) for each in arrays)
    )
    values = jnp.concatenate(list(map(_reals, arrays)))[None]
    results = _simulate.bind(values, products=Products(function), task=Task.RESULTS)
    return [_read(layout, results[0]) for layout in function.outputs]


def _reals(array: Any) -> Any:
    pairs = jnp.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
    return jnp.ravel(pairs).astype(float)


def _read(layout: Layout, vector: Any) -> Any:
    part = vector[layout.span]
    part = jax.lax.complex(part[0::2], part[1::2]) if layout.is_complex else part
    return part.reshape(layout.shape)


def _eagerly(*operands: Any, products: Products, task: Task | Kind) -> Any:
    return jnp.asarray(run(products, task, shape_of(products, task, operands[0]).dtype, *operands))


def _abstractly(values: Any, *vectors: Any, products: Products, task: Task | Kind) -> Any:
    result = shape_of(products, task, values)
    return jax.core.ShapedArray(result.shape, result.dtype)


def _lowered(context: Any, *operands: Any, **parameters: Any) -> Any:
    module = context.module_context
    is_alone = len(module.platforms) == 1 == getattr(module.axis_context, "num_devices", None)
    callback = partial(compiled, platform=module.platforms[0] if is_alone else None)
    return mlir.lower_fun(callback, multiple_results=False)(context, *operands, **parameters)


def _differentiated(
    primals: Sequence[Any], tangents: Sequence[Any], products: Products, task: Task | Kind
) -> tuple[Any, Any]:
    bind, (values, *vectors) = partial(_simulate.bind, products=products), primals
    if isinstance(task, Kind):
        if len(vectors) == MAX_ORDER and type(tangents[0]) is not ad.Zero:
            raise third_derivative_error()
        terms = (
            bind(values, *vectors[:at], tangent, *vectors[at + 1 :], task=task)
            for at, tangent in zip((len(vectors), *range(len(vectors))), tangents, strict=True)
            if type(tangent) is not ad.Zero
        )
        return bind(*primals, task=task), reduce(jnp.add, terms)
    tangent = ad.instantiate_zeros(tangents[0])
    if not products.function.has_one_gradient:
        results = bind(values, task=Task.RESULTS_FOR_DERIVATIVE)
        return results, bind(values, tangent, task=Kind.FORWARD)
    both = bind(values, task=Task.RESULT_AND_GRADIENT)
    slope = jnp.sum(both[:, 1:] * tangent, axis=1, keepdims=True)
    dtype = shape_of(products, Task.RESULTS, values).dtype
    if task is not Task.RESULT_AND_GRADIENT:
        return both[:, :1].astype(dtype), slope.astype(dtype)
    curvature = bind(values, jnp.ones((len(values), 1), dtype), tangent, task=Kind.REVERSE)
    return both, jnp.concatenate([slope, curvature], axis=1)


def _transposed(cotangent: Any, values: Any, *vectors: Any, products: Products, task: Kind) -> Any:
    position = list(map(ad.is_undefined_primal, vectors)).index(True)
    kind, others = transposed(task, vectors, position, ad.instantiate_zeros(cotangent))
    product = _simulate.bind(values, *others, products=products, task=kind)
    return [None, *(product if at == position else None for at in range(len(vectors)))]


def _mapped(operands: Sequence[Any], axes: Sequence[int | None], **parameters: Any) -> Any:
    pairs = list(zip(operands, axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    stacks = [
        jnp.broadcast_to(each, (size, *each.shape)) if axis is None else jnp.moveaxis(each, axis, 0)
        for each, axis in pairs
    ]
    result = _simulate.bind(*(jax.lax.collapse(stack, 0, 2) for stack in stacks), **parameters)
    return result.reshape(*stacks[0].shape[:2], result.shape[1]), 0


_simulate = Primitive("inspan_simulate")
_simulate.def_impl(_eagerly)
_simulate.def_abstract_eval(_abstractly)
mlir.register_lowering(_simulate, _lowered)
ad.primitive_jvps[_simulate] = _differentiated
ad.primitive_transposes[_simulate] = _transposed
batching.primitive_batchers[_simulate] = _mapped
