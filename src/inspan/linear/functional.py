"""From a user's call to a back end: autocast, checks, flattening, and the route through torch."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import handle_torch_function, has_torch_function

from inspan.core.out_of_memory import raise_if_out_of_memory
from inspan.linear import operators, snapshots
from inspan.linear.activations import ACTIVATIONS, Activation, needs_z
from inspan.linear.autograd import LinearFunction, MlpFunction
from inspan.linear.backends import HALF_DTYPES, select_backend
from inspan.linear.backends.reference import affine
from inspan.linear.precisions import Precision
from inspan.linear.validation import batch_shape, check_operands, check_options, check_types

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_AUTOCAST_DEVICES = ("cuda", "cpu", "xpu", "mps")  # torch 2.11 cannot compile its own query


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Activation = None,
    precision: Precision = "full",
) -> Tensor:
    """`activation(x @ weight.mT + bias)`, in one kernel where the device allows.

    Args:
        x: Of shape (..., K).
        weight: Of shape (N, K); or (..., N, K), which broadcasts with x as in `torch.matmul`.
        bias: Of shape (N,), or `weight.shape[:-1]`.
        activation: None, "relu", "gelu" (the erf form), "gelu_tanh" or "silu".
        precision: "full" adds up in fp32. "fp16" may add fp16 tensors up in fp16, which is twice as
            fast on GeForce cards. "fp8" rounds x and the weight to fp8 first, row by row.
    """
    return layer(x, weight, bias, activation, precision, False)


def layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation,
    precision: Precision,
    uses_snapshot: bool,
) -> Tensor:
    """`linear`, perhaps with the weight quantised already."""
    check_options(activation, precision)
    plain = are_plain(x, weight, bias)
    if not plain:
        if _are_proxies(x, weight, bias):
            arguments = x, weight, bias, activation, precision
            return handle_torch_function(linear, arguments[:3], *arguments)
        check_types(x, weight, bias)
    # Autocast may convert the weight, but the snapshot is that of the original.
    original = weight if uses_snapshot and plain and precision == "fp8" else None
    try:
        if torch._C._is_any_autocast_enabled():
            x, weight, bias = _autocast(x, weight, bias)
        check_operands(x, weight, bias, precision)

        fused = plain and x.dtype in HALF_DTYPES and not is_traced()
        if not fused and precision == "fp8" and (x.is_nested or _is_transformed()):
            raise NotImplementedError(
                "Precision 'fp8' does not support nested tensors, torch.func or forward-mode "
                "derivatives. Use 'full'."
            )
        if weight.dim() == 2 and not fused and precision != "fp8":
            return ACTIVATIONS[activation].apply(affine(x, weight, bias))
        if x.dim() == 2 and weight.dim() == 2:
            return _flat_layer(x, weight, bias, activation, precision, original, fused)
        shape, x, weight, bias = _flatten(x, weight, bias, fused)
        return _flat_layer(x, weight, bias, activation, precision, original, fused).view(shape)
    except (MemoryError, RuntimeError) as error:
        raise_if_out_of_memory(error)
        raise


def two_layers(
    x: Tensor,
    first: tuple[Tensor, Tensor | None],
    activation: Activation,
    second: tuple[Tensor, Tensor | None],
    precision: Precision = "full",
) -> Tensor:
    """Two (weight, bias) in a row. In training, the derivative between them is fused too."""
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
                check_operands(first[0].T, *second, precision)  # which ends like the hidden layer
                run = operators.MLP if _needs_operators() else MlpFunction.apply
                y: Tensor = run(as_rows(x), *first, *second, activation, precision)[0]
                return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])
    except (MemoryError, RuntimeError) as error:
        raise_if_out_of_memory(error)
        raise
    return linear(linear(x, *first, activation, precision), *second, None, precision)


def _flat_layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation,
    precision: Precision,
    original: Tensor | None,
    fused: bool,
) -> Tensor:
    if not fused and precision != "fp8":
        return ACTIVATIONS[activation].apply(affine(x, weight, bias))
    directly = fused and not _needs_operators()
    recorded = needs_gradient(x, weight, bias)
    if directly and not recorded:
        backend = select_backend(x.device, x.dtype)
        snapshot = None if original is None else snapshots.find(original)
        return backend.forward(x, weight, bias, activation, precision, False, snapshot)[0]
    run = LinearFunction.apply if directly else operators.LINEAR
    keep = recorded and needs_z(activation)
    y: Tensor = run(x, weight, bias, activation, precision, keep, None, None, original)[0]
    return y


def _flatten(
    x: Tensor, weight: Tensor, bias: Tensor | None, fused: bool
) -> tuple[tuple[int, ...], Tensor, Tensor, Tensor | None]:
    """The result's shape, and operands with no batch dimension or one."""
    columns, inner = weight.shape[-2:]
    if weight.dim() == 2:
        return (*x.shape[:-1], columns), as_rows(x), weight, bias
    batch = batch_shape(x, weight)
    shape = *batch, *x.shape[-2:-1], columns
    count, rows = math.prod(batch), x.shape[-2] if x.dim() > 1 else 1
    if math.prod(weight.shape[:-2]) == 1:  # one tall product is faster than many
        flat_bias = None if bias is None else bias.reshape(columns)
        return shape, as_rows(x), weight.reshape(columns, inner), flat_bias
    if fused and math.prod(x.shape[:-2]) == 1 and needs_gradient(x):
        x = x.reshape(rows, inner)  # expanded, its gradient would be rounded for each matrix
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
    """Subclasses, such as DTensor, and other layouts know `F.linear`, but not our kernels."""
    if type(x) not in _PLAIN_TYPES or x.layout != torch.strided or x.is_nested:
        return False
    for place, each in enumerate(parameters):
        if each is None and place % 2:  # a bias
            continue
        if type(each) not in _PLAIN_TYPES or each.layout != torch.strided:
            return False
    return True


def _are_proxies(*operands: Any) -> bool:
    """`torch.fx` traces with stand-ins that have no shape."""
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
        # Compiled by torch 2.11, `is_exporting()` is always true.
        return _is_transformed() or torch.compiler._is_exporting_flag
    return _is_transformed() or torch._C._is_tracing()


def _needs_operators() -> bool:
    """Compilers and dispatch modes see only what goes through torch's dispatcher."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0
