"""Point-to-point messages, with torch.distributed's signatures.

When calls are checked, each message is preceded by a header with its dtype and shape. Without one,
Gloo would abort on a message that is too long, and silently accept one that is too short.
"""

import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as torch_distributed
from torch import Tensor
from torch.distributed import Work

from inspan.core.devices import HOST
from inspan.core.views import describe, flat_input, flat_output, write
from inspan.distributed.errors import MismatchError
from inspan.distributed.runtime.algorithms import as_bytes
from inspan.distributed.runtime.arguments import Group, check_tensors, rank_in_group
from inspan.distributed.runtime.call_check import tensor_signature
from inspan.distributed.runtime.communicator import Communicator, communicator_of
from inspan.distributed.runtime.dispatch import warn_not_in_group
from inspan.distributed.runtime.work import Handle, WorkQueue, on_side_stream
from inspan.distributed.transports import FOREVER, TAGS_PER_BAND, Request

MAX_TAG = TAGS_PER_BAND - 1

_HEADER = struct.Struct("<2Q496s")  # the body's tag and size, and its description
# Headers take tags above any of a user's, and bodies above those, so neither collides with torch's.
_HEADER_TAGS, _BODY_TAGS = MAX_TAG + 1, 2 * (MAX_TAG + 1)


def isend(
    tensor: Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> Work | None:
    """Starts to send `tensor`, which must not change until the work has been waited for.

    Args:
        tensor: The message, of any dtype and any view.
        dst: The global rank that receives.
        group: The process group. By default all ranks.
        tag: Matches the message with a receive. It is under 2²⁴, and NCCL ignores it.
        group_dst: In place of `dst`, its rank within `group`.

    Returns:
        The `Work` to wait for, or None if this rank is not in `group`.
    """
    return _start(P2POp(isend, tensor, dst, group, tag, group_dst))


def irecv(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
) -> Work | None:
    """Starts to receive into `tensor`. The group's timeout counts from the call of `wait`.

    Args:
        tensor: Receives the message, and has its dtype and shape.
        src: The global rank that sends. By default any rank, except over NCCL and XCCL.
        group: The process group. By default all ranks.
        tag: The tag that the message was sent with.
        group_src: In place of `src`, its rank within `group`.

    Returns:
        The `Work` to wait for, or None if this rank is not in `group`.
    """
    return _start(P2POp(irecv, tensor, src, group, tag, group_src))


def send(
    tensor: Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> None:
    """Sends `tensor`, and blocks until it may be changed again.

    Args:
        tensor: The message, of any dtype and any view.
        dst: The global rank that receives.
        group: The process group. By default all ranks.
        tag: Matches the message with a receive. It is under 2²⁴, and NCCL ignores it.
        group_dst: In place of `dst`, its rank within `group`.
    """
    _run_blocking(P2POp(isend, tensor, dst, group, tag, group_dst))


def recv(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
) -> int:
    """Receives into `tensor`, and blocks until the message has come.

    Args:
        tensor: Receives the message, and has its dtype and shape.
        src: The global rank that sends. By default any rank, except over NCCL and XCCL.
        group: The process group. By default all ranks.
        tag: The tag that the message was sent with.
        group_src: In place of `src`, its rank within `group`.

    Returns:
        The sender's global rank, or −1 if this rank is not in `group`.
    """
    return _run_blocking(P2POp(irecv, tensor, src, group, tag, group_src))


@dataclass
class P2POp:
    """One send or receive, for `batch_isend_irecv`. The arguments become its attributes.

    Args:
        op: `isend` or `irecv`, either Inspan's or torch's.
        tensor: The tensor to send, or to receive into.
        peer: The global rank at the other end.
        group: The process group. By default all ranks.
        tag: Matches a send with its receive.
        group_peer: In place of `peer`, its rank within `group`.
    """

    op: Callable[..., Any]
    tensor: Tensor
    peer: int | None = None
    group: Group = None
    tag: int = 0
    group_peer: int | None = None

    def __post_init__(self) -> None:
        if self.op not in (isend, irecv, torch_distributed.isend, torch_distributed.irecv):
            raise ValueError(f"Expected op to be isend or irecv, but got {self.op!r}.")


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    """Starts sends and receives together, as NCCL needs when ranks send to each other.

    Args:
        p2p_op_list: The operations, all on one group.

    Returns:
        A `Work` for each operation, or none if this rank is not in the group.
    """
    if len({op.group for op in p2p_op_list}) != 1:
        raise ValueError("Expected at least one operation, and all on the same group.")
    communicator = communicator_of(p2p_op_list[0].group)
    if communicator is None:
        warn_not_in_group("batch_isend_irecv")
        return []
    peers = [_peer(communicator, op) for op in p2p_op_list]
    if {op.tensor.device.type for op in p2p_op_list} <= communicator.gpu_transports.keys():
        return [_on_gpu(communicator, p2p_op_list, peers)] * len(peers)
    return [handle for op in p2p_op_list if (handle := _start(op))]


def _sends(op: P2POp) -> bool:
    return op.op in (isend, torch_distributed.isend)


def _peer(communicator: Communicator, op: P2POp) -> int | None:
    check_tensors([op.tensor] * (not _sends(op)), [op.tensor])
    if not 0 <= operator.index(op.tag) <= MAX_TAG:
        raise ValueError(f"Expected a tag from 0 to {MAX_TAG}, but got {op.tag}.")
    is_on_gpu = op.tensor.device.type in communicator.gpu_transports
    if not (_sends(op) or is_on_gpu) and op.peer is op.group_peer is None:
        return None
    peer = rank_in_group(communicator.ranks, "dst" if _sends(op) else "src", op.peer, op.group_peer)
    if peer == communicator.rank and not is_on_gpu:
        raise ValueError(f"Rank {communicator.ranks[peer]} cannot exchange messages with itself.")
    return peer


def _run_blocking(op: P2POp) -> int:
    """Returns the peer. It avoids the queue's thread, unless earlier receives are in flight."""
    communicator = communicator_of(op.group)
    if communicator is None:
        warn_not_in_group(op.op.__name__)
        return -1
    peer, queues = _peer(communicator, op), _busy_queues(communicator, op)
    if op.tensor.device.type in communicator.gpu_transports or (queues and not _sends(op)):
        handle = _start(op)
        assert handle is not None
        found = handle.source_rank()
    else:
        found = _prepare(communicator, op, peer, communicator.timeout)()
    return communicator.ranks[found]


def _start(op: P2POp) -> Handle | None:
    communicator = communicator_of(op.group)
    if communicator is None:
        warn_not_in_group(op.op.__name__)
        return None
    peer, tensor = _peer(communicator, op), op.tensor
    if tensor.device.type in communicator.gpu_transports:
        return _on_gpu(communicator, [op], [peer], as_batch=False)

    def wait_or_raise(wait: Callable[[float], bool]) -> None:
        if not wait(communicator.timeout.total_seconds()):
            raise TimeoutError("the peer did not come")

    # The timeout counts from `wait`, so that a receive may be posted long before its message.
    job = _prepare(communicator, op, peer, FOREVER)
    timeout_guard = partial(communicator.guarded, _activity(op, peer), wait_or_raise)
    queue = _busy_queues(communicator, op).setdefault((peer, op.tag), WorkQueue())
    return queue.submit(job, [tensor], tensor.device, timeout_guard)


def _busy_queues(communicator: Communicator, op: P2POp) -> dict[object, WorkQueue]:
    """The work queues in the direction of `op`, after dropping the idle ones."""
    queues = communicator.send_queues if _sends(op) else communicator.recv_queues
    for key in [key for key, queue in queues.items() if queue.is_idle]:
        queues.pop(key).drain()
    return queues


def _prepare(
    communicator: Communicator, op: P2POp, peer: Any, timeout: timedelta
) -> Callable[[], int]:
    """Returns the part that blocks. A send is posted at once, so that messages keep their order."""
    guarded = partial(communicator.guarded, _activity(op, peer))
    if not _sends(op):
        return partial(guarded, _receive, communicator, op.tensor, peer, op.tag, timeout)
    requests = guarded(_post_send, communicator, op.tensor, peer, op.tag)

    def finish() -> int:
        for request in requests:
            request.wait(timeout)
        return int(peer)

    return partial(guarded, finish)


def _activity(op: P2POp, peer: int | None) -> str:
    return f"{op.op.__name__}({describe(op.tensor)}, peer={peer}, tag={op.tag})"


def _post_send(communicator: Communicator, tensor: Tensor, peer: int, tag: int) -> list[Request]:
    body, p2p = as_bytes(flat_input(tensor, HOST)), communicator.p2p
    if communicator.check is False:
        return [p2p.send(body, peer, tag)]
    body_tag = _BODY_TAGS + next(communicator.message_numbers) % MAX_TAG
    record = _HEADER.pack(body_tag, len(body), tensor_signature(tensor).encode())
    header = torch.frombuffer(bytearray(record), dtype=torch.uint8)
    return [p2p.send(header, peer, _HEADER_TAGS + tag), p2p.send(body, peer, body_tag)]


def _receive(
    communicator: Communicator, tensor: Tensor, peer: int | None, tag: int, timeout: timedelta
) -> Any:
    p2p = communicator.p2p
    if communicator.check is not False:
        header = torch.empty(_HEADER.size, dtype=torch.uint8, device=HOST)
        peer = p2p.receive(header, peer, _HEADER_TAGS + tag).wait(timeout)
        tag, size, text = _HEADER.unpack(header.numpy().tobytes())
        if (sent := text.rstrip(b"\0").decode()) != tensor_signature(tensor)[: len(text)]:
            # The body is received and dropped, or its sender would hang.
            p2p.receive(header.new_empty(size), peer, tag).wait(timeout)
            raise MismatchError(
                f"Rank {peer} of the group sent {sent}, but rank {communicator.rank} expected "
                f"{describe(tensor)}. The message was dropped."
            )
    with flat_output(tensor, HOST) as flat:
        return p2p.receive(as_bytes(flat), peer, tag).wait(timeout)


def _on_gpu(
    communicator: Communicator, ops: Sequence[P2POp], peers: list[int | None], as_batch: bool = True
) -> Handle:
    def job() -> int | None:
        flats = [flat_input(op.tensor, op.tensor.device) for op in ops]
        functions = [
            torch_distributed.isend if _sends(op) else torch_distributed.irecv for op in ops
        ]
        arguments = [
            (as_bytes(flat), None, communicator.group(), op.tag, peer)
            for op, flat, peer in zip(ops, flats, peers, strict=True)
        ]
        if as_batch:
            batch = [
                torch_distributed.P2POp(f, *a) for f, a in zip(functions, arguments, strict=True)
            ]
            works: list[Any] = torch_distributed.batch_isend_irecv(batch)
        else:
            works = [functions[0](*arguments[0])]
        for work in works:
            work.wait()
        for op, flat in zip(ops, flats, strict=True):
            if not _sends(op) and flat.data_ptr() != op.tensor.data_ptr():
                write(op.tensor, flat)
        return peers[0]

    # On one stream, a send would queue behind a receive of another group, or from another peer.
    guarded = partial(communicator.guarded, _activity(ops[0], peers[0]), job)
    return on_side_stream(guarded, [], [op.tensor for op in ops], (id(communicator), peers[0]))
