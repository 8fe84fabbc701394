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
from inspan.linear.functional.plans import Plans
from inspan.linear.functional.shapes import as_rows, flatten_batch, from_rows
from inspan.linear.precisions import Fp8Weight
from inspan.linear.projection import Projection, Up, gate_and_up, has_halves, layers_of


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
    plans: Plans | None,
) -> Tensor:
    if isinstance(layer.weight, Fp8Weight):
        if records:
            project = partial(_recorded_fp8_weight, route)
            return unfused.compose(project, x, layer, activation, up, residual)
        if route == "operator":
            layers = layers_of(layer, up)
            return operators.call_quantized(x, layers, activation, up is not None, residual)[0]
    elif layer.weight.dim() > 2:
        return _batch(x, layer.weight, layer, activation, route, records)
    elif records or route == "operator":
        rows, residual = as_rows(x), None if residual is None else as_rows(residual)
        saves_preact = records and (needs_preact(activation) or up is not None)
        options = activation, layer.precision, saves_preact, None, None, original
        inputs = rows, layer.weight, layer.bias, *options, residual, *_gating(up)
        if route != "direct":
            y, _ = operators.LINEAR(*inputs)
        elif plans and plans.gemms:
            y, _ = LinearFunction.apply(*inputs, partial(plans.linear, rows, layer, up, residual))
        else:
            y, _ = LinearFunction.apply(*inputs, None)
            if plans:
                epilogue = Epilogue(None, activation, saves_preact, residual)
                plans.learn((rows, layers_of(layer, up), epilogue, up is not None))
        return from_rows(y, x)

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
    plans: Plans | None,
) -> Tensor:
    """Both layers as one node to autograd."""
    # A compiler fuses the addition with what follows it.
    if residual is not None and (
        torch.compiler.is_compiling() or not takes_residual(x, second, residual)
    ):
        return mlp(route, x, first, activation, up, second, None, plans) + residual
    rows, residual = as_rows(x), None if residual is None else as_rows(residual)
    parameters = first.weight, first.bias, second.weight, second.bias
    inputs = rows, *parameters, activation, first.precision, residual, *_gating(up)
    if route != "direct":
        y, _, _ = operators.MLP(*inputs)
    elif plans and plans.gemms:
        y, _, _ = MlpFunction.apply(*inputs, partial(plans.mlp, rows, first, up, second, residual))
    else:
        y, hidden, _ = MlpFunction.apply(*inputs, None)
        if plans:
            epilogue = Epilogue(None, activation, needs_preact(activation) or up is not None)
            plans.learn(
                (rows, layers_of(first, up), epilogue, up is not None),
                (hidden, (second,), Epilogue(residual=residual), False),
            )
    return from_rows(y, x)


def group(
    route: routes.Route, records: bool, x: Tensor, layers: Sequence[Projection], plans: Plans | None
) -> Sequence[Tensor]:
    first = layers[0]
    if route == "direct" and not records:
        return select_backend(x.device, x.dtype).group(x, layers)
    if not isinstance(first.weight, Fp8Weight):
        inputs: list[Any] = [x, first.precision]
        for each in layers:
            inputs += each.weight, each.bias
        if route != "direct":
            results: Sequence[Tensor] = operators.GROUP(*inputs)
        elif plans and plans.gemms:
            results = GroupFunction.apply(*inputs, partial(plans.group, x, layers))
        else:
            results = GroupFunction.apply(*inputs, None)
            if plans:
                plans.learn((x, layers, Epilogue(), False))
        return results[: len(layers)]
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
    if route == "direct":
        y: Tensor = (LinearFunction.apply(*inputs, None) if records else operators.linear(*inputs))[
            0
        ]
    else:
        y = operators.LINEAR(*inputs)[0]
    return y.view(shape)


def _recorded_fp8_weight(
    route: routes.Route, x: Tensor, layer: Any, activation: Activation
) -> Tensor:
    run = Fp8WeightFunction.apply if route == "direct" else operators.FP8_LINEAR
    weight = layer.weight
    y = run(as_rows(x), layer.bias, weight.values, weight.scales, weight.out_features)
    return ACTIVATIONS[activation].apply(from_rows(y, x))


def _gating(up: Up | None) -> tuple[Any, ...]:
    """The operators' last arguments: up, up_bias and half."""
    return (up.weight, up.bias, None) if isinstance(up, Projection) else (None, None, up)
