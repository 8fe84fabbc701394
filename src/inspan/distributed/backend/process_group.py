"""A `ProcessGroup` whose methods are Inspan's collectives and messages."""

# One method here takes all the overloads of torch's.
# mypy: disable-error-code="override, assignment"

import sys
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import lru_cache
from types import FrameType, FunctionType
from typing import Any

import torch
import torch.distributed as torch_distributed
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch.distributed import AllreduceOptions, Backend, ProcessGroup, ReduceOp, Store, Work

from inspan.distributed import p2p
from inspan.distributed.backend import calls as torch_calls
from inspan.distributed.backend.work import BackendWork, DeferredWork
from inspan.distributed.runtime import calls, communicator
from inspan.distributed.runtime.call_check import CallSignature
from inspan.distributed.runtime.communicator import Call, Communicator, communicator_of
from inspan.distributed.runtime.dispatch import submit

_TORCHS_BATCH = torch_distributed.batch_isend_irecv.__code__
_KEPT_COUNTS = 1024
_SUM = ReduceOp(ReduceOp.SUM)
_BLOCKING = AllreduceOptions()
_BLOCKING.asyncOp = False


def untraced(target: Any) -> Any:
    """Hides a function, or a class's methods, from Dynamo. C++ calls them in compiled regions.

    `torch.compiler.disable` would add the import of Dynamo to every job, and time to every call.
    """
    skip = eval_frame._FrameAction.SKIP
    for each in target, *vars(target).values():
        if isinstance(each, FunctionType):
            strategy = eval_frame._FrameExecStrategy(skip, skip)
            eval_frame.set_code_exec_strategy(each.__code__, strategy)
    return target


@untraced
class InspanGroup(ProcessGroup):
    """The methods take torch's options, or in their place its short forms: an op or a root."""

    def __init__(self, carrier: ProcessGroup) -> None:
        super().__init__(carrier.rank(), carrier.size())  # type: ignore[call-arg]
        self._carrier = carrier
        self._coalesced: list[Any] | None = None  # the handles so far, inside a coalescing block
        self._deferred: list[tuple[p2p.P2POp, DeferredWork]] = []
        # DDP's `join` counts the ranks by a sum, and keeps only the C++ half of its work. Once the
        # Python half is gone, that waits for ever.
        self._counts: deque[Work] = deque(maxlen=_KEPT_COUNTS)
        # Torch asks a group's back ends for its name and devices. The last is the default one.
        for pair in torch_distributed.get_backend_config(carrier).split(","):
            kind, name = pair.split(":")
            device, backend_type = torch.device(kind), Backend.backend_type_map[name]
            self._register_backend(device, backend_type, carrier._get_backend(device))
            self._set_default_backend(backend_type)

    def getBackendName(self) -> str:
        return "inspan"

    def get_group_store(self) -> Store:
        """A subclass cannot give its store to the constructor."""
        return self._carrier.get_group_store()

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensor = _one(tensors)
        if (started := self._sum_in_torch(tensor, opts)) is not None:
            return started
        if isinstance(tensor, Tensor) and tensor.is_sparse:
            self._submit(torch_calls.sparse_all_reduce, _BLOCKING, tensor, _op(opts))
            return self._carrier.allreduce([tensor], _op(opts))
        work = self._submit(torch_calls.all_reduce, opts, tensor, _op(opts))
        if work.handles and tensor.numel() == 1:
            self._counts.append(work)
        return work

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        return self._submit(calls.broadcast, opts, _one(tensors), None, _root(opts))

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        op = _op(opts if hasattr(opts, "reduceOp") else op)
        return self._submit(calls.reduce, opts, _one(tensors), op, None, _root(opts))

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._submit(calls.all_gather, opts, _inner(outputs), _one(inputs))

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._submit(calls.all_gather_single, opts, output, input)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._submit(calls.gather, opts, _one(inputs), _inner(outputs), None, _root(opts))

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._submit(calls.scatter, opts, _one(outputs), _inner(inputs), None, _root(opts))

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._submit(calls.reduce_scatter, opts, _one(outputs), _inner(inputs), _op(opts))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._submit(calls.reduce_scatter_single, opts, output, input, _op(opts))

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._submit(calls.all_to_all, opts, outputs, inputs)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: Any, input_sizes: Any, opts: Any = None
    ) -> Work:
        return self._submit(calls.all_to_all_single, opts, output, input, output_sizes, input_sizes)

    def allreduce_coalesced(self, tensors: Any, opts: Any = None) -> Work:
        ops = [_op(opts)] * len(tensors)
        return self._submit(torch_calls.coalesced, opts, torch_calls.all_reduce, tensors, ops)

    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        """`outputs` has a list for each rank."""
        by_input = [list(each) for each in zip(*outputs, strict=True)]
        return self._submit(torch_calls.coalesced, opts, calls.all_gather, by_input, inputs)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._submit(torch_calls.coalesced, opts, calls.all_gather_single, outputs, inputs)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        columns = outputs, inputs, [_op(opts)] * len(inputs)
        return self._submit(torch_calls.coalesced, opts, calls.reduce_scatter_single, *columns)

    def barrier(self, opts: Any = None) -> Work:
        timeout = getattr(opts, "timeout", opts)  # which is negative if it is not set
        is_set = timeout is not None and timeout > timedelta(0)
        return self._submit(calls.barrier, opts, timeout if is_set else None)

    def send(self, tensors: Sequence[Tensor], peer: int, tag: int) -> Work:
        return self._message(p2p.isend, tensors, peer, tag)

    def recv(self, tensors: Sequence[Tensor], peer: int, tag: int) -> Work:
        return self._message(p2p.irecv, tensors, peer, tag)

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int) -> Work:
        return self._message(p2p.irecv, tensors, None, tag)

    def start_batch(self, ops: Sequence[Any]) -> list[BackendWork]:
        """Starts sends and receives together. They are `P2POp`s, ours or torch's."""
        batch = [
            p2p.P2POp(op.op, _data(op.tensor), None, self, op.tag, op.group_peer) for op in ops
        ]
        with torch.inference_mode(any(op.tensor.is_inference() for op in batch)):
            handles: list[Any] = p2p.batch_isend_irecv(batch) if batch else []
        return [BackendWork([each], [op.tensor]) for each, op in zip(handles, batch, strict=True)]

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced, self._deferred = [], []

    def _end_coalescing(self, device: torch.device) -> Work:
        handles, self._coalesced = self._coalesced or [], None
        deferred, self._deferred = self._deferred, []
        started = self.start_batch([op for op, _ in deferred])
        for (_, work), actual in zip(deferred, started, strict=True):
            work.handles = actual.handles
        return BackendWork([*handles, *(work.handles[0] for work in started)], [])

    def abort(self) -> None:
        self._carrier.abort()
        self._communicator.fail("A call, which abort() ended,")

    def shutdown(self) -> None:
        try:
            communicator.close(self)
        finally:
            if self._carrier in torch_distributed.distributed_c10d._world.pg_map:
                torch_distributed.destroy_process_group(self._carrier)

    # The names of torch 2.11 and 2.12.
    _allgather_base, allgather_into_tensor_coalesced = (
        all_gather_single,
        all_gather_single_coalesced,
    )
    _reduce_scatter_base, alltoall_base = reduce_scatter_single, all_to_all_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    @property
    def _communicator(self) -> Communicator:
        found = communicator_of(self)
        assert found is not None
        return found

    def _sum_in_torch(self, tensor: Any, opts: Any) -> Work | None:
        """Leaves a plain sum on a GPU to torch, after the check. It is None for any other call.

        DDP makes one for each bucket if calls are compared, as do torch's communication hooks. A
        work and a future in Python would cost the host more than a small model's step has to spare.
        """
        if type(tensor) is not Tensor or type(opts) is not AllreduceOptions:
            return None
        group = self._communicator
        if not (
            (gpu := group.gpu_transports.get(tensor.device.type))
            and (dtype := tensor.dtype) in gpu.summable
            and tensor.layout is torch.strided
            and not (tensor.is_nested or tensor.requires_grad or tensor.is_neg())
            and tensor.is_contiguous()
            and (signature := _sum_signature(tensor.shape, dtype, gpu.name))
            and opts.reduceOp == _SUM
            and self._coalesced is None
        ):
            return None
        work = group.start_in_torch(signature, self._carrier.allreduce, [tensor], opts)
        gpu.has_summed = True
        return BackendWork([], [tensor]) if work is None else work  # A blocking call has none.

    def _submit(self, build_call: Callable[..., Call], opts: Any, *arguments: Any) -> BackendWork:
        tensors: list[Tensor] = []
        plain = [_unwrapped(each, tensors) for each in arguments]
        if tensors and tensors[0].is_meta:
            return BackendWork([], tensors)
        is_async = getattr(opts, "asyncOp", True)
        if any(map(Tensor.is_inference, tensors)):  # torch writes to those outside the mode too
            with torch.inference_mode():
                handle = submit(build_call, self, is_async, *plain)
        else:
            handle = submit(build_call, self, is_async, *plain)
        if handle is None:
            return BackendWork([], tensors)
        if self._coalesced is not None:
            self._coalesced.append(handle)
        return BackendWork([handle], handle.tensors)

    def _message(self, start: Callable[..., Any], tensors: Any, peer: int | None, tag: int) -> Work:
        """Over NCCL, ranks that send to each other wait for ever unless each starts a batch.

        Torch's `batch_isend_irecv` makes none for a subclass, and starts the operations one by one.
        So the first of them starts all, and the others only return their works.
        """
        tensor = _data(_one(tensors))
        if self._coalesced is not None:
            work = DeferredWork([], [tensor])
            self._deferred.append((p2p.P2POp(start, tensor, None, self, tag, peer), work))
            return work
        if batch := _torchs_batch():
            earlier: list[BackendWork] = batch["reqs"]
            if earlier:
                return earlier[0].followers[len(earlier) - 1]
            first, *others = self.start_batch(batch["p2p_op_list"])
            first.followers = others
            return first
        with torch.inference_mode(tensor.is_inference()):
            return BackendWork([start(tensor, None, self, tag, peer)], [tensor])


@lru_cache(maxsize=1024)
def _sum_signature(shape: torch.Size, dtype: torch.dtype, transport: str) -> CallSignature | None:
    """None for an empty tensor, whose sum moves nothing."""
    like = torch.empty(shape, dtype=dtype, device="meta")
    return calls.all_reduce_signature(like, "sum").over(transport) if like.numel() else None


def _torchs_batch() -> dict[str, Any] | None:
    """The variables of torch's `batch_isend_irecv`, if this thread is inside it."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not _TORCHS_BATCH:
        frame = frame.f_back
    return frame.f_locals if frame else None


def _unwrapped(argument: Any, found: list[Tensor]) -> Any:
    if isinstance(argument, Tensor):
        found.append(tensor := _data(argument))
        return tensor
    if isinstance(argument, list | tuple):
        return [_unwrapped(each, found) for each in argument]
    return argument


def _data(tensor: Any) -> Any:
    """Torch's collectives leave a tensor's version alone, and wait for a functional result."""
    return (tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor).data


def _one(tensors: Any) -> Any:
    """Torch wraps arguments in lists, from the time when a rank could have several GPUs."""
    return tensors[0] if isinstance(tensors, list | tuple) and len(tensors) == 1 else tensors


def _inner(lists: Any) -> Any:
    return _one(lists) if lists and not isinstance(lists[0], Tensor) else lists


def _op(opts: Any) -> Any:
    return ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _root(opts: Any) -> Any:
    return getattr(opts, "rootRank", opts or 0)
