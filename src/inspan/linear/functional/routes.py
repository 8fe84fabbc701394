"""The route that a call takes: the one with the least host time that is still correct for it."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _has_storage,
    _is_any_autocast_enabled,
    _is_tracing,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from inspan.linear.activations import Activation
from inspan.linear.backends import HALF_DTYPES, host_limits, select_backend
from inspan.linear.backends.work import Work, work_of
from inspan.linear.call_cache import CallCache
from inspan.linear.kept_plans import KeptPlans
from inspan.linear.operators import is_eager
from inspan.linear.precisions import Fp8Weight
from inspan.linear.projection import PLAIN_TYPES, Projection
from inspan.linear.validation import check_operands, check_options, check_types

# torch     Torch's own operations.
# direct    The back end; through an `autograd.Function` if the call records a gradient.
# operator  A `torch.library` operator, which compilers and dispatch modes see.
Route = Literal["torch", "direct", "operator"]

_PRECISIONS_OF_TORCH = "full", "fp16"  # "fp16" allows less accuracy, and does not ask for it
_AFFINE_MARGIN = 3
_GATED_PREFIXES = "gate_", "up_"  # of the operands' names in errors
# Torch 2.11 cannot compile its own query for which devices have autocast.
_AUTOCAST_DEVICES = ("cuda", "cpu", "xpu", "mps")

_RECORDED = CallCache[KeptPlans](records=True)


def repeat(
    x: Any,
    layers: Sequence[Projection],
    activation: Activation = None,
    gated: bool = False,
    residual: Tensor | None = None,
) -> Any:
    """`Backend.repeat`, or None if the call may not go straight to the back end."""
    if type(x) not in PLAIN_TYPES or (is_grad_enabled() and x.requires_grad) or not is_eager():
        return None
    # A plan's operands all have x's dtype, so autocast converts none unless it converts x.
    if _is_any_autocast_enabled() and _autocast_dtype(x) not in (None, x.dtype):
        return None
    return select_backend(x.device, x.dtype).repeat(x, layers, activation, gated, residual)


def recorded_before(
    options: Hashable, x: Any, layers: Sequence[Projection], residual: Any
) -> tuple[Tensor, Sequence[Projection], KeptPlans | None] | None:
    """What `prepare` and `note_recorded` would give, if they have had a call just like this one."""
    if not (is_grad_enabled() and is_eager() and type(x) in PLAIN_TYPES):
        return None
    cast = _autocast_dtype(x)
    plans = _RECORDED.find((options, cast, select_backend(x.device, x.dtype)), x, layers, residual)
    if plans is None:
        return None
    return (*_converted(x, layers), None) if cast else (x, layers, plans)


def note_recorded(
    route: Route,
    options: Hashable,
    x: Tensor,
    layers: Sequence[Projection],
    residual: Tensor | None,
) -> KeptPlans | None:
    """If this valid call goes to an `autograd.Function`, later ones like it go straight there.

    They keep their plans too, except under autocast, whose copies the cache does not see.
    """
    if route != "direct":
        return None
    cast, backend = _autocast_dtype(x), select_backend(x.device, x.dtype)
    plans = KeptPlans(backend)
    is_kept = _RECORDED.add((options, cast, backend), x, layers, residual, plans)
    return plans if is_kept and not cast else None


def is_faster_in_torch(x: Any, layers: Sequence[Any], is_affine: bool = False) -> bool:
    """Whether the call is small, and records a gradient or has weights that autocast converts.

    The host would limit the former. For the latter, torch reuses the converted weights. A call that
    `is_affine` is one layer with no activation, and gains so little that it must be larger.

    Time that such a call spent on validation would be lost, so this looks only for mistakes that
    torch would let pass. It holds under dispatch modes too, as checkpointing's passes must agree.
    """
    may_record, may_convert = is_grad_enabled(), _is_any_autocast_enabled()
    if not (may_record or may_convert):
        return False
    if is_dynamo_compiling() or type(x) is not Tensor or x.is_nested:
        return False
    records, all_columns = x.requires_grad, 0
    for layer in layers:
        weight = layer.weight
        if layer.precision not in _PRECISIONS_OF_TORCH or type(weight) not in PLAIN_TYPES:
            return False
        if len(shape := weight.shape) != 2:
            return False
        columns, inner = shape
        records, all_columns = records or weight.requires_grad, all_columns + columns
    cast = _autocast_dtype(x) if may_convert else None
    converts = cast is not None and weight.dtype != cast
    if not (inner and (converts or (records and may_record))):
        return False
    backend = select_backend(x.device, cast or x.dtype)
    multiply_adds, elements = work_of(x.numel() // inner, inner, all_columns)
    elements = 0 if converts else elements  # the larger a weight, the more its conversion costs
    margin = _AFFINE_MARGIN if is_affine else 1
    if not host_limits(backend, (multiply_adds // margin, elements // margin)):
        return False
    for layer in layers:
        bias = layer.bias
        if bias is not None and (type(bias) not in PLAIN_TYPES or bias.shape != layer.shape[:1]):
            return False
    return True


def is_host_bound_in_training(x: Tensor, columns: int) -> bool:
    """Whether a layer of so many columns on x would record a gradient, and be left to torch."""
    if not (x.requires_grad and is_grad_enabled() and (inner := x.size(-1))):
        return False
    backend = select_backend(x.device, _autocast_dtype(x) or x.dtype)
    return host_limits(backend, work_of(x.numel() // inner, inner, columns))


def scan(x: Any, layers: Sequence[Projection], residual: Any = None) -> tuple[bool, bool]:
    """Whether all operands have memory and no subclass, and whether the call records a gradient."""
    operands = [x] if residual is None else [x, residual]
    for layer in layers:
        weight = layer.weight
        if type(weight) is Fp8Weight:
            operands += weight.values, weight.scales
        else:
            operands.append(weight)
        if layer.bias is not None:
            operands.append(layer.bias)
    plain, records, may_record = True, False, is_grad_enabled()
    for operand in operands:
        if type(operand) not in PLAIN_TYPES:
            plain = False
            if not isinstance(operand, Tensor):
                continue
        elif not is_dynamo_compiling() and not _has_storage(operand):
            plain = False  # It is sparse or batched, or has outlived a transform.
        if may_record and operand.requires_grad:
            records = True
    return plain, records


def prepare(
    x: Tensor, layers: Sequence[Projection], activation: Activation, plain: bool, gated: bool
) -> tuple[Tensor, Sequence[Projection]]:
    """Validates the operands, and converts them as autocast would."""
    if not plain:
        for place, layer in enumerate(layers):
            check_types(x, layer.weight, layer.bias, _GATED_PREFIXES[place] if gated else "")
    x, layers = _converted(x, layers)
    for place, layer in enumerate(layers):
        check_options(activation, layer.precision)
        check_operands(x, layer, _GATED_PREFIXES[place] if gated else "")
    return x, layers


def choose(x: Tensor, layers: Sequence[Projection], plain: bool, is_affine: bool = False) -> Route:
    """The route for layers that share x.

    `is_affine` is for a group, or a layer with a residual. A compiler does those as well as our
    kernels, since it fuses an addition with what follows it, and it takes less host time.
    """
    for layer in layers:
        if layer.precision == "fp8":
            return _choose_in_fp8(x, layers, plain)
    if not plain or x.dtype not in HALF_DTYPES or not are_plain(x):
        return "torch"
    if torch.compiler.is_compiling():
        if is_affine and layers[0].precision == "full":
            return "torch"
        if is_host_bound_when_compiled(x, _columns(layers)):
            return "torch"
    if not all(map(is_plain, layers)):
        return "torch"
    return "direct" if is_eager() else "torch" if is_traced() else "operator"


def _choose_in_fp8(x: Tensor, layers: Sequence[Projection], plain: bool) -> Route:
    if plain and are_plain(x) and all(map(is_plain, layers)) and not is_traced():
        return "direct" if is_eager() else "operator"
    if not any(each.precision == "fp8" and isinstance(each.weight, Tensor) for each in layers):
        return "torch"  # with dequantised weights
    if x.is_nested or _is_transformed():
        raise NotImplementedError(
            "Precision 'fp8' does not support nested tensors, torch.func or forward-mode "
            "derivatives. Use 'full'."
        )
    return "operator"


def is_host_bound_when_compiled(x: Tensor, columns: int) -> bool:
    """False for dynamic sizes, since a guard on them would cause recompilations."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    *leading, inner = x.shape
    work, limit = work_of(math.prod(leading), inner, columns), _host_bound_work(x.device, x.dtype)
    return statically_known_true(work[0] < limit[0]) and statically_known_true(work[1] < limit[1])


def _host_bound_work(device: torch.device, dtype: torch.dtype) -> Work:
    return select_backend(device, dtype).host_bound_work()


# `torch.compiler.assume_constant_result` does just this, but first takes seconds to import Dynamo.
_host_bound_work._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _columns(layers: Sequence[Any]) -> int:
    columns = 0
    for layer in layers:
        columns += layer.weight.size(-2)
    return columns


def autocasts(tensor: Tensor) -> bool:
    """Whether autocast would convert this operand of `F.linear`."""
    if not _is_any_autocast_enabled():
        return False
    kind = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return eligible and kind in _AUTOCAST_DEVICES and torch.is_autocast_enabled(kind)


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    is_converted = _is_any_autocast_enabled() and autocasts(x)
    return torch.get_autocast_dtype(x.device.type) if is_converted else None


def _converted(x: Tensor, layers: Sequence[Projection]) -> tuple[Tensor, Sequence[Projection]]:
    if not _is_any_autocast_enabled():
        return x, layers
    return _autocast(x), [autocast_layer(layer) for layer in layers]


def autocast_layer(layer: Projection) -> Projection:
    weight: Any = layer.weight
    is_cached = type(weight) is torch.nn.Parameter and weight.dtype == torch.float32
    is_saved = is_cached and is_grad_enabled() and is_eager()
    if is_saved and weight.is_cuda and weight.dim() == 2 and autocasts(weight):
        # This gives a view of autocast's cached copy, so all calls of a layer save the same one.
        weight = torch.einsum("nk->nk", weight)
    return Projection(_autocast(weight), _autocast(layer.bias), layer.precision)


def _autocast(operand: Any) -> Any:
    if isinstance(operand, Tensor) and autocasts(operand):
        return operand.to(torch.get_autocast_dtype(operand.device.type))
    return operand


def are_plain(x: Any, *parameters: Any) -> bool:
    """Whether all are ordinary strided tensors. The parameters alternate: weight, bias, ...

    Subclasses such as DTensor, and other layouts, support `F.linear` but not our kernels.
    """
    if type(x) not in PLAIN_TYPES or x.layout != torch.strided or x.is_nested:
        return False
    for place, each in enumerate(parameters):
        if each is None and place % 2:  # a bias may be None
            continue
        if type(each) not in PLAIN_TYPES or each.layout != torch.strided:
            return False
    return True


def is_plain(layer: Projection) -> bool:
    weight = layer.weight
    if isinstance(weight, Fp8Weight):
        return are_plain(weight.values, weight.scales, layer.bias)
    return are_plain(weight) and (layer.bias is None or are_plain(layer.bias))


def are_proxies(x: Any, layers: Sequence[Projection]) -> bool:
    """Whether `torch.fx` is tracing. Its proxies have no shape to validate."""
    operands = [x]
    for layer in layers:
        operands += layer.weight, layer.bias
    for each in operands:
        if not isinstance(each, (Tensor, Fp8Weight, type(None))) and has_torch_function((each,)):
            return True
    return False


def needs_gradient(*operands: Tensor | None) -> bool:
    if is_grad_enabled():
        for operand in operands:
            if operand is not None and operand.requires_grad:
                return True
    return False


def _is_transformed() -> bool:
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()


def is_traced() -> bool:
    """Whether a transform or an exporter needs torch's own operations."""
    if forward_ad._current_level >= 0 or _are_functorch_transforms_active():
        return True
    # In code that torch 2.11 compiles, `is_exporting()` is always true.
    return torch.compiler._is_exporting_flag or (not is_dynamo_compiling() and _is_tracing())
