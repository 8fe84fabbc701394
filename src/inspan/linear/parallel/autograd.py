"""The forward and backward pass of a split MLP.

To autograd, the whole MLP is one node. Its members launch kernels and never call autograd, because
autograd has one thread for each GPU, where members that share a GPU would deadlock.

A pass has two phases. First each member computes its partial sum, with no collective, so that a
failure blocks no rank. Then the partial sums are all-reduced.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.linear import operators
from inspan.linear.activations import Activation, needs_preact, preact_gradient
from inspan.linear.backends.reference import matmul
from inspan.linear.gradients import Gradients, affine_backward, gated_backward
from inspan.linear.parallel.members import Members, record_streams
from inspan.linear.precisions import Precision


class CallOptions(NamedTuple):
    members: Members
    activation: Activation
    precisions: tuple[Precision, Precision]
    records_gradient: bool


class SplitMlpFunction(torch.autograd.Function):
    """Takes x, the output's bias, and `weight2, weight1, bias1` for each local member.

    In a gated MLP, the up projection's weight and bias follow those of the gate.
    """

    @staticmethod
    def forward(
        ctx: Any, options: CallOptions, x: Tensor, bias2: Tensor | None, *parts: Any
    ) -> Tensor:
        members, activation, (precision1, precision2), records_gradient = ctx.options = options
        parameters, needs = _by_rank(members, parts), _by_rank(members, ctx.needs_input_grad[3:])
        hiddens: dict[int, Tensor] = {}

        def second_layer(rank: int, dtype: torch.dtype) -> Tensor:
            hidden, weight = hiddens[rank].to(dtype), parameters[rank][0].to(dtype)
            bias = bias2.to(dtype) if rank == 0 and bias2 is not None else None
            return operators.linear(hidden, weight, bias, None, precision2, False)[0]

        def work(rank: int, x: Tensor) -> tuple[Tensor, tuple[Tensor | None, ...]]:
            weight2, *first = parameters[rank]
            weight1, bias1, *gated = first
            up, up_bias = gated or (None, None)
            saves_preact = records_gradient and (up is not None or needs_preact(activation))
            hidden, preact = operators.linear(
                x, weight1, bias1, activation, precision1, saves_preact, up=up, up_bias=up_bias
            )
            hiddens[rank] = hidden
            partial_sum = second_layer(rank, x.dtype)
            if not records_gradient:
                return partial_sum, ()
            needs_weight2, *needs1 = needs[rank]
            inputs = x if any(needs1[::2]) else None, hidden if needs_weight2 else None
            return partial_sum, (*inputs, preact if saves_preact else hidden, weight2, *first[::2])

        wanted = "no" if not records_gradient else "input" if x.requires_grad else "only parameter"
        call = f"forward with {activation}, recording {wanted} gradients"
        results = members.compute(call, x, work)
        ctx.save_for_backward(*(each for rank in members.devices for each in results[rank][1]))
        partial_sums = {rank: partial_sum for rank, (partial_sum, _) in results.items()}
        return _all_reduce(
            members, partial_sums, x.device, lambda rank: second_layer(rank, torch.float32)
        )

    @staticmethod
    @reports_out_of_memory
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        members, activation, _, _ = ctx.options
        with members.failing_together():
            if torch.is_grad_enabled() or torch._C._functorch.is_legacy_batchedtensor(grad_y):
                raise NotImplementedError(
                    "A split MLP has no second derivatives or batched gradients. Leave out "
                    "create_graph and is_grads_batched, or use a plain MLP."
                )
            saved = _by_rank(members, ctx.saved_tensors)
        _, needs_x, needs_bias2, *needs_parts = ctx.needs_input_grad
        needs = _by_rank(members, needs_parts)
        grad_preacts: dict[int, Tensor] = {}

        def partial_sum_in_fp32(rank: int) -> Tensor:
            return matmul(grad_preacts[rank].float(), torch.cat(list(saved[rank][4:])).float())

        def work(rank: int, grad_y: Tensor) -> tuple[Any, ...]:
            x, hidden, preact, weight2, weight1, *up = saved[rank]
            needs_weight2, *needs1 = needs[rank]
            needs2 = needs_weight2, needs_bias2 and rank == members.first
            _, grad_weight2, grad_bias2 = affine_backward(
                grad_y, None, hidden, weight2, False, *needs2
            )
            if not (needs_x or any(needs1)):
                return None, grad_bias2, grad_weight2, *[None] * len(needs1)
            if activation:
                grad_preact, grad_bias1 = operators.GEMM_ACTIVATION_BACKWARD(
                    grad_y, weight2, preact, activation
                )
            else:
                grad_preact, grad_bias1 = preact_gradient(grad_y @ weight2, preact, None), None
            grad_preacts[rank] = grad_preact
            grad_x, *grads1 = (
                gated_backward(grad_preact, x, weight1, up[0], None, needs_x, *needs1)
                if up
                else affine_backward(grad_preact, grad_bias1, x, weight1, needs_x, *needs1)
            )
            return grad_x, grad_bias2, grad_weight2, *grads1

        results = members.compute("backward", grad_y, work)
        partial_sums = {rank: result[0] for rank, result in results.items()}
        grad_x = None
        if needs_x:
            grad_x = _all_reduce(members, partial_sums, grad_y.device, partial_sum_in_fp32)
        grad_parameters = [results[members.first][1]]
        grad_parameters += [each for rank in members.devices for each in results[rank][2:]]
        record_streams(grad_parameters)
        return None, grad_x, *grad_parameters


def _all_reduce(
    members: Members,
    partial_sums: Mapping[int, Tensor],
    device: torch.device,
    partial_sum_in_fp32: Callable[[int], Tensor],
) -> Tensor:
    """In fp16, a partial sum may overflow where the total fits. Then all are recomputed in fp32.

    Always using fp32 would double the traffic. Ranks have the same total, so they decide alike.
    """
    total = members.all_reduce(partial_sums, device)
    if total.dtype != torch.float16 or not total.numel() or _is_finite(total):
        return total
    wide = members.compute("a sum in fp32", total[:0], lambda rank, _: partial_sum_in_fp32(rank))
    return members.all_reduce(wide, device).to(total.dtype)


def _is_finite(tensor: Tensor) -> bool:
    """Reads the tensor once, where `isfinite().all()` would take several passes."""
    return all(map(math.isfinite, torch.stack(tensor.aminmax()).tolist()))


def _by_rank(members: Members, flat: Sequence[Any]) -> dict[int, Sequence[Any]]:
    count = len(flat) // len(members.devices)
    return {rank: flat[i * count : (i + 1) * count] for i, rank in enumerate(members.devices)}
