"""Kernels for the functional collectives whose own do not serve a group of the back end.

Some call C++ methods that Python cannot override, and so would pass Inspan by. Others refuse the
conjugate views that DTensor's complex gradients are, or in torch 2.11 strided ones.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import _register_work, _resolve_process_group
from torch.distributed import ReduceOp
from torch.library import Library

from inspan.distributed import p2p
from inspan.distributed.backend.process_group import InspanGroup, untraced

_REFUSING_VIEWS = (
    "_c10d_functional::all_gather_into_tensor",
    "_c10d_functional::all_gather_into_tensor_coalesced",
    "_c10d_functional::reduce_scatter_tensor",
    "_c10d_functional::reduce_scatter_tensor_coalesced",
    "_c10d_functional::all_to_all_single",
    "_dtensor::shard_dim_alltoall",
)


@cache
def reroute() -> list[Library]:
    """Registers them, for as long as the result lives. Other groups still get torch's."""
    libraries = []
    for name in *_KERNELS, *_REFUSING_VIEWS:
        namespace, operator = name.split("::")
        if hasattr(getattr(torch.ops, namespace), operator):
            libraries.append(library := Library(namespace, "IMPL"))
            for key in "CPU", "CUDA", "XPU":
                route = partial(_route, name, torch.library.get_kernel(name, key))
                library.impl(operator, route, key, with_keyset=True)
    return libraries


@untraced
def _route(name: str, torchs: Any, keys: Any, *arguments: Any, **outputs: Any) -> Any:
    group = arguments[-1]
    if isinstance(group, str):
        group = _resolve_process_group(group)  # type: ignore[arg-type]
    if isinstance(group, InspanGroup):
        if name in _KERNELS:
            return _KERNELS[name](group, *arguments[:-1], **outputs)
        arguments = _plain(arguments[0]), *arguments[1:]
    return torchs.call_boxed(keys, *arguments, **outputs)


def _plain(inputs: Any) -> Any:
    if isinstance(inputs, Tensor):
        return inputs.resolve_conj().contiguous()
    return list(map(_plain, inputs))


def _all_gather(group: InspanGroup, input: Tensor, size: int, out: Tensor) -> Tensor:
    _register_work(out, group.all_gather_single(out, input))
    return out


def _reduce_scatter(group: InspanGroup, input: Tensor, op: str, size: int, out: Tensor) -> Tensor:
    _register_work(out, group.reduce_scatter_single(out, input, getattr(ReduceOp, op.upper())))
    return out


def _batch(
    group: InspanGroup, names: list[str], peers: list[int], tags: list[int], tensors: list[Tensor]
) -> list[Tensor]:
    """A send's result is an empty tensor, which is only there to be waited for."""
    ops = [
        p2p.P2POp({"isend": p2p.isend, "irecv": p2p.irecv}[name], tensor, None, group, tag, peer)
        for name, peer, tag, tensor in zip(names, peers, tags, tensors, strict=True)
    ]
    results = [op.tensor.new_empty(0) if op.op is p2p.isend else op.tensor for op in ops]
    for result, work in zip(results, group.start_batch(ops), strict=True):
        _register_work(result, work)
    return results


_KERNELS: dict[str, Callable[..., Any]] = {
    "_c10d_functional::all_gather_into_tensor_out": _all_gather,
    "_c10d_functional::reduce_scatter_tensor_out": _reduce_scatter,
    "_c10d_functional::batch_p2p_ops": _batch,
}
