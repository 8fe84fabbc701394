"""Splits an MLP's layers, and validates and dispatches a call of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from inspan.core.errors import DeviceError
from inspan.core.out_of_memory import reports_out_of_memory
from inspan.core.views import describe
from inspan.linear.activations import Activation
from inspan.linear.bare import is_bare
from inspan.linear.functional import are_plain, as_rows, autocasts, is_traced, needs_gradient
from inspan.linear.parallel.autograd import CallOptions, SplitMlpFunction
from inspan.linear.parallel.members import Members
from inspan.linear.parallel.parts import SplitLinear, part_widths
from inspan.linear.parallel.sharded_gradients import mark_gradient
from inspan.linear.validation import check_options


def split_layers(layers: Sequence[Any], members: Members) -> list[SplitLinear]:
    """Gives each member some hidden features: their columns of the last layer, rows of the rest."""
    parameters = [each for layer in layers for each in layer.parameters()]
    with members.failing_together():
        widths = part_widths(len(layers[0].weight), members.size)
        for each in parameters:
            if each.is_meta or not (are_plain(each) and each.is_floating_point()):
                raise TypeError(
                    "Expected plain floating-point parameters with values to split, but got a "
                    f"{type(each).__name__} of {describe(each)} on {each.device}."
                )
    members.check_same_call(f"split() of {', '.join(map(describe, parameters))}")
    return [
        SplitLinear(layer, layer.precision, members, widths, axis=int(place == len(layers)))
        for place, layer in enumerate(layers, 1)
    ]


def split_forward(x: Tensor, layers: Sequence[Any], activation: Activation) -> Tensor:
    # As a decorator, `torch.compiler.disable` would load the compiler on import.
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg="A split MLP runs between graphs. Leave out fullgraph=True.")
        return torch.compiler.disable(_forward)(x, layers, activation)  # type: ignore[no-any-return]
    return _forward(x, layers, activation)


@reports_out_of_memory
def _forward(x: Tensor, layers: Sequence[Any], activation: Activation) -> Tensor:
    *firsts, last = layers
    members = firsts[0].members
    with members.failing_together():
        _check_layers(layers, members, activation)
        _check_input(x, firsts[0].in_features)
        kinds = [last.parts("weight")]
        kinds += [layer.parts(name) for layer in firsts for name in ("weight", "bias")]
        _check_devices(members, *kinds, last.parts("bias"))
        parts = [kind.get(rank) for rank in members.devices for kind in kinds]
        operands = _in_one_dtype(as_rows(x), last.parts("bias").get(members.first), *parts)
    precisions = firsts[0].precision, last.precision
    options = CallOptions(members, activation, precisions, needs_gradient(*operands))
    if options.records_gradient and members.has_processes:
        for part in parts:
            if part is not None:
                mark_gradient(part, members)
    y: Tensor = SplitMlpFunction.apply(options, *operands)  # type: ignore[no-untyped-call]
    return y if x.dim() == 2 else y.view(*x.shape[:-1], last.out_features)


def _check_layers(layers: Sequence[nn.Module], members: Members, activation: Activation) -> None:
    for layer in layers:
        if not (isinstance(layer, SplitLinear) and layer.members is members and is_bare(layer)):
            raise RuntimeError(
                "The layers of a split MLP cannot be replaced or have hooks, since the whole "
                "hidden layer exists nowhere. Put the hook on the MLP, or use a plain one."
            )
        check_options(activation, layer.precision)
        if getattr(layer, "_is_fsdp_managed_module", False):
            raise RuntimeError("FSDP cannot shard an MLP that is split. Give it a plain MLP.")
    if layers[0].precision != layers[-2].precision:
        raise ValueError(
            "Expected gate_proj and up_proj of a split MLP to have one precision, but they have "
            f"{layers[0].precision!r} and {layers[-2].precision!r}."
        )
    ddp = DistributedDataParallel._active_ddp_module
    if ddp and members.has_processes and layers[0] in ddp.modules():
        raise RuntimeError(
            "DistributedDataParallel cannot wrap an MLP that is split over ranks: it takes their "
            "parts for copies, and overwrites them with rank 0's. Build the model again, with a "
            "plain MLP or without DistributedDataParallel."
        )


def _check_input(x: Tensor, in_features: int) -> None:
    if is_traced():
        raise NotImplementedError(
            "A split MLP does not support torch.func, forward-mode derivatives, tracing or export. "
            "Load its state_dict() into a plain MLP for those."
        )
    if not are_plain(x):
        raise TypeError(f"A split MLP expects a plain, dense tensor, but got a {type(x).__name__}.")
    if x.shape[-1:] != (in_features,):
        raise ValueError(f"Expected x of shape (..., {in_features}), but got {tuple(x.shape)}.")


def _check_devices(members: Members, *kinds: dict[int, Tensor]) -> None:
    for rank, part in (item for kind in kinds for item in kind.items()):
        if part.device != members.devices[rank]:
            raise DeviceError(
                f"Expected part {rank} of a split MLP on {members.devices[rank]}, but it is on "
                f"{part.device}. Leave the parameters where split() puts them."
            )


def _in_one_dtype(x: Tensor, *parameters: Tensor | None) -> list[Any]:
    """Autocast on any member's type of device applies to all, since their results are added."""
    operands: list[Any] = [x, *parameters]
    if leader := [each for each in operands if each is not None and autocasts(each)][:1]:
        dtype = torch.get_autocast_dtype(leader[0].device.type)
        operands = [each.to(dtype) if _is_castable(each) else each for each in operands]
    for each in operands[1:]:
        if each is not None and (each.dtype != operands[0].dtype or not each.is_floating_point()):
            raise TypeError(
                f"Expected one floating-point dtype, but x is {x.dtype} and a parameter is "
                f"{each.dtype}. Convert one of them, or use torch.autocast."
            )
    return operands


def _is_castable(operand: Tensor | None) -> bool:
    return operand is not None and operand.is_floating_point() and operand.dtype != torch.float64
