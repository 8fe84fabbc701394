"""Messages from one rank to another, with torch.distributed's signatures.

Where calls are checked, a message follows a header with its dtype and shape. Without one, Gloo
would abort on a message that is too long, and say nothing of one that is too short.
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

from inspan.core.devices import HOST
from inspan.core.views import describe, flat_input, flat_output, write
from inspan.distributed.collectives import Group, warn_of_outsider
from inspan.distributed.errors import MismatchError
from inspan.distributed.runtime.algorithms import as_bytes
from inspan.distributed.runtime.arguments import check_tensors, rank_in_group
from inspan.distributed.runtime.call_check import claimed
from inspan.distributed.runtime.communicator import Communicator, communicator_of
from inspan.distributed.runtime.work import Handle, Lane, on_side_stream
from inspan.distributed.transports import FOREVER, TAGS_PER_BAND, Transfer

MAX_TAG = TAGS_PER_BAND - 1

_HEADER = struct.Struct("<2Q496s")  # the body's tag and size, and its description
# Headers take tags above any of a user's, and bodies above those, so neither meets torch's own.
_HEADER_TAGS, _BODY_TAGS = MAX_TAG + 1, 2 * (MAX_TAG + 1)


def isend(
    tensor: Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> Handle | None:
    """Starts to send `tensor`, which must not change until the handle has been waited for."""
    return _start(P2POp(isend, tensor, dst, group, tag, group_dst))


def irecv(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
) -> Handle | None:
    """Starts to receive into `tensor`: from any rank, if none is named."""
    return _start(P2POp(irecv, tensor, src, group, tag, group_src))


def send(
    tensor: Tensor,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> None:
    _exchange(P2POp(isend, tensor, dst, group, tag, group_dst))


def recv(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
) -> int:
    """Returns the sender's rank; or −1, if this rank is not in the group."""
    return _exchange(P2POp(irecv, tensor, src, group, tag, group_src))


@dataclass
class P2POp:
    """One `isend` or `irecv` of a batch."""

    op: Callable[..., Any]
    tensor: Tensor
    peer: int | None = None
    group: Group = None
    tag: int = 0
    group_peer: int | None = None

    def __post_init__(self) -> None:
        if self.op not in (isend, irecv, torch_distributed.isend, torch_distributed.irecv):
            raise ValueError(f"Expected op to be isend or irecv, but got {self.op!r}.")


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Handle]:
    """Starts all together, as NCCL needs when ranks send to each other."""
    if len({op.group for op in p2p_op_list}) != 1:
        raise ValueError("Expected at least one operation, and all on the same group.")
    communicator = communicator_of(p2p_op_list[0].group)
    if communicator is None:
        warn_of_outsider("batch_isend_irecv")
        return []
    peers = [_peer(communicator, op) for op in p2p_op_list]
    if {op.tensor.device.type for op in p2p_op_list} <= communicator.on_gpus.keys():
        return [_on_gpu(p2p_op_list, peers)] * len(peers)
    return [handle for op in p2p_op_list if (handle := _start(op))]


def _sends(op: P2POp) -> bool:
    return op.op in (isend, torch_distributed.isend)


def _peer(communicator: Communicator, op: P2POp) -> int | None:
    check_tensors([op.tensor] * (not _sends(op)), [op.tensor])
    if not 0 <= operator.index(op.tag) <= MAX_TAG:
        raise ValueError(f"Expected a tag from 0 to {MAX_TAG}, but got {op.tag}.")
    is_on_gpu = op.tensor.device.type in communicator.on_gpus
    if not (_sends(op) or is_on_gpu) and op.peer is op.group_peer is None:
        return None
    peer = rank_in_group(communicator.ranks, "dst" if _sends(op) else "src", op.peer, op.group_peer)
    if peer == communicator.rank and not is_on_gpu:
        raise ValueError(f"Rank {communicator.ranks[peer]} cannot exchange messages with itself.")
    return peer


def _exchange(op: P2POp) -> int:
    """Blocks, and gives the peer. It spares the thread, unless earlier messages are in flight."""
    communicator = communicator_of(op.group)
    if communicator is None:
        warn_of_outsider(op.op.__name__)
        return -1
    peer, lanes = _peer(communicator, op), _lanes(communicator, op)
    if op.tensor.device.type in communicator.on_gpus or (lanes and not _sends(op)):
        handle = _start(op)
        assert handle is not None
        found = handle.source_rank()
    else:
        found = _prepare(communicator, op, peer, communicator.timeout)()
    return communicator.ranks[found]


def _start(op: P2POp) -> Handle | None:
    communicator = communicator_of(op.group)
    if communicator is None:
        warn_of_outsider(op.op.__name__)
        return None
    peer, tensor = _peer(communicator, op), op.tensor
    if tensor.device.type in communicator.on_gpus:
        return _on_gpu([op], [peer], as_batch=False)

    def insist(wait: Callable[[float], bool]) -> None:
        if not wait(communicator.timeout.total_seconds()):
            raise TimeoutError("the peer did not come")

    # The timeout counts from `wait`, so that a receive may be posted long before its message.
    job = _prepare(communicator, op, peer, FOREVER)
    patience = partial(communicator.guarded, _activity(op, peer), insist)
    lane = _lanes(communicator, op).setdefault((peer, op.tag), Lane())
    return lane.submit(job, [tensor], tensor.device, patience)


def _lanes(communicator: Communicator, op: P2POp) -> dict[object, Lane]:
    """Those that are busy."""
    lanes = communicator.sending if _sends(op) else communicator.receiving
    for key in [key for key, lane in lanes.items() if lane.is_idle]:
        lanes.pop(key).drain()
    return lanes


def _prepare(
    communicator: Communicator, op: P2POp, peer: Any, timeout: timedelta
) -> Callable[[], int]:
    """What is left to do. A send is posted at once, so that messages keep their order."""
    guarded = partial(communicator.guarded, _activity(op, peer))
    if not _sends(op):
        return partial(guarded, _receive, communicator, op.tensor, peer, op.tag, timeout)
    transfers = guarded(_post, communicator, op.tensor, peer, op.tag)

    def finish() -> int:
        for transfer in transfers:
            transfer.wait(timeout)
        return int(peer)

    return partial(guarded, finish)


def _activity(op: P2POp, peer: int | None) -> str:
    return f"{op.op.__name__}({describe(op.tensor)}, peer={peer}, tag={op.tag})"


def _post(communicator: Communicator, tensor: Tensor, peer: int, tag: int) -> list[Transfer]:
    body, post = as_bytes(flat_input(tensor, HOST)), communicator.post
    if communicator.check is False:
        return [post.send(body, peer, tag)]
    body_tag = _BODY_TAGS + next(communicator.message_numbers) % MAX_TAG
    record = _HEADER.pack(body_tag, len(body), claimed(tensor).encode())
    header = torch.frombuffer(bytearray(record), dtype=torch.uint8)
    return [post.send(header, peer, _HEADER_TAGS + tag), post.send(body, peer, body_tag)]


def _receive(
    communicator: Communicator, tensor: Tensor, peer: int | None, tag: int, timeout: timedelta
) -> Any:
    post = communicator.post
    if communicator.check is not False:
        header = torch.empty(_HEADER.size, dtype=torch.uint8, device=HOST)
        peer = post.receive(header, peer, _HEADER_TAGS + tag).wait(timeout)
        tag, size, text = _HEADER.unpack(header.numpy().tobytes())
        if (sent := text.rstrip(b"\0").decode()) != claimed(tensor)[: len(text)]:
            post.receive(header.new_empty(size), peer, tag).wait(
                timeout
            )  # or the sender would wait
            raise MismatchError(
                f"Rank {peer} of the group sent {sent}, but rank {communicator.rank} expected "
                f"{describe(tensor)}. The message was dropped."
            )
    with flat_output(tensor, HOST) as flat:
        return post.receive(as_bytes(flat), peer, tag).wait(timeout)


def _on_gpu(ops: Sequence[P2POp], peers: list[int | None], as_batch: bool = True) -> Handle:
    def job() -> int | None:
        flats = [flat_input(op.tensor, op.tensor.device) for op in ops]
        functions = [
            torch_distributed.isend if _sends(op) else torch_distributed.irecv for op in ops
        ]
        arguments = [
            (as_bytes(flat), None, op.group, op.tag, peer)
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

    return on_side_stream(job, [], [op.tensor for op in ops], lane=peers[0])
