"""The back ends' primitives as `torch.library` operators, which `torch.compile` can trace.

They are private, and trust `functional/` to have checked and flattened their operands. Saved
graphs name the operators and their arguments, so the schemas at the end must keep their names.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils.flop_counter import register_flop_formula

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.linear import snapshots
from inspan.linear.activations import Activation, needs_preact
from inspan.linear.backends import select_backend
from inspan.linear.epilogue import Epilogue
from inspan.linear.kept_plans import KeptPlans
from inspan.linear.precisions import Fp8Weight, Precision, Quantized
from inspan.linear.projection import Half, Projection, gate_and_up

_library = torch.library.Library("inspan", "FRAGMENT")


def is_eager() -> bool:
    """Whether nothing traces or intercepts a call, so that it may skip torch's dispatcher."""
    return not (
        is_dynamo_compiling()  # other compilers and exporters trace under a dispatch mode
        or forward_ad._current_level >= 0
        or _are_functorch_transforms_active()
        or _is_tracing()
        or _len_torch_dispatch_stack()
    )


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation,
    precision: Precision,
    saves_preact: bool,
    values: Tensor | None = None,
    scales: Tensor | None = None,
    original: Tensor | None = None,
    residual: Tensor | None = None,
    up: Tensor | None = None,
    up_bias: Tensor | None = None,
    half: Half | None = None,
    *,
    plans: KeptPlans | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns y and the pre-activation, which is empty unless `saves_preact`.

    A batch of weights may share one matrix x. `original` is the weight before autocast, and its fp8
    snapshot is used if it has one. The look-up is here so that compiled code repeats it on every
    call. Graphs that release 0.1.0 saved pass their snapshot as `values` and `scales`.

    The layer is gated if it has an `up` weight, or if `half` of its own weight is that.
    """
    backend = plans or select_backend(x.device, x.dtype)
    if other := (half if up is None else Projection(up, up_bias, precision)):
        layers = gate_and_up(Projection(weight, bias, precision), other)
        y, preact = backend.gated(x, *layers, activation, saves_preact)
    else:
        snapshot = None if original is None else snapshots.find(original)
        if values is not None and scales is not None:
            snapshot = Quantized(values, scales)
        if weight.dim() == 3 and x.dim() == 2:
            x = x.expand(len(weight), *x.shape)
        epilogue = Epilogue(bias, activation, saves_preact, residual)
        y, preact = backend.forward(x, weight, epilogue, precision, snapshot)
    return y, x.new_empty(0) if preact is None else preact


def mlp(
    x: Tensor,
    weight1: Tensor,
    bias1: Tensor | None,
    weight2: Tensor,
    bias2: Tensor | None,
    activation: Activation,
    precision: Precision,
    residual: Tensor | None = None,
    up: Tensor | None = None,
    up_bias: Tensor | None = None,
    half: Half | None = None,
    *,
    plans: KeptPlans | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns y, the hidden layer, and its pre-activation if the backward pass needs that."""
    saves_preact = needs_preact(activation) or up is not None or half is not None
    first = x, weight1, bias1, activation, precision, saves_preact
    hidden, preact = linear(*first, up=up, up_bias=up_bias, half=half, plans=plans)
    backend = plans or select_backend(x.device, x.dtype)
    y, _ = backend.forward(hidden, weight2, Epilogue(bias2, None, False, residual), precision)
    return y, hidden, preact


def group(
    x: Tensor, precision: Precision, *parameters: Any, plans: KeptPlans | None = None
) -> tuple[Tensor, ...]:
    """Takes a weight and a bias for each layer. If there are two, the third result is empty.

    x and the results may have any leading dimensions, which spares autograd a view of each.
    """
    layers = [Projection(*pair, precision) for pair in _pairs(parameters)]
    results = (plans or select_backend(x.device, x.dtype)).group(x, layers)
    # Torch's `linear` may give a view, which autograd would not let a model change in place.
    results = [y.detach() if y._is_view() else y for y in results]
    return (*results, x.new_empty(0)) if len(layers) == 2 else tuple(results)


def fp8_linear(
    x: Tensor, bias: Tensor | None, values: Tensor, scales: Tensor, columns: int
) -> Tensor:
    """A layer with an `Fp8Weight` and no epilogue. Unlike `call_quantized`, it has a gradient."""
    weight = Fp8Weight(values, scales, columns, x.shape[1])
    return select_backend(x.device, x.dtype).forward(x, weight, Epilogue(bias), "fp8")[0]


def call_quantized(
    x: Tensor,
    layers: Sequence[Any],
    activation: Activation,
    gated: bool,
    residual: Tensor | None,
) -> Sequence[Tensor]:
    """The operator for any call on `Fp8Weight`s. It records no gradient."""
    values = [layer.weight.values for layer in layers]
    scales = [layer.weight.scales for layer in layers]
    columns = [layer.weight.out_features for layer in layers]
    biases = [layer.bias for layer in layers if layer.bias is not None]
    y: Sequence[Tensor] = QUANTIZED(x, values, scales, biases, columns, activation, gated, residual)
    return y


def _quantized(
    x: Tensor,
    values: Sequence[Tensor],
    scales: Sequence[Tensor],
    biases: Sequence[Tensor],
    columns: Sequence[int],
    activation: Activation,
    gated: bool,
    residual: Tensor | None,
) -> Sequence[Tensor]:
    weights = [Fp8Weight(*each, x.shape[-1]) for each in zip(values, scales, columns, strict=True)]
    layers = [Projection(w, biases[i] if biases else None, "fp8") for i, w in enumerate(weights)]
    backend = select_backend(x.device, x.dtype)
    if gated:
        return [backend.gated(x, layers[0], layers[1], activation, False)[0]]
    if len(layers) > 1:
        return list(backend.group(x, layers))
    epilogue = Epilogue(layers[0].bias, activation, False, residual)
    return [backend.forward(x, weights[0], epilogue, "fp8")[0]]


def _activation_backward(
    grad_y: Tensor, preact: Tensor, activation: Activation
) -> tuple[Tensor, Tensor]:
    """As `Backend.activation_backward`, but a gated layer's second result is empty."""
    backend = select_backend(preact.device, preact.dtype)
    grad_preact, grad_bias = backend.activation_backward(grad_y, preact, activation)
    return grad_preact, preact.new_empty(0) if grad_bias is None else grad_bias


def _gemm_activation_backward(
    grad_y: Tensor, weight: Tensor, preact: Tensor, activation: Activation
) -> tuple[Tensor, Tensor]:
    backend = select_backend(preact.device, preact.dtype)
    grad_preact, grad_bias = backend.gemm_activation_backward(grad_y, weight, preact, activation)
    return grad_preact, preact.new_empty(0) if grad_bias is None else grad_bias


def _pairs(parameters: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Each weight with its bias. The dispatcher leaves out the last arguments if they are None."""
    pairs = zip(parameters[::2], (*parameters[1::2], None), strict=False)
    return [(weight, bias) for weight, bias in pairs if weight is not None]


def _gating(arguments: Sequence[Any], first: int) -> tuple[Any, Any]:
    """`up` and `half`, where `up` has the place `first`, and may be left out like all after it."""
    up, _, half = (*arguments[first:], None, None, None)[:3]
    return up, half


def _fake_layer(
    x: Tensor, weight: Tensor, saves_preact: bool, up: Tensor | None, half: Half | None
) -> tuple[Tensor, Tensor]:
    rows, columns = (*weight.shape[:-2], x.shape[-2]), weight.shape[-2]
    preact = x.new_empty((*rows, columns if up is None else 2 * columns) if saves_preact else 0)
    return x.new_empty((*rows, columns // 2 if half else columns)), preact


def _fake_linear(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _fake_layer(x, weight, rest[3], *_gating(rest, 8))


def _fake_mlp(x: Tensor, weight1: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    (_, weight2, _, activation), (up, half) = rest[:4], _gating(rest, 6)
    saves_preact = needs_preact(activation) or up is not None or half is not None
    hidden, preact = _fake_layer(x, weight1, saves_preact, up, half)
    return x.new_empty((x.shape[0], weight2.shape[0])), hidden, preact


def _fake_group(x: Tensor, precision: Precision, *parameters: Any) -> tuple[Tensor, ...]:
    results = [x.new_empty((*x.shape[:-1], weight.shape[0])) for weight, _ in _pairs(parameters)]
    return (*results, x.new_empty(0))[:3]


def _fake_fp8_linear(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((x.shape[0], rest[3]))


def _fake_quantized(x: Tensor, *rest: Any) -> list[Tensor]:
    columns, _, gated = rest[3:6]
    return [x.new_empty((*x.shape[:-1], each)) for each in (columns[:1] if gated else columns)]


def _fake_backward(*arguments: Any) -> tuple[Tensor, Tensor]:
    last_factor, preact = arguments[-3:-1]
    columns = preact.shape[1]
    is_gated = columns != last_factor.shape[1]
    return preact.new_empty(preact.shape), preact.new_empty(0 if is_gated else columns)


def _flops(x: torch.Size, *weights: torch.Size | None) -> int:
    return 2 * x[-2] * sum(math.prod(weight) for weight in weights if weight is not None)


def _linear_flops(x: torch.Size, weight: torch.Size, *rest: Any, **ignored: Any) -> int:
    return _flops(x, weight, _gating(rest, 8)[0])


def _mlp_flops(x: torch.Size, weight1: torch.Size, *rest: Any, **ignored: Any) -> int:
    return _flops(x, weight1, rest[1], _gating(rest, 6)[0])


def _group_flops(x: torch.Size, precision: str, *parameters: Any, **ignored: Any) -> int:
    return _flops(torch.Size((math.prod(x[:-1]), x[-1])), *parameters[::2])


def _fp8_linear_flops(x: torch.Size, *rest: Any, **ignored: Any) -> int:
    return 2 * math.prod(x) * int(rest[3])


def _quantized_flops(x: torch.Size, *rest: Any, **ignored: Any) -> int:
    return 2 * math.prod(x) * int(sum(rest[3]))


def _define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, reports_out_of_memory(real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"inspan::{name}", fake, lib=_library)
    return getattr(torch.ops.inspan, name).default


_VARIATIONS = "Tensor? residual=None, Tensor? up=None, Tensor? up_bias=None, str? half=None"

LINEAR = _define(
    "linear(Tensor x, Tensor weight, Tensor? bias, str? activation, str precision, bool keep,"
    " Tensor? values=None, Tensor? scales=None, Tensor? original=None,"
    f" {_VARIATIONS}) -> (Tensor, Tensor)",
    linear,
    _fake_linear,
)
MLP = _define(
    "mlp(Tensor x, Tensor weight1, Tensor? bias1, Tensor weight2, Tensor? bias2, str activation,"
    f" str precision, {_VARIATIONS}) -> (Tensor, Tensor, Tensor)",
    mlp,
    _fake_mlp,
)
GROUP = _define(
    "group(Tensor x, str precision, Tensor weight1, Tensor? bias1, Tensor weight2, Tensor? bias2,"
    " Tensor? weight3=None, Tensor? bias3=None) -> (Tensor, Tensor, Tensor)",
    group,
    _fake_group,
)
FP8_LINEAR = _define(
    "fp8_linear(Tensor x, Tensor? bias, Tensor values, Tensor scales, SymInt columns) -> Tensor",
    fp8_linear,
    _fake_fp8_linear,
)
QUANTIZED = _define(
    "quantized(Tensor x, Tensor[] values, Tensor[] scales, Tensor[] biases, SymInt[] columns,"
    " str? activation, bool gated, Tensor? residual) -> Tensor[]",
    _quantized,
    _fake_quantized,
)
ACTIVATION_BACKWARD = _define(
    "derive(Tensor gradient, Tensor z, str activation) -> (Tensor, Tensor)",
    _activation_backward,
    _fake_backward,
)
GEMM_ACTIVATION_BACKWARD = _define(
    "backpropagate(Tensor gradient, Tensor weight, Tensor z, str activation) -> (Tensor, Tensor)",
    _gemm_activation_backward,
    _fake_backward,
)

register_flop_formula([LINEAR.overloadpacket, GEMM_ACTIVATION_BACKWARD.overloadpacket])(
    _linear_flops
)
register_flop_formula(MLP.overloadpacket)(_mlp_flops)
register_flop_formula(GROUP.overloadpacket)(_group_flops)
register_flop_formula(FP8_LINEAR.overloadpacket)(_fp8_linear_flops)
register_flop_formula(QUANTIZED.overloadpacket)(_quantized_flops)
