"""Validating one rank's arguments, without communication."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp

from inspan.core.reductions import check_reduction
from inspan.core.views import describe
from inspan.distributed.runtime.algorithms import Reduction

Group = ProcessGroup | None
Op = Any  # torch has two types for them

_OPS = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "avg",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "band",
    ReduceOp.BOR: "bor",
    ReduceOp.BXOR: "bxor",
}
_PLAIN_TYPES = Tensor, torch.nn.Parameter


def reduction_of(op: Any, dtype: torch.dtype) -> Reduction:
    """Converts one of torch's `ReduceOp`s, or a name such as "sum", and checks it for `dtype`."""
    kind = getattr(op, "op", op)  # an op that has a factor wraps its kind
    if kind is not op and kind == ReduceOp.PREMUL_SUM:
        if not (dtype.is_floating_point or dtype.is_complex):
            raise ValueError(f"PREMUL_SUM needs floating or complex numbers, but got {dtype}.")
        return Reduction("sum", op.__getstate__()[1])
    name = kind if isinstance(kind, str) else _OPS.get(kind)
    if name is None:
        raise TypeError(f"Expected a ReduceOp, such as ReduceOp.SUM, but got {op!r}.")
    check_reduction(name, dtype)
    return Reduction(name)


def check_tensors(outputs: Sequence[Any], inputs: Sequence[Any] = ()) -> None:
    tensors = *outputs, *inputs
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"Expected a tensor, but got {type(tensor).__name__}.")
        if not _is_dense(tensor):
            raise TypeError(
                "Expected a dense tensor with data of its own, but got a "
                f"{type(tensor).__name__} ({tensor.layout}, {tensor.dtype}, on {tensor.device})."
            )
        if tensor is not tensors[0] and (tensor.dtype, tensor.device) != (
            tensors[0].dtype,
            tensors[0].device,
        ):
            raise ValueError(
                f"Expected one dtype and device, but got {describe(tensors[0])} on "
                f"{tensors[0].device} and {describe(tensor)} on {tensor.device}."
            )
    for output in outputs:
        if not output.is_contiguous() and _overlaps_itself(output):
            raise ValueError(
                f"Elements of the output {describe(output)} share memory, as after expand() or "
                "unfold(), so they cannot all be written. Use a clone."
            )
        if output.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError("A tensor from inference mode can be written to only in that mode.")


def tensor_list(tensors: Any, name: str, size: int) -> list[Tensor]:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"Expected {name} to be a list, but got {type(tensors).__name__}.")
    if len(tensors) != size:
        raise ValueError(f"Expected {name} to have {size} tensors, but it has {len(tensors)}.")
    return list(tensors)


def check_size(name: str, tensor: Tensor, elements: int) -> None:
    if tensor.numel() != elements:
        raise ValueError(
            f"Expected {name} to have {elements} elements, but it is {describe(tensor)}."
        )


def check_shape(name: str, tensor: Tensor, like: Tensor) -> None:
    """Dimensions of size 1 are ignored, and all empty tensors match each other."""
    is_alike = [size for size in tensor.shape if size != 1] == [
        size for size in like.shape if size != 1
    ]
    if not (is_alike or tensor.numel() == like.numel() == 0):
        raise ValueError(f"Expected {name} to be {describe(like)}, but it is {describe(tensor)}.")


def rank_in_group(ranks: list[int], name: str, global_rank: Any, group_rank: Any) -> int:
    """Resolves torch's pair of arguments, such as `src` and `group_src`, to a rank of the group."""
    if (global_rank is None) == (group_rank is None):
        raise ValueError(f"Expected one of {name} and group_{name}.")
    if group_rank is not None:
        if not 0 <= operator.index(group_rank) < len(ranks):
            raise ValueError(
                f"Expected group_{name} to be under {len(ranks)}, but got {group_rank}."
            )
        return operator.index(group_rank)
    if operator.index(global_rank) not in ranks:
        raise ValueError(f"Expected {name} to be one of the ranks {ranks}, but got {global_rank}.")
    return ranks.index(global_rank)


def split_sizes(name: str, tensor: Tensor, splits: Any, size: int) -> list[int]:
    """Converts split sizes from rows to elements. No `splits` means equal parts."""
    rows = len(tensor) if tensor.dim() else 1
    if splits is None or not len(splits):
        if rows % size:
            raise ValueError(
                f"The {name} {describe(tensor)} cannot be cut into {size} equal parts."
            )
        return [tensor.numel() // size] * size
    splits = [operator.index(each) for each in splits]
    if len(splits) != size or min(splits) < 0 or sum(splits) != rows:
        raise ValueError(
            f"Expected {size} {name} sizes that add up to the {rows} rows of {describe(tensor)}, "
            f"but got {splits}."
        )
    return [each * (tensor.numel() // max(rows, 1)) for each in splits]


def _is_dense(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    is_wrapper = type(tensor) not in _PLAIN_TYPES and hasattr(tensor, "__tensor_flatten__")
    return is_dense and not (tensor.is_meta or is_wrapper)


def _overlaps_itself(tensor: Tensor) -> bool:
    axes = sorted(
        (stride, size)
        for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
        if size > 1
    )
    reach = 0
    for stride, size in axes:
        if stride == 0:
            return True
        if stride <= reach:  # interleaved axes are rare, so counting offsets is cheap enough
            places = sum(
                torch.meshgrid(*(s * torch.arange(n, device="cpu") for s, n in axes), indexing="ij")
            )
            return len(torch.unique(places)) < tensor.numel()
        reach += stride * (size - 1)
    return False
