"""The forward and backward pass of a split MLP.

To autograd the whole MLP is one node, whose members run kernels and never autograd itself. That has
one thread for each GPU, so members that shared a GPU would wait for each other there for ever.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.linear import operators
from inspan.linear.activations import Activation, needs_z
from inspan.linear.autograd import Gradients, through_layer
from inspan.linear.backends.reference import product
from inspan.linear.parallel.members import Members, take_over
from inspan.linear.precisions import Precision


class Job(NamedTuple):
    members: Members
    activation: Activation
    precisions: tuple[Precision, Precision]
    is_recorded: bool


class SplitMlpFunction(torch.autograd.Function):
    """Takes x, the output's bias, and `weight1, bias1, weight2` for each member here in turn."""

    @staticmethod
    def forward(ctx: Any, job: Job, x: Tensor, bias2: Tensor | None, *parts: Any) -> Tensor:
        members, activation, (precision1, precision2), is_recorded = ctx.job = job
        parameters, needs = _by_rank(members, parts), _by_rank(members, ctx.needs_input_grad[3:])
        keep = is_recorded and needs_z(activation)
        hiddens: dict[int, Tensor] = {}

        def second_layer(rank: int, dtype: torch.dtype) -> Tensor:
            hidden, weight = hiddens[rank].to(dtype), parameters[rank][2].to(dtype)
            bias = bias2.to(dtype) if rank == 0 and bias2 is not None else None
            return operators.linear(hidden, weight, bias, None, precision2, False)[0]

        def work(rank: int, x: Tensor) -> tuple[Tensor, tuple[Tensor | None, ...]]:
            weight1, bias1, weight2 = parameters[rank]
            hidden, z = operators.linear(x, weight1, bias1, activation, precision1, keep)
            hiddens[rank] = hidden
            term = second_layer(rank, x.dtype)
            if not is_recorded:
                return term, ()
            needs_weight1, _, needs_weight2 = needs[rank]
            inputs = x if needs_weight1 else None, hidden if needs_weight2 else None
            return term, (*inputs, weight1, weight2, z if keep else hidden)

        wanted = "no" if not is_recorded else "input" if x.requires_grad else "only parameter"
        call = f"forward with {activation}, recording {wanted} gradients"
        results = members.compute(call, x, work)
        ctx.save_for_backward(*(each for rank in members.devices for each in results[rank][1]))
        terms = {rank: term for rank, (term, _) in results.items()}
        return _add_up(members, terms, x.device, lambda rank: second_layer(rank, torch.float32))

    @staticmethod
    @reports_out_of_memory
    def backward(ctx: Any, of_y: Tensor) -> Gradients:
        members, activation, _, _ = ctx.job
        with members.failing_together():
            if torch.is_grad_enabled() or torch._C._functorch.is_legacy_batchedtensor(of_y):
                raise NotImplementedError(
                    "A split MLP has no second derivatives or batched gradients. Leave out "
                    "create_graph and is_grads_batched, or use a plain MLP."
                )
            saved = _by_rank(members, ctx.saved_tensors)
        _, needs_x, needs_bias2, *needs_parts = ctx.needs_input_grad
        needs = _by_rank(members, needs_parts)
        of_zs: dict[int, Any] = {}

        def wide_term(rank: int) -> Tensor:
            return product(of_zs[rank].float(), saved[rank][2].float())

        def work(rank: int, of_y: Tensor) -> tuple[Any, ...]:
            x, hidden, weight1, weight2, z = saved[rank]
            *first, needs_weight2 = needs_x, *needs[rank]
            second = needs_weight2, needs_bias2 and rank == members.first
            _, of_weight2, of_bias2 = through_layer(of_y, None, hidden, weight2, False, *second)
            of_z, sums = None, None
            if any(first) and activation:
                of_z, sums = operators.BACKPROPAGATE(of_y, weight2, z, activation)
            elif any(first):
                of_z = of_y @ weight2
            of_zs[rank] = of_z
            of_x, *of_first = through_layer(of_z, sums, x, weight1, *first)
            return of_x, of_bias2, *of_first, of_weight2

        results = members.compute("backward", of_y, work)
        terms = {rank: result[0] for rank, result in results.items()}
        of_x = _add_up(members, terms, of_y.device, wide_term) if needs_x else None
        of_parameters = [results[members.first][1]]
        of_parameters += [each for rank in members.devices for each in results[rank][2:]]
        take_over(of_parameters)
        return None, of_x, *of_parameters


def _add_up(
    members: Members,
    terms: Mapping[int, Tensor],
    device: torch.device,
    wide_term: Callable[[int], Tensor],
) -> Tensor:
    """In fp16, a member's term may overflow where the sum fits. Then all are made again in fp32.

    Always doing so would double the traffic. Ranks have the same sum, so they decide alike.
    """
    total = members.add_up(terms, device)
    if total.dtype != torch.float16 or not total.numel() or _is_finite(total):
        return total
    wide = members.compute("a sum in fp32", total[:0], lambda rank, _: wide_term(rank))
    return members.add_up(wide, device).to(total.dtype)


def _is_finite(tensor: Tensor) -> bool:
    """`isfinite` would take several passes."""
    return all(map(math.isfinite, torch.stack(tensor.aminmax()).tolist()))


def _by_rank(members: Members, flat: Sequence[Any]) -> dict[int, Sequence[Any]]:
    count = len(flat) // len(members.devices)
    return {rank: flat[i * count : (i + 1) * count] for i, rank in enumerate(members.devices)}
