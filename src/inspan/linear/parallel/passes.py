"""The forward and backward pass of a split MLP.

To autograd the whole MLP is one node, whose members run kernels and never autograd itself. That has
one thread for each GPU, so members that shared a GPU would wait for each other there for ever.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inspan.linear import operators
from inspan.linear.activations import Activation, needs_z
from inspan.linear.gradients import Gradients, through_layer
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

        def work(rank: int, x: Tensor) -> tuple[Tensor, tuple[Tensor | None, ...]]:
            weight1, bias1, weight2 = parameters[rank]
            bias = bias2 if rank == 0 else None
            hidden, z = operators.linear(
                x, weight1, bias1, activation, precision1, keep, None, None
            )
            term, _ = operators.linear(hidden, weight2, bias, None, precision2, False, None, None)
            if not is_recorded:
                return term, ()
            needs_weight1, _, needs_weight2 = needs[rank]
            inputs = x if needs_weight1 else None, hidden if needs_weight2 else None
            return term, (*inputs, weight1, weight2, z if keep else hidden)

        wanted = "no" if not is_recorded else "input" if x.requires_grad else "only parameter"
        call = f"forward with {activation}, recording {wanted} gradients"
        results = members.compute(call, x, work)
        ctx.save_for_backward(*(each for rank in members.devices for each in results[rank][1]))
        return members.add_up({rank: term for rank, (term, _) in results.items()}, x.device)

    @staticmethod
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
            of_x, *of_first = through_layer(of_z, sums, x, weight1, *first)
            return of_x, of_bias2, *of_first, of_weight2

        results = members.compute("backward", of_y, work)
        terms = {rank: result[0] for rank, result in results.items()}
        of_x = members.add_up(terms, of_y.device) if needs_x else None
        of_parameters = [results[members.first][1]]
        of_parameters += [each for rank in members.devices for each in results[rank][2:]]
        take_over(of_parameters)
        return None, of_x, *of_parameters


def _by_rank(members: Members, flat: Sequence[Any]) -> dict[int, Sequence[Any]]:
    count = len(flat) // len(members.devices)
    return {rank: flat[i * count : (i + 1) * count] for i, rank in enumerate(members.devices)}
