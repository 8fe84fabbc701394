"""The calls: a layer with its epilogue, two layers in a row, and several layers on one input.

Each takes whatever torch's own operations would, and falls back to separate steps where it cannot
fuse. A call that has run before, and records no gradient, skips all of this with `routes.repeat`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from inspan.core.out_of_memory import raise_if_out_of_memory
from inspan.linear import operators, snapshots
from inspan.linear.activations import ACTIVATIONS, Activation, needs_preact
from inspan.linear.autograd import Fp8WeightFunction, GroupFunction, LinearFunction, MlpFunction
from inspan.linear.backends import select_backend
from inspan.linear.epilogue import Epilogue
from inspan.linear.functional import routes, unfused
from inspan.linear.functional.shapes import as_rows, flatten_batch, from_rows
from inspan.linear.precisions import Fp8Weight, Precision
from inspan.linear.projection import Projection, Up, gate_and_up, has_halves
from inspan.linear.validation import check_gated_shapes, check_operands

_GATED_NAMES = "gate_", "up_"


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Activation = None,
    precision: Precision = "full",
) -> Tensor:
    """Computes `activation(x @ weight.mT + bias)`, in one kernel where the device allows.

    The kernels are for fp16 and bf16 on NVIDIA GPUs. Other dtypes and devices use torch's own
    operations. Autograd, autocast, CUDA graphs and `torch.compile` work with both.

    Args:
        x: The input, of shape (..., K).
        weight: Of shape (N, K); or (..., N, K), which broadcasts with x as in `torch.matmul`.
        bias: None, or of shape (N,) or `weight.shape[:-1]`.
        activation: None, "relu", "gelu" (the erf form), "gelu_tanh", "silu", "quick_gelu" or
            "relu_squared".
        precision: "full" accumulates in fp32. "fp16" may accumulate fp16 tensors in fp16, which is
            twice as fast on GeForce cards. "fp8" first rounds x and the weight to e4m3, with one
            scale for each row.

    Returns:
        A tensor of shape (..., N), in the dtype of x or the one that autocast sets.

    Raises:
        ValueError: If shapes or devices do not match, or an option is unknown.
        TypeError: If an operand is not a tensor, or dtypes do not match.

    Example:
        >>> import torch
        >>> from inspan.linear import linear
        >>> x = torch.tensor([[1.0, 2.0]]).half()
        >>> weight = torch.tensor([[1.0, 1.0], [1.0, -1.0]]).half()
        >>> linear(x, weight, torch.full((2,), 0.5).half(), activation="relu")
        tensor([[3.5000, 0.0000]], dtype=torch.float16)
    """
    return run_layer(x, Projection(weight, bias, precision), activation)


def gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: Activation = "silu",
    precision: Precision = "full",
) -> Tensor:
    """Computes `activation(x @ gate_weight.mT + gate_bias) * (x @ up_weight.mT + up_bias)`.

    This is SwiGLU by default, GEGLU with a GELU, and ReGLU with "relu". It runs wherever `linear`
    does, and the weights are never concatenated.

    Args:
        x: The input, of shape (..., K).
        gate_weight: Of shape (N, K). The activation takes its result.
        up_weight: Of the same shape.
        gate_bias: None, or of shape (N,).
        up_bias: None, or of shape (N,).
        activation: As in `linear`.
        precision: "full", "fp16" or "fp8", as in `linear`.

    Returns:
        A tensor of shape (..., N), in the dtype of x or the one that autocast sets.

    Raises:
        ValueError: If shapes or devices do not match, or an option is unknown.
        TypeError: If an operand is not a tensor, or dtypes do not match.

    Example:
        >>> import torch
        >>> from inspan.linear import gated_linear
        >>> x = torch.tensor([[1.0, 2.0]]).half()
        >>> gate = torch.tensor([[1.0, 1.0], [1.0, -1.0]]).half()
        >>> gated_linear(x, gate, torch.eye(2).half() * 2, activation="relu")
        tensor([[6., 0.]], dtype=torch.float16)
    """
    check_gated_shapes(gate_weight, up_weight)
    gate = Projection(gate_weight, gate_bias, precision)
    return run_layer(x, gate, activation, Projection(up_weight, up_bias, precision))


def layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation,
    precision: Precision,
    uses_snapshot: bool,
) -> Tensor:
    """`linear`, with the weight's fp8 snapshot if `uses_snapshot`."""
    # Autocast may replace the weight by a copy, and the snapshot belongs to the original.
    has_snapshot = uses_snapshot and precision == "fp8" and routes.are_plain(weight)
    projection = Projection(weight, bias, precision)
    return run_layer(x, projection, activation, None, None, weight if has_snapshot else None)


def run_layer(
    x: Tensor,
    layer: Projection,
    activation: Activation = None,
    up: Up | None = None,
    residual: Tensor | None = None,
    original: Tensor | None = None,
) -> Tensor:
    """activation(layer(x)), times `up` if that is given; or else layer(x) + residual.

    If `original` has an fp8 snapshot, that stands for the layer's weight.
    """
    try:
        if not isinstance(up, str):
            layers = (layer,) if up is None else (layer, up)
            if results := routes.repeat(x, layers, activation, up is not None, residual):
                return results[0]  # type: ignore[no-any-return]
        return _layer(x, layer, activation, up, residual, original)
    except (MemoryError, RuntimeError) as error:
        raise_if_out_of_memory(error)
        raise


def run_mlp(
    x: Tensor,
    first: Projection,
    activation: Activation,
    up: Up | None,
    second: Projection,
    residual: Tensor | None = None,
) -> Tensor:
    """second(run_layer(x, first, activation, up)) + residual.

    In training, the activation backward is the epilogue of the second layer's backward GEMM.
    """
    if activation and torch.is_grad_enabled():
        try:
            if (y := _recorded_mlp(x, first, activation, up, second, residual)) is not None:
                return y
        except (MemoryError, RuntimeError) as error:
            raise_if_out_of_memory(error)
            raise
    return run_layer(run_layer(x, first, activation, up), second, None, None, residual)


def run_group(x: Tensor, layers: Sequence[Projection]) -> Sequence[Tensor]:
    """The results of two or three layers on one input, each dense."""
    try:
        return routes.repeat(x, layers) or _group(x, layers)
    except (MemoryError, RuntimeError) as error:
        raise_if_out_of_memory(error)
        raise


def fused_mlp(
    x: Tensor,
    first: tuple[Tensor, Tensor | None],
    activation: Activation,
    second: tuple[Tensor, Tensor | None],
    precision: Precision = "full",
) -> Tensor:
    layers = Projection(*first, precision), Projection(*second, precision)
    return run_mlp(x, layers[0], activation, None, layers[1])


def _layer(
    x: Tensor,
    layer: Projection,
    activation: Activation,
    up: Up | None,
    residual: Tensor | None,
    original: Tensor | None,
) -> Tensor:
    layers: Sequence[Projection] = (layer, up) if isinstance(up, Projection) else (layer,)
    if routes.are_proxies(x, layers):
        return unfused.compose(_symbolic, x, layer, activation, up, residual)
    x, layers = routes.prepare(x, layers, activation, _GATED_NAMES if len(layers) == 2 else ())
    layer, up = layers[0], layers[1] if len(layers) == 2 else up
    if not (_fuses_gate(layer, up) and _fuses_residual(x, layer, residual)):
        return unfused.compose(run_layer, x, layer, activation, up, residual)

    records = routes.records_gradient(x, layers, residual)
    route = routes.choose(x, layers, records, is_affine=residual is not None)
    if route == "torch":
        return unfused.compose(unfused.with_torch, x, layer, activation, up, residual)
    if isinstance(layer.weight, Fp8Weight):
        if records:
            project = partial(_recorded_fp8_weight, route)
            return unfused.compose(project, x, layer, activation, up, residual)
        if route == "operator":
            gated = layers if up is None else gate_and_up(layer, up)
            return operators.call_quantized(x, gated, activation, up is not None, residual)[0]
    elif layer.weight.dim() > 2:
        return _batch(x, layer.weight, layer, activation, route, records)
    elif records or route == "operator":
        run = LinearFunction.apply if route == "direct" else operators.LINEAR
        saves_preact = records and (needs_preact(activation) or up is not None)
        options = activation, layer.precision, saves_preact, None, None, original
        y = run(as_rows(x), layer.weight, layer.bias, *options, *_variation(up, residual))[0]
        return from_rows(y, x)

    backend = select_backend(x.device, x.dtype)
    if up is not None:
        return backend.gated(x, *gate_and_up(layer, up), activation, False)[0]
    epilogue = Epilogue(layer.bias, activation, False, residual)
    snapshot = None if original is None else snapshots.find(original)
    return backend.forward(x, layer.weight, epilogue, layer.precision, snapshot)[0]


def _batch(
    x: Tensor,
    weight: Tensor,
    layer: Projection,
    activation: Activation,
    route: routes.Route,
    records: bool,
) -> Tensor:
    shape, *operands = flatten_batch(x, weight, layer.bias, routes.needs_gradient(x))
    run: Any = LinearFunction.apply if records else operators.linear
    run = run if route == "direct" else operators.LINEAR
    y: Tensor = run(*operands, activation, layer.precision, records and needs_preact(activation))[0]
    return y.view(shape)


def _recorded_mlp(
    x: Tensor,
    first: Projection,
    activation: Activation,
    up: Up | None,
    second: Projection,
    residual: Tensor | None,
) -> Tensor | None:
    """Both layers as one node to autograd, or None if they are to run one after the other."""
    layers: Sequence[Projection] = (first, up) if isinstance(up, Projection) else (first,)
    both = (*layers, second)
    if not (routes.are_plain(x) and all(_is_plain_matrix(each, first.precision) for each in both)):
        return None
    hidden = first.shape[0] // 2 if isinstance(up, str) else first.shape[0]
    if not (_fuses_gate(first, up) and second.shape[1] == hidden):
        return None
    if not routes.records_gradient(x, both, None):
        return None
    x, layers = routes.prepare(x, layers, activation)
    first, up = layers[0], layers[1] if len(layers) == 2 else up
    route = routes.choose(x, layers, records=True, is_affine=False)
    if route == "torch":
        y = unfused.compose(unfused.with_torch, x, first, activation, up, None)
        return run_layer(y, second, None, None, residual)

    second = routes.autocast_layer(second)
    check_operands(x, second, inner=hidden)
    # A compiler fuses the addition with what follows it.
    fuses_residual = not torch.compiler.is_compiling() and _fuses_residual(x, second, residual)
    run = MlpFunction.apply if route == "direct" else operators.MLP
    operands = as_rows(x), first.weight, first.bias, second.weight, second.bias
    variation = _variation(up, residual if fuses_residual else None)
    y = from_rows(run(*operands, activation, first.precision, *variation)[0], x)
    return y if fuses_residual or residual is None else y + residual


def _group(x: Tensor, layers: Sequence[Projection]) -> Sequence[Tensor]:
    if len(layers) == 1 or routes.are_proxies(x, layers):
        return [run_layer(x, layer) for layer in layers]
    x, layers = routes.prepare(x, layers, None)
    first = layers[0]
    if not all(_are_alike(first, layer) for layer in layers[1:]):
        return _uneven_group(x, layers)

    records = routes.records_gradient(x, layers, None)
    route = routes.choose(x, layers, records, is_affine=True)
    if route == "torch":
        return [unfused.with_torch(x, layer, None) for layer in layers]
    if route == "direct" and not records:
        return select_backend(x.device, x.dtype).group(x, layers)
    if not isinstance(first.weight, Fp8Weight):
        run = GroupFunction.apply if route == "direct" else operators.GROUP
        parameters = [each for layer in layers for each in (layer.weight, layer.bias)]
        results = run(as_rows(x), first.precision, *parameters)
        return [from_rows(y, x) for y in results[: len(layers)]]
    if records:
        return [_recorded_fp8_weight(route, x, layer, None) for layer in layers]
    return operators.call_quantized(x, layers, None, False, None)


def _uneven_group(x: Tensor, layers: Sequence[Projection]) -> Sequence[Tensor]:
    """Two of three layers may still share a launch, as where only the keys have no bias."""
    for odd in range(3 if len(layers) == 3 else 0):
        pair = [*layers[:odd], *layers[odd + 1 :]]
        if _are_alike(*pair):
            results = run_group(x, pair)
            return [*results[:odd], run_layer(x, layers[odd]), *results[odd:]]
    return [run_layer(x, layer) for layer in layers]


def _recorded_fp8_weight(
    route: routes.Route, x: Tensor, layer: Any, activation: Activation
) -> Tensor:
    run = Fp8WeightFunction.apply if route == "direct" else operators.FP8_LINEAR
    weight = layer.weight
    y = run(as_rows(x), layer.bias, weight.values, weight.scales, weight.out_features)
    return ACTIVATIONS[activation].apply(from_rows(y, x))


def _symbolic(x: Tensor, layer: Projection, activation: Activation) -> Tensor:
    """Makes one projection a node of the graph that `torch.fx` is tracing."""
    if not routes.are_proxies(x, [layer]):
        return run_layer(x, layer, activation)
    precision = "full" if isinstance(layer.weight, Fp8Weight) else layer.precision
    weight = layer.dense_weight(x.dtype) if isinstance(layer.weight, Fp8Weight) else layer.weight
    arguments = x, weight, layer.bias, activation, precision
    y: Tensor = handle_torch_function(linear, arguments[:3], *arguments)
    return y


def _variation(up: Up | None, residual: Tensor | None) -> tuple[Any, ...]:
    """The operators' last arguments: residual, up, up_bias and half."""
    if isinstance(up, Projection):
        return None if residual is None else as_rows(residual), up.weight, up.bias, None
    return None if residual is None else as_rows(residual), None, None, up


def _is_plain_matrix(layer: Projection, precision: Precision) -> bool:
    is_plain = not isinstance(layer.weight, Fp8Weight) and routes.is_plain(layer)
    return is_plain and len(layer.shape) == 2 and layer.precision == precision


def _are_alike(first: Projection, second: Projection) -> bool:
    """Whether one kernel can take both."""
    return (
        first.precision == second.precision
        and isinstance(first.weight, Fp8Weight) == isinstance(second.weight, Fp8Weight)
        and (first.bias is None) == (second.bias is None)
        and len(first.shape) == len(second.shape) == 2
    )


def _fuses_gate(layer: Projection, up: Up | None) -> bool:
    if isinstance(up, Projection):
        return _are_alike(layer, up) and layer.shape[0] == up.shape[0]
    return up is None or (len(layer.shape) == 2 and has_halves(layer))


def _fuses_residual(x: Tensor, layer: Projection, residual: Tensor | None) -> bool:
    """Whether it has the very form of the layer's result."""
    return residual is None or (
        routes.are_plain(x)
        and routes.are_plain(residual)
        and len(layer.shape) == 2
        and residual.shape == (*x.shape[:-1], layer.shape[0])
        and (residual.dtype, residual.device) == (x.dtype, x.device)
        and residual.is_contiguous()
    )
