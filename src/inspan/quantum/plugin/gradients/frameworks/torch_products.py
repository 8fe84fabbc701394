"""Derivative products as a torch operation: for `create_graph`, forward mode and `torch.func`."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad

from inspan.quantum.plugin.convert.parameters import to_array
from inspan.quantum.plugin.gradients.products import (
    MAX_ORDER,
    Kind,
    Products,
    third_derivative_error,
    transposed,
)
from inspan.quantum.plugin.gradients.wiring import Layout
from inspan.quantum.plugin.torch_capture import refuse_capture, uncompiled


def is_transformed(*tensors: torch.Tensor) -> bool:
    """Whether tensors may carry tangents, or stand in for others."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or any(map(is_legacy_batchedtensor, tensors))
    )


def flat(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """As `wiring.flattened`, for one copy. It is never a view."""
    reals = [torch.stack([t.real, t.imag], -1) if t.is_complex() else t for t in tensors]
    waits = device.type != "cuda"
    rows = [
        t.reshape(1, t.numel()).to(device, torch.float64, not waits, len(reals) == 1) for t in reals
    ]
    return rows[0] if len(rows) == 1 else torch.cat(rows, 1)


def read(layout: Layout, vector: torch.Tensor) -> torch.Tensor:
    """As `Layout.read`, for one copy."""
    if layout.is_complex:
        part = vector[0, layout.span]
        return torch.complex(part[0::2], part[1::2]).reshape(layout.shape)
    is_whole = layout.size == vector.shape[1]
    return (vector if is_whole else vector[0, layout.span]).reshape(layout.shape)


@uncompiled
def product(products: Products, kind: Kind, values: torch.Tensor, *vectors: Any) -> torch.Tensor:
    refuse_capture()
    if any(map(is_legacy_batchedtensor, vectors)):
        return _batched_gradients(products, kind, values, *vectors)
    if len(vectors) == MAX_ORDER:
        values = refusing(values, third_derivative_error())
    result: torch.Tensor = _Product.apply(products, kind, values, *vectors)  # type: ignore[no-untyped-call]
    return result


def refusing(tensor: torch.Tensor, error: Exception) -> torch.Tensor:
    """A copy whose derivative raises `error`. Torch runs a node only if a result needs it."""
    copy: torch.Tensor = _Refusal.apply(tensor, error)  # type: ignore[no-untyped-call]
    return copy


class _Refusal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: torch.Tensor, error: Exception) -> torch.Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.error = inputs[1]

    @staticmethod
    def backward(ctx: Any, *vectors: Any) -> Any:
        raise ctx.error

    jvp = backward


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(products: Products, kind: Kind, *tensors: torch.Tensor) -> torch.Tensor:
        values, *vectors = map(to_array, tensors)
        if vectors:
            result = products.compute(kind, values, *vectors)
        else:
            result = products.results(values, products.function.is_trainable)
        dtype = products.function.dtype if kind is Kind.FORWARD else float
        return torch.from_numpy(result.astype(dtype, copy=False)).to(tensors[0].device)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.products, ctx.kind, *tensors = inputs
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        values, *vectors = ctx.saved_tensors

        def pull_back(position: int, needed: bool) -> torch.Tensor | None:
            if not needed or cotangent is None:
                return None
            if position == MAX_ORDER:  # `product` has put an error on this path.
                return torch.zeros_like(values)
            kind, others = transposed(ctx.kind, vectors, position, cotangent)
            return product(ctx.products, kind, values, *others)

        positions = len(vectors), *range(len(vectors))
        return None, None, *map(pull_back, positions, ctx.needs_input_grad[2:])

    @staticmethod
    def jvp(ctx: Any, _products: None, _kind: None, *tangents: torch.Tensor | None) -> Any:
        # Torch turns forward mode off here, which would drop the tangents of outer transforms.
        with forward_ad._set_fwd_grad_enabled(True):
            values, *vectors = (forward_ad.unpack_dual(each).primal for each in ctx.saved_tensors)
            positions = len(vectors), *range(len(vectors))
            terms = (
                product(ctx.products, ctx.kind, values, *vectors[:at], tangent, *vectors[at + 1 :])
                for at, tangent in zip(positions, tangents, strict=True)
                if tangent is not None
            )
            return reduce(torch.add, terms)

    @staticmethod
    def vmap(
        info: Any,
        axes: Sequence[int | None],
        products: Products,
        kind: Kind,
        *tensors: torch.Tensor,
    ) -> tuple[torch.Tensor, int]:
        stacks = [
            tensor.expand(info.batch_size, *tensor.shape)
            if axis is None
            else tensor.movedim(axis, 0)
            for tensor, axis in zip(tensors, axes[2:], strict=True)
        ]
        return _mapped(products, kind, stacks), 0


def _batched_gradients(products: Products, kind: Kind, *tensors: torch.Tensor) -> torch.Tensor:
    """`is_grads_batched` and `vectorize=True` use an older vmap, which has no public rules."""
    level = torch._C._vmapmode_increment_nesting() - 1
    torch._C._vmapmode_decrement_nesting()
    size = max(len(torch._remove_batch_dim(tensor, level, 1, 0)) for tensor in tensors)
    stacks = [torch._remove_batch_dim(tensor, level, size, 0) for tensor in tensors]
    return torch._add_batch_dim(_mapped(products, kind, stacks), 0, level)


def _mapped(products: Products, kind: Kind, stacks: Sequence[torch.Tensor]) -> torch.Tensor:
    """The mapped axis, which is the first, joins the copies."""
    result = product(products, kind, *(stack.flatten(0, 1) for stack in stacks))
    return torch.unflatten(result, 0, stacks[0].shape[:2])
