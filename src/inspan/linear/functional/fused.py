"""What the fused kernels take, and the calls that reach them. Operands are valid by now."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from inspan.linear import operators, snapshots
from inspan.linear.activations import ACTIVATIONS, Activation, needs_preact
from inspan.linear.autograd import Fp8WeightFunction, GroupFunction, LinearFunction, MlpFunction
from inspan.linear.backends import select_backend
from inspan.linear.epilogue import Epilogue
from inspan.linear.functional import routes, unfused
from inspan.linear.functional.shapes import as_rows, flatten_batch, fresh_from_rows, from_rows
from inspan.linear.kept_plans import KeptPlans
from inspan.linear.precisions import Fp8Weight
from inspan.linear.projection import Projection, Up, gate_and_up, has_halves


def are_alike(first: Projection, second: Projection) -> bool:
    """Whether one kernel can take both."""
    return (
        first.precision == second.precision
        and isinstance(first.weight, Fp8Weight) == isinstance(second.weight, Fp8Weight)
        and (first.bias is None) == (second.bias is None)
        and len(first.shape) == len(second.shape) == 2
    )


def takes_gate(layer: Projection, up: Up | None) -> bool:
    if isinstance(up, Projection):
        return are_alike(layer, up) and layer.shape[0] == up.shape[0]
    return up is None or (len(layer.shape) == 2 and has_halves(layer))


def takes_residual(x: Tensor, layer: Projection, residual: Tensor | None) -> bool:
    """Whether it has the very form of the layer's result."""
    return residual is None or (
        routes.are_plain(x)
        and routes.are_plain(residual)
        and len(layer.shape) == 2
        and residual.shape == (*x.shape[:-1], layer.shape[0])
        and (residual.dtype, residual.device) == (x.dtype, x.device)
        and residual.is_contiguous()
    )


def takes_mlp(first: Projection, up: Up | None, second: Projection) -> bool:
    """Whether an MLP's layers fit each other, and one backward pass can serve them."""
    hidden = first.shape[0] // 2 if isinstance(up, str) else first.shape[0]
    return (
        first.precision == second.precision
        and isinstance(first.weight, Tensor)
        and isinstance(second.weight, Tensor)
        and routes.is_plain(second)
        and len(first.shape) == 2
        and second.shape[1:] == (hidden,)
        and takes_gate(first, up)
    )


def layer(
    route: routes.Route,
    records: bool,
    x: Tensor,
    layer: Projection,
    activation: Activation,
    up: Up | None,
    residual: Tensor | None,
    original: Tensor | None,
    plans: KeptPlans | None,
) -> Tensor:
    if isinstance(layer.weight, Fp8Weight):
        if records:
            project = partial(_recorded_fp8_weight, route)
            return unfused.compose(project, x, layer, activation, up, residual)
        if route == "operator":
            layers = (layer,) if up is None else gate_and_up(layer, up)
            return operators.call_quantized(x, layers, activation, up is not None, residual)[0]
    elif layer.weight.dim() > 2:
        return _batch(x, layer.weight, layer, activation, route, records)
    elif records or route == "operator":
        saves_preact = records and (needs_preact(activation) or up is not None)
        options = activation, layer.precision, saves_preact, None, None, original
        inputs = as_rows(x), layer.weight, layer.bias, *options, *_variation(up, residual)
        if route != "direct":
            return from_rows(operators.LINEAR(*inputs)[0], x)
        y = LinearFunction.apply(*inputs, plans)[0]
        is_saved = activation is not None and not saves_preact
        return from_rows(y, x) if is_saved else fresh_from_rows(y, x)

    backend = select_backend(x.device, x.dtype)
    if up is not None:
        return backend.gated(x, *gate_and_up(layer, up), activation, False)[0]
    epilogue = Epilogue(layer.bias, activation, False, residual)
    snapshot = None if original is None else snapshots.find(original)
    return backend.forward(x, layer.weight, epilogue, layer.precision, snapshot)[0]


def mlp(
    route: routes.Route,
    x: Tensor,
    first: Projection,
    activation: Activation,
    up: Up | None,
    second: Projection,
    residual: Tensor | None,
    plans: KeptPlans | None,
) -> Tensor:
    """Both layers as one node to autograd."""
    # A compiler fuses the addition with what follows it.
    is_compiled = route != "direct" and torch.compiler.is_compiling()
    is_fused = not is_compiled and takes_residual(x, second, residual)
    operands = as_rows(x), first.weight, first.bias, second.weight, second.bias
    inputs = *operands, activation, first.precision, *_variation(up, residual if is_fused else None)
    if route == "direct":
        y = fresh_from_rows(MlpFunction.apply(*inputs, plans)[0], x)
    else:
        y = from_rows(operators.MLP(*inputs)[0], x)
    return y if is_fused or residual is None else y + residual


def group(
    route: routes.Route,
    records: bool,
    x: Tensor,
    layers: Sequence[Projection],
    plans: KeptPlans | None,
) -> Sequence[Tensor]:
    first = layers[0]
    if route == "direct" and not records:
        return select_backend(x.device, x.dtype).group(x, layers)
    if not isinstance(first.weight, Fp8Weight):
        # As in torch, x is saved only if its rows are a view of it. Otherwise it may be changed.
        inputs: list[Any] = [x if x.is_contiguous() else from_rows(as_rows(x), x), first.precision]
        for each in layers:
            inputs += each.weight, each.bias
        is_direct = route == "direct"
        results = GroupFunction.apply(*inputs, plans) if is_direct else operators.GROUP(*inputs)
        return results[: len(layers)]  # type: ignore[no-any-return]
    if records:
        return [_recorded_fp8_weight(route, x, layer, None) for layer in layers]
    return operators.call_quantized(x, layers, None, False, None)


def _batch(
    x: Tensor,
    weight: Tensor,
    layer: Projection,
    activation: Activation,
    route: routes.Route,
    records: bool,
) -> Tensor:
    shape, *operands = flatten_batch(x, weight, layer.bias, routes.needs_gradient(x))
    inputs: Any = *operands, activation, layer.precision, records and needs_preact(activation)
    if route == "direct" and records:
        y: Tensor = LinearFunction.apply(*inputs, None)[0]
    else:
        y = (operators.linear if route == "direct" else operators.LINEAR)(*inputs)[0]
    return y.view(shape)


def _recorded_fp8_weight(
    route: routes.Route, x: Tensor, layer: Any, activation: Activation
) -> Tensor:
    run = Fp8WeightFunction.apply if route == "direct" else operators.FP8_LINEAR
    weight = layer.weight
    y = run(as_rows(x), layer.bias, weight.values, weight.scales, weight.out_features)
    return ACTIVATIONS[activation].apply(from_rows(y, x))


def _variation(up: Up | None, residual: Tensor | None) -> tuple[Any, ...]:
    """The operators' last arguments: residual, up, up_bias and half."""
    if isinstance(up, Projection):
        return None if residual is None else as_rows(residual), up.weight, up.bias, None
    return None if residual is None else as_rows(residual), None, None, up
