"""From a user's call to a back end: autocast, validation, flattening and dispatch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import handle_torch_function, has_torch_function

from inspan.core.out_of_memory import raise_if_out_of_memory
from inspan.linear import operators, snapshots
from inspan.linear.activations import ACTIVATIONS, Activation, needs_preact
from inspan.linear.autograd import LinearFunction, MlpFunction
from inspan.linear.backends import HALF_DTYPES, select_backend
from inspan.linear.backends.reference import affine
from inspan.linear.epilogue import Epilogue
from inspan.linear.precisions import Fp8Weight, Precision, is_weight_only
from inspan.linear.projection import Projection, Up
from inspan.linear.validation import batch_shape, check_operands, check_options, check_types

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# Torch 2.11 cannot compile its own query for which devices have autocast.
_AUTOCAST_DEVICES = ("cuda", "cpu", "xpu", "mps")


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
    return layer(x, weight, bias, activation, precision, False)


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
    gate = Projection(gate_weight, gate_bias, precision)
    return run_layer(x, gate, activation, Projection(up_weight, up_bias, precision))


def run_layer(
    x: Tensor,
    layer: Projection,
    activation: Activation = None,
    up: Up | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(layer(x)), times `up` if that is given; or else layer(x) + residual."""
    if isinstance(up, str):
        first, second = _project(x, layer, None).chunk(2, -1)
        gate, value = (second, first) if up == "first_half" else (first, second)
        return ACTIVATIONS[activation].apply(gate) * value
    y = _project(x, layer, activation)
    if up is not None:
        return y * _project(x, up, None)
    return y if residual is None else y + residual


def run_mlp(
    x: Tensor,
    first: Projection,
    activation: Activation,
    up: Up | None,
    second: Projection,
    residual: Tensor | None = None,
) -> Tensor:
    """second(run_layer(x, first, activation, up)) + residual."""
    return run_layer(run_layer(x, first, activation, up), second, None, None, residual)


def run_group(x: Tensor, layers: Sequence[Projection]) -> Sequence[Tensor]:
    """The results of two or three layers on one input, each dense."""
    return [_project(x, each, None) for each in layers]


def _project(x: Tensor, projection: Projection, activation: Activation) -> Tensor:
    weight, precision = projection.weight, projection.precision
    if isinstance(weight, Fp8Weight):
        values, scales, columns, inner = weight
        if is_weight_only(math.prod(x.shape[:-1]), inner, columns):
            precision = "full"
        weight = values.view(torch.float8_e4m3fn)[:columns, :inner].float()
        weight = (weight * scales[:columns, None]).to(x.dtype)
    return layer(x, weight, projection.bias, activation, precision, False)


def layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation,
    precision: Precision,
    uses_snapshot: bool,
) -> Tensor:
    """`linear`, with the weight's fp8 snapshot if `uses_snapshot`.

    Each call takes the route with the least host time that is still correct for it.
    """
    check_options(activation, precision)
    plain = are_plain(x, weight, bias)
    if not plain:
        if _are_proxies(x, weight, bias):
            arguments = x, weight, bias, activation, precision
            return handle_torch_function(linear, arguments[:3], *arguments)
        check_types(x, weight, bias)
    # Autocast may replace the weight by a copy, and the snapshot belongs to the original.
    original = weight if uses_snapshot and plain and precision == "fp8" else None
    try:
        if torch._C._is_any_autocast_enabled():
            x, weight, bias = _autocast(x, weight, bias)
        check_operands(x, weight, bias, precision)

        has_kernels = plain and x.dtype in HALF_DTYPES
        skips_dispatcher = has_kernels and _is_eager()
        fused = skips_dispatcher or (has_kernels and not is_traced())
        if not fused:
            if precision != "fp8":
                return _unfused(x, weight, bias, activation)
            if x.is_nested or _is_transformed():
                raise NotImplementedError(
                    "Precision 'fp8' does not support nested tensors, torch.func or forward-mode "
                    "derivatives. Use 'full'."
                )
        shape = None
        if x.dim() != 2 or weight.dim() != 2:
            shape, x, weight, bias = _flatten(x, weight, bias, fused)

        records = needs_gradient(x, weight, bias)
        if skips_dispatcher and not records:
            backend = select_backend(x.device, x.dtype)
            snapshot = None if original is None else snapshots.find(original)
            y = backend.forward(x, weight, Epilogue(bias, activation), precision, snapshot)[0]
        else:
            run = LinearFunction.apply if skips_dispatcher else operators.LINEAR
            saves_preact = records and needs_preact(activation)
            y = run(x, weight, bias, activation, precision, saves_preact, None, None, original)[0]
        return y if shape is None else y.view(shape)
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
    """Two layers, each given as (weight, bias), with `activation` between them.

    In training, the activation backward is the epilogue of the second layer's backward GEMM.
    """
    operands: list[Any] = [x, *first, *second]
    try:
        if activation and are_plain(*operands) and needs_gradient(*operands) and not is_traced():
            if torch._C._is_any_autocast_enabled():
                operands = _autocast(*operands)
            x, first, second = operands[0], (operands[1], operands[2]), (operands[3], operands[4])
            if (
                x.dtype in HALF_DTYPES
                and first[0].dim() == 2
                and second[0].shape[1:] == first[0].shape[:1]
            ):
                check_options(activation, precision)
                check_operands(x, *first, precision)
                # The transposed weight has the hidden layer's dtype, device and last dimension.
                check_operands(first[0].T, *second, precision)
                run = MlpFunction.apply if _is_eager() else operators.MLP
                y: Tensor = run(as_rows(x), *first, *second, activation, precision)[0]
                return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])
    except (MemoryError, RuntimeError) as error:
        raise_if_out_of_memory(error)
        raise
    return linear(linear(x, *first, activation, precision), *second, None, precision)


def _unfused(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    """The torch fallback, for other dtypes, tensor subclasses, transforms and exporters."""
    if weight.dim() == 2:
        return ACTIVATIONS[activation].apply(affine(x, weight, bias))
    shape, x, weight, bias = _flatten(x, weight, bias, fused=False)
    return ACTIVATIONS[activation].apply(affine(x, weight, bias)).view(shape)


def _flatten(
    x: Tensor, weight: Tensor, bias: Tensor | None, fused: bool
) -> tuple[tuple[int, ...], Tensor, Tensor, Tensor | None]:
    """Returns the result's shape, and the operands with at most one batch dimension."""
    columns, inner = weight.shape[-2:]
    if weight.dim() == 2:
        return (*x.shape[:-1], columns), as_rows(x), weight, bias
    batch = batch_shape(x, weight)
    shape = *batch, *x.shape[-2:-1], columns
    count, rows = math.prod(batch), x.shape[-2] if x.dim() > 1 else 1
    if math.prod(weight.shape[:-2]) == 1:  # one tall GEMM is faster than a batched one
        flat_bias = None if bias is None else bias.reshape(columns)
        return shape, as_rows(x), weight.reshape(columns, inner), flat_bias
    if fused and math.prod(x.shape[:-2]) == 1 and needs_gradient(x):
        # If x were expanded, its gradient would be rounded once for each matrix of the batch.
        x = x.reshape(rows, inner)
    else:
        x = x.expand(*batch, rows, inner).reshape(count, rows, inner)
    weight = weight.expand(*batch, columns, inner).reshape(count, columns, inner)
    if bias is not None and bias.dim() > 1:
        bias = bias.expand(*batch, columns).reshape(count, columns)
    return shape, x, weight, bias


def as_rows(x: Tensor) -> Tensor:
    return x.unsqueeze(0) if x.dim() == 1 else x.flatten(0, -2)


def autocasts(tensor: Tensor) -> bool:
    """Whether autocast would convert this operand of `F.linear`."""
    if not torch._C._is_any_autocast_enabled():
        return False
    kind = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return eligible and kind in _AUTOCAST_DEVICES and torch.is_autocast_enabled(kind)


def _autocast(*operands: Tensor | None) -> list[Any]:
    return [
        o.to(torch.get_autocast_dtype(o.device.type)) if o is not None and autocasts(o) else o
        for o in operands
    ]


def are_plain(x: Any, *parameters: Any) -> bool:
    """Whether all are ordinary strided tensors. The parameters alternate: weight, bias, ...

    Subclasses such as DTensor, and other layouts, support `F.linear` but not our kernels.
    """
    if type(x) not in _PLAIN_TYPES or x.layout != torch.strided or x.is_nested:
        return False
    for place, each in enumerate(parameters):
        if each is None and place % 2:  # a bias may be None
            continue
        if type(each) not in _PLAIN_TYPES or each.layout != torch.strided:
            return False
    return True


def _are_proxies(*operands: Any) -> bool:
    """Whether `torch.fx` is tracing. Its proxies have no shape to validate."""
    return any(not isinstance(o, Tensor) and has_torch_function((o,)) for o in operands)


def needs_gradient(*operands: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for operand in operands:
            if operand is not None and operand.requires_grad:
                return True
    return False


def _is_transformed() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_traced() -> bool:
    """Whether a transform or an exporter needs torch's own operations."""
    if torch.compiler.is_compiling():
        # In code that torch 2.11 compiles, `is_exporting()` is always true.
        return _is_transformed() or torch.compiler._is_exporting_flag
    return _is_transformed() or torch._C._is_tracing()


def _is_eager() -> bool:
    """Whether nothing traces or intercepts the call, so that it may skip torch's dispatcher."""
    return not (
        torch.compiler.is_compiling()
        or _is_transformed()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
    )
