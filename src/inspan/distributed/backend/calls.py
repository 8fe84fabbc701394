"""The calls that only torch's functions make."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from inspan.core.views import describe
from inspan.distributed.runtime import algorithms, calls
from inspan.distributed.runtime.arguments import reduction_of
from inspan.distributed.runtime.call_check import CallSignature
from inspan.distributed.runtime.communicator import Call, Communicator
from inspan.distributed.transports import Transport


def all_reduce(group: Communicator, tensor: Tensor, op: Any) -> Call:
    """As over NCCL, an average of integers is rounded towards zero. Lightning relies on that."""
    is_integer = isinstance(tensor, Tensor) and not (
        tensor.is_floating_point() or tensor.is_complex()
    )
    if not (is_integer and op == ReduceOp.AVG):
        return calls.all_reduce(group, tensor, op)

    def average(transport: Transport) -> None:
        total = tensor.to(torch.int64, copy=True)
        algorithms.all_reduce(transport, total, algorithms.Reduction("sum"))
        tensor.copy_(total.div_(group.size, rounding_mode="trunc"))

    if tensor.dtype in (torch.bool, torch.uint64):
        raise ValueError(
            f"An average does not fit in {tensor.dtype}. Sum it, and divide the result."
        )
    signature = calls.all_reduce_signature(tensor, "avg")
    return calls.all_reduce(group, tensor, "sum")._replace(signature=signature, perform=average)


def sparse_all_reduce(group: Communicator, tensor: Tensor, op: Any) -> Call:
    """Only the check. Torch's own back end then moves the data."""
    name = reduction_of(op, tensor.dtype).op
    signature = CallSignature(f"all_reduce(sparse {describe(tensor)}, op={name})")
    return Call(signature, lambda transport: None)


def coalesced(
    group: Communicator, build_call: Callable[..., Call], *columns: Sequence[Any]
) -> Call:
    """A call for each row of the columns, under one check, so that their number is compared too."""
    rows = [build_call(group, *row) for row in zip(*columns, strict=True)]
    outputs = [tensor for call in rows for tensor in call.outputs]
    if len(devices := {str(tensor.device) for tensor in outputs}) > 1:
        raise ValueError(f"Expected one device, but got {', '.join(sorted(devices))}.")

    def perform(transport: Transport) -> None:
        for call in rows:
            call.perform(transport)

    signature = CallSignature(" + ".join(call.signature.common for call in rows))
    return Call(signature, perform, outputs, [tensor for call in rows for tensor in call.inputs])
