"""The gradients of the layers' operands, from those of their pre-activations."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from inspan.linear.backends import Backend, host_limits
from inspan.linear.backends.work import work_of
from inspan.linear.projection import Half

Gradients = tuple[Tensor | None, ...]


def affine_backward(
    grad_preact: Tensor | None,
    grad_bias: Tensor | None,
    x: Tensor,
    weight: Tensor,
    needs_x: bool,
    needs_weight: bool,
    needs_bias: bool,
    *,
    backend: Backend | None = None,
) -> Gradients:
    """The gradients of x, the weight and the bias. Pass `grad_bias` if it is known already."""
    if grad_preact is None:
        return None, None, None
    grad_weight, multiply = None, torch.mm if weight.dim() == 2 else torch.matmul
    if needs_weight:  # it gets the weight's layout, or autograd would copy it
        *_, row_stride, column_stride = weight.stride()
        is_transposed = column_stride > row_stride
        left, right = (x, grad_preact) if is_transposed else (grad_preact, x)
        grad_weight = multiply(left.transpose(-1, -2), right)
        grad_weight = grad_weight.transpose(-1, -2) if is_transposed else grad_weight
    if needs_bias and grad_bias is None:
        rows = rows_of(grad_preact)
        grad_bias = backend.column_sums([rows])[0] if backend else rows.sum(0)
    grad_x = multiply(grad_preact, weight) if needs_x else None
    return grad_x, grad_weight, grad_bias if needs_bias else None


def gated_backward(
    grad_preact: Tensor | None,
    x: Tensor,
    weight: Tensor,
    up: Tensor | None,
    half: Half | None,
    *needs: bool,
) -> Gradients:
    """The gradients of x, the weight, its bias, `up` and its bias, from that of both halves."""
    if grad_preact is None:
        return (None,) * 5
    needs_x, needs_weight, needs_bias, needs_up, needs_up_bias = needs
    columns = grad_preact.shape[1] // 2
    if up is None:  # one GEMM serves both halves, once the gate's comes first
        is_swapped = half == "first_half"
        weight = weight.roll(columns, 0) if is_swapped and needs_x else weight
        grad_x, *grads = affine_backward(grad_preact, None, x, weight, *needs[:3])
        grads = [g.roll(columns, 0) if is_swapped and g is not None else g for g in grads]
        return grad_x, *grads, None, None

    grad_gate, grad_up = grad_preact[:, :columns], grad_preact[:, columns:]
    grad_x = _accumulate(grad_gate @ weight, grad_up, up) if needs_x else None
    of_gate = affine_backward(grad_gate, None, x, weight, False, needs_weight, needs_bias)
    of_up = affine_backward(grad_up, None, x, up, False, needs_up, needs_up_bias)
    return grad_x, *of_gate[1:], *of_up[1:]


def group_backward(
    grads_y: Sequence[Tensor | None],
    x: Any,
    weights: Sequence[Tensor],
    needs_x: bool,
    needs: Sequence[bool],
    backend: Backend | None,
) -> Gradients:
    """The gradients of x, and then of each weight and its bias, for which `needs` alternates.

    x is None if no weight needs a gradient.
    """
    given = [each for each in grads_y if each is not None]
    grad_biases: Sequence[Tensor | None] = None, None, None
    if backend and len(given) == len(weights):
        if all(needs[::2]) and _gains_by_joining(backend, x.shape[0], weights):
            return _joined_backward(given, x, weights, needs_x, any(needs[1::2]), backend)
        if all(needs[1::2]):
            grad_biases = backend.column_sums(given)
    grad_x, others = None, list[Tensor | None]()
    for place, (grad_y, weight) in enumerate(zip(grads_y, weights, strict=True)):
        own_needs = needs[2 * place : 2 * place + 2]
        others += affine_backward(grad_y, grad_biases[place], x, weight, False, *own_needs)[1:]
        if needs_x and grad_y is not None:
            grad_x = _accumulate(grad_x, grad_y, weight)
    return grad_x, *others


def _gains_by_joining(backend: Backend, rows: int, weights: Sequence[Tensor]) -> bool:
    """Whether the host would limit each layer's own GEMMs, and the copy of its operands too."""
    if torch._C._is_any_autocast_enabled():  # Its `cat` refuses the other half precision.
        return False
    columns, inner = max(weight.shape for weight in weights)
    multiply_adds, elements = work_of(rows, inner, columns)
    return host_limits(backend, (multiply_adds, max(elements, 2 * (rows + inner) * columns)))


def _joined_backward(
    grads_y: list[Tensor],
    x: Tensor,
    weights: Sequence[Tensor],
    needs_x: bool,
    needs_biases: bool,
    backend: Backend,
) -> Gradients:
    """As for one layer with all the columns, which takes two copies but only two GEMMs."""
    grad_y, widths = torch.cat(grads_y, 1), [each.shape[1] for each in grads_y]
    grad_x = torch.mm(grad_y, torch.cat(list(weights))) if needs_x else None
    others: list[Tensor | None] = [None, None] * len(weights)
    # These parts are no views to autograd, so an update of one is no change to the others.
    others[::2] = torch.mm(grad_y.t(), x).unsafe_split_with_sizes(widths)
    if needs_biases:
        others[1::2] = backend.column_sums([grad_y])[0].unsafe_split_with_sizes(widths)
    return grad_x, *others


def _accumulate(total: Tensor | None, grad_y: Tensor, weight: Tensor) -> Tensor:
    """total + grad_y @ weight, added by the GEMM itself. It may overwrite `total`."""
    if total is None:
        return grad_y @ weight
    # Autocast and the flop counter know only the form that first copies `total`.
    if torch._C._is_any_autocast_enabled() or torch._C._len_torch_dispatch_stack():
        return torch.addmm(total, grad_y, weight)
    return total.addmm_(grad_y, weight)


def rows_of(matrices: Tensor) -> Tensor:
    """Uses `reshape`, since the tensors of `is_grads_batched` have neither `flatten` nor `mT`."""
    if matrices.dim() == 2:
        return matrices
    return matrices.reshape(math.prod(matrices.shape[:-1]), matrices.shape[-1])
