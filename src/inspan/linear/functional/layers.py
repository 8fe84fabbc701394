"""The calls: a layer with its epilogue, two layers in a row, and several layers on one input.

Each takes whatever torch's own operations would, and falls back to separate steps where it cannot
fuse. A call that has run before skips these choices, with `routes.repeat` or `recorded_before`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from inspan.core.out_of_memory import raise_if_out_of_memory
from inspan.linear.activations import Activation
from inspan.linear.functional import fused, routes, unfused
from inspan.linear.precisions import Fp8Weight, Precision
from inspan.linear.projection import Projection, Up
from inspan.linear.validation import check_gated_shapes, check_operands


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
    layers = (layer, up) if isinstance(up, Projection) else (layer,)
    try:
        if routes.is_faster_in_torch(x, layers, activation is None and up is None):
            try:
                return unfused.compose(unfused.with_torch, x, layer, activation, up, residual)
            except Exception:  # validation names the cause more clearly
                routes.prepare(x, layers, activation, plain=True, gated=len(layers) == 2)
                raise
        if type(up) is not str and (
            results := routes.repeat(x, layers, activation, up is not None, residual)
        ):
            return results[0]  # type: ignore[no-any-return]
        options, given = (activation, up if type(up) is str else None), x
        if known := routes.recorded_before(options, x, layers, residual):
            x, prepared, plans = known
            layer, up = prepared if len(prepared) == 2 else (prepared[0], up)
            return fused.layer("direct", True, x, layer, activation, up, residual, original, plans)
        plain, records = routes.scan(x, layers, residual)
        if not plain and routes.are_proxies(x, layers):
            return unfused.compose(_symbolic, x, layer, activation, up, residual)
        x, prepared = routes.prepare(x, layers, activation, plain, gated=len(layers) == 2)
        layer, up = prepared if len(prepared) == 2 else (prepared[0], up)
        route = routes.choose(x, prepared, plain, is_affine=residual is not None)
        if route == "torch":
            return unfused.compose(unfused.with_torch, x, layer, activation, up, residual)
        if not (fused.takes_gate(layer, up) and fused.takes_residual(x, layer, residual)):
            return unfused.compose(run_layer, x, layer, activation, up, residual)
        plans = routes.note_recorded(route, options, given, layers, residual) if records else None
        return fused.layer(route, records, x, layer, activation, up, residual, original, plans)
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
        if routes.is_faster_in_torch(x, layers):
            return [unfused.with_torch(x, layer, None) for layer in layers]
        if results := routes.repeat(x, layers):
            return results  # type: ignore[no-any-return]
        if known := routes.recorded_before("group", x, layers, None):
            return fused.group("direct", True, *known)
        plain, records = routes.scan(x, layers)
        if not plain and routes.are_proxies(x, layers):
            return [run_layer(x, layer) for layer in layers]
        given = x, layers
        x, layers = routes.prepare(x, layers, None, plain, gated=False)
        route = routes.choose(x, layers, plain, is_affine=True)
        if route == "torch":
            return [unfused.with_torch(x, layer, None) for layer in layers]
        if not all(fused.are_alike(layers[0], layer) for layer in layers[1:]):
            return _uneven_group(x, layers)
        plans = routes.note_recorded(route, "group", *given, None) if records else None
        return fused.group(route, records, x, layers, plans)
    except (MemoryError, RuntimeError) as error:
        raise_if_out_of_memory(error)
        raise


def _recorded_mlp(
    x: Tensor,
    first: Projection,
    activation: Activation,
    up: Up | None,
    second: Projection,
    residual: Tensor | None,
) -> Tensor | None:
    """`run_mlp` for plain operands that are not small, if a gradient passes the activation."""
    layers: Sequence[Projection] = (first, up) if isinstance(up, Projection) else (first,)
    if routes.is_faster_in_torch(x, layers):
        return None
    options, given = ("mlp", activation, up if type(up) is str else None), (x, (*layers, second))
    if known := routes.recorded_before(options, *given, residual):
        x, (first, *gating, second), plans = known
        up = gating[0] if gating else up
        return fused.mlp("direct", x, first, activation, up, second, residual, plans)
    plain, records = routes.scan(x, layers)
    if not (plain and records and routes.scan(x, (second,), residual)[0]):
        return None
    x, layers = routes.prepare(x, layers, activation, plain, gated=len(layers) == 2)
    first, up = layers if len(layers) == 2 else (layers[0], up)
    route = routes.choose(x, layers, plain)
    if route == "torch":
        y = unfused.compose(unfused.with_torch, x, first, activation, up, None)
        return run_layer(y, second, None, None, residual)
    if not fused.takes_mlp(first, up, second):
        return run_layer(run_layer(x, first, activation, up), second, None, None, residual)

    second = routes.autocast_layer(second)
    check_operands(x, second, inner=second.shape[1])
    plans = routes.note_recorded(route, options, *given, residual)
    return fused.mlp(route, x, first, activation, up, second, residual, plans)


def _uneven_group(x: Tensor, layers: Sequence[Projection]) -> Sequence[Tensor]:
    """Two of three layers may still share a launch, as where only the keys have no bias."""
    for odd in range(3 if len(layers) == 3 else 0):
        pair = [*layers[:odd], *layers[odd + 1 :]]
        if fused.are_alike(*pair):
            results = run_group(x, pair)
            return [*results[:odd], run_layer(x, layers[odd]), *results[odd:]]
    return [run_layer(x, layer) for layer in layers]


def _symbolic(x: Tensor, layer: Projection, activation: Activation) -> Tensor:
    """Makes one projection a node of the graph that `torch.fx` is tracing."""
    if not routes.are_proxies(x, [layer]):
        return run_layer(x, layer, activation)
    precision = "full" if isinstance(layer.weight, Fp8Weight) else layer.precision
    weight = layer.dense_weight(x.dtype) if isinstance(layer.weight, Fp8Weight) else layer.weight
    arguments = x, weight, layer.bias, activation, precision
    y: Tensor = handle_torch_function(linear, arguments[:3], *arguments)
    return y
