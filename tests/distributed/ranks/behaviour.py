"""Collectives beyond the matrix: hard values, uneven parts, groups, order, and the world."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.distributed as torch_distributed

import inspan
import inspan.distributed as dist
from inspan.distributed.runtime.communicator import communicator_of
from inspan.distributed.team.serialization import Deserializer
from tests.distributed.jobs import not_over_nccl


def make(world, values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=world.device)


def comparing_calls(check):
    """Ranks compare their calls by default, but over NCCL only when they are told to."""

    @wraps(check)
    def run(world):
        with pytest.MonkeyPatch.context() as patch:
            if world.backend == "nccl":
                patch.setattr(world._communicator, "check", True)
            check(world)

    return run


def check_what_torch_gets_wrong(world):
    size = world.size
    dist.all_reduce((z := make(world, [1 + 10j] * 4)).real)
    assert z.tolist() == [size + 10j] * 4
    dist.all_reduce(z.conj().imag)
    assert z.tolist() == [size + 10j * size] * 4
    dist.reduce((z := make(world, [1 + 10j])).conj(), 0)
    assert z.item() == (1 + 10j) * (size if world.rank == 0 else 1)
    dist.all_reduce(one := make(world, 1, torch.bfloat16))
    assert one == size


def check_extreme_values(world):
    def reduced(values, dtype, op):
        dist.all_reduce(tensor := make(world, values, dtype), op)
        return tensor.tolist()

    last, ops = world.rank == world.size - 1, dist.ReduceOp
    assert reduced((1 << 63) + 5 if last else 1, torch.uint64, ops.MAX) == (1 << 63) + 5
    assert reduced((1 << 60) + 1, torch.int64, ops.SUM) == world.size * ((1 << 60) + 1)
    assert reduced(200, torch.uint8, ops.SUM) == 200 * world.size % 256
    assert reduced(60000, torch.float16, ops.AVG) == 60000
    for op in ops.MIN, ops.MAX:
        assert np.isnan(reduced([np.nan, 1] if last else [1, np.nan], None, op)[0])
    factor = torch_distributed._make_nccl_premul_sum(0.5)
    assert reduced(2 + 4j, None, factor) == world.size * (1 + 2j)


def check_uneven_parts(world):
    rank, ranks = world.rank, range(world.size)
    parts = [make(world, [9j] * r, torch.complex64) for r in ranks]
    dist.all_gather(parts, make(world, [1j * rank] * rank, torch.complex64))
    assert [part.tolist() for part in parts] == [[1j * r] * r for r in ranks]
    dist.reduce_scatter(output := torch.empty_like(parts[rank]), parts)
    assert output.tolist() == [1j * rank * world.size] * rank

    sent, expected = [rank + 2 * r for r in ranks], [r + 2 * rank for r in ranks]
    output = make(world, [[0, 0]] * sum(expected), torch.int16).view(-1, 2)
    input = make(world, [[rank, r] for r in ranks for _ in range(sent[r])], torch.int16).view(-1, 2)
    dist.all_to_all_single(output, input, expected, sent)
    assert output.tolist() == [[r, rank] for r in ranks for _ in range(expected[r])]


def check_large_tensors_and_outputs_that_hold_their_input(world):
    count, rank = 300_001, world.rank
    ramp = torch.arange(count, device=world.device)
    whole = ramp.new_zeros(world.size, count)
    whole[rank] = ramp + rank
    dist.all_gather_single(whole, whole[rank])
    dist.all_to_all_single(whole, whole)
    assert torch.equal(whole, (ramp + rank).expand_as(whole))
    dist.reduce_scatter_single(whole[0], whole, dist.ReduceOp.MAX)
    dist.all_reduce(whole[0])
    assert torch.equal(whole[0], world.size * (ramp + world.size - 1))


def check_a_contiguous_complex_sum_copies_nothing(world):
    z = torch.ones(1000, dtype=torch.complex64, device=world.device)
    communicator = communicator_of(None)
    transport = communicator.gpu_transports.get(world.device.type) or communicator.host()
    seen, original = [], transport.sum
    transport.sum = lambda flat: (seen.append(flat.data_ptr()), original(flat))
    dist.all_reduce(z)
    del transport.sum
    assert (seen == [z.data_ptr()]) == (z.is_cpu or not transport.on_host)
    assert (z == world.size).all()


def check_parameters_and_inference_tensors(world):
    dist.all_reduce(parameter := torch.nn.Parameter(make(world, [[1.0, 2.0]] * 2).T))
    assert (parameter.tolist(), parameter.grad_fn) == (
        [[world.size] * 2, [2 * world.size] * 2],
        None,
    )
    with torch.inference_mode():
        dist.all_reduce((tensor := make(world, [1, 1, 1]))[::2], async_op=True).wait()
    assert tensor.tolist() == [world.size, 1, world.size]


def check_calls_in_flight_keep_their_order_among_torchs(world):
    tensors = [make(world, [float(turn)] * (turn + 1)) for turn in range(12)]
    works = []
    for tensor in tensors:
        works.append(dist.all_reduce(tensor, async_op=True))
        time.sleep(0.002 * world.rank)
        torch_distributed.all_reduce(theirs := make(world, [1.0]))
        assert theirs == world.size
    dist.all_reduce(tensors[-1])
    assert works[3].get_future().then(lambda done: done.value()[0].sum()).wait() == 12 * world.size
    assert all(work.wait() and work.is_success() for work in works)
    assert [t[0].item() / world.size for t in tensors] == [*range(11), 11 * world.size]
    assert isinstance(works[0], dist.Work)


@not_over_nccl("a group's first call blocks until all its ranks have made it")
def check_first_calls_on_two_groups_in_either_order(world):
    for make_group in dist.new_group, torch_distributed.new_group:
        groups, tensor = [make_group(), make_group()], make(world, [[1], [2]])
        order = [0, 1][:: 1 if world.rank else -1]
        works = [dist.all_reduce(tensor[i], group=groups[i], async_op=True) for i in order]
        assert all(work.wait(20.0) for work in works)
        assert tensor.tolist() == [[world.size], [2 * world.size]]
        for group in groups:
            dist.destroy_process_group(group)
    with pytest.raises(ValueError, match="destroyed"):
        dist.barrier(group)


def check_a_callback_may_wait_for_a_further_call(world):
    def further(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()

    time.sleep(0.05 * world.rank)
    (tensor,) = dist.all_reduce(make(world, 1), async_op=True).get_future().then(further).wait()
    assert tensor == world.size**2


@not_over_nccl("NCCL's timeout counts from the call, and not from the wait")
def check_a_receive_may_be_posted_long_before(world):
    group, box = dist.new_group(timeout=2), make(world, [world.rank])
    if world.rank == 1:
        work = dist.irecv(box, 0, group)
        time.sleep(2.5)
        assert work.wait()
        assert box == 0
    elif world.rank == 0 < world.size - 1:
        time.sleep(2.3)
        dist.send(box[0], 1, group)


@not_over_nccl("over NCCL, a mismatch is raised by the call itself")
def check_an_error_that_nobody_waits_for_is_told(world):
    if world.size > 1:
        dist.all_reduce(make(world, [1] * (world.rank + 1)), async_op=True)
        with pytest.warns(UserWarning, match="nobody waited for.*do not match"):
            dist.barrier()


@not_over_nccl("NCCL may deadlock if ranks order a message and a collective differently")
def check_a_call_in_flight_blocks_nobody(world):
    if world.size > 1:
        note, tensor = make(world, [7]), make(world, [1])
        if world.rank == 1:
            dist.recv(note, 0)
        work = dist.all_reduce(tensor, async_op=True)
        if world.rank == 0:
            assert not work.is_completed()
            dist.send(note, 1)
        assert work.wait()
        assert tensor == world.size


@not_over_nccl("NCCL ignores tags")
def check_messages_keep_their_order_and_tags(world):
    if world.rank == 0 < world.size - 1:
        sends = [dist.isend(make(world, [turn]), 1, tag=turn % 2) for turn in range(20)]
        assert all(work.wait() for work in sends)
    elif world.rank == 1:
        boxes = make(world, [[-1]] * 20)
        turns = [*range(1, 20, 2), *range(0, 20, 2)]
        assert all(work.wait() for work in [dist.irecv(boxes[t], 0, tag=t % 2) for t in turns])
        assert boxes.flatten().tolist() == list(range(20))


def check_subgroups(world):
    members = sorted({0, world.size - 1})
    for group in dist.new_group(members), torch_distributed.new_group(members):
        tensor = make(world, [1j * world.rank, 5])[::2]
        if world.rank not in members:
            with pytest.warns(UserWarning, match="not in that group"):
                assert dist.all_reduce(tensor, group=group) is None
            continue
        dist.broadcast(tensor, members[-1], group)
        dist.reduce(tensor, group=group, group_dst=0)
        assert tensor == 1j * members[-1] * (len(members) if world.rank == 0 else 1)
        if len(members) > 1 and world.rank == 0:
            source = members[-1] if world.backend == "nccl" else None  # NCCL needs to be told
            assert dist.recv(tensor, source, group) == members[-1]
        elif len(members) > 1:
            dist.send(tensor, 0, group)
        dist.barrier(group)
        dist.destroy_process_group(group)


@comparing_calls
def check_mismatches(world):
    if world.size == 1:
        return
    odd, zeros = world.rank == world.size - 1, lambda *shape: make(world, 0.0).new_zeros(shape)
    one, ops, parts = zeros(4), dist.ReduceOp, [zeros(2) for _ in range(world.size)]
    for usual, other, shown in [
        (lambda: dist.all_reduce(one), lambda: dist.all_reduce(one.int()), r"int32\[4\]"),
        (lambda: dist.all_reduce(one), lambda: dist.all_reduce(zeros(5)), r"float32\[5\]"),
        (lambda: dist.all_reduce(one), lambda: dist.all_reduce(zeros(2, 2)), r"\[2, 2\]"),
        (lambda: dist.all_reduce(one), lambda: dist.all_reduce(one, ops.MAX), "op=max"),
        (lambda: dist.all_reduce(one), dist.barrier, r"barrier\(\)"),
        (lambda: dist.all_reduce(one), lambda: dist.all_reduce([1]), "refused: Expected a tensor"),
        (
            lambda: dist.broadcast(one, 0),
            lambda: dist.broadcast(one, 1, async_op=True).wait(),
            "src=1",
        ),
        (
            lambda: dist.all_to_all(parts, parts),
            lambda: dist.all_to_all([one, *parts[1:]], parts),
            r"expecting \[\[4\]",
        ),
    ]:
        with pytest.raises(
            dist.MismatchError, match=rf"ranks? 0.*\n  rank {world.size - 1}: .*{shown}"
        ):
            (other if odd else usual)()
    dist.all_reduce(one.add_(1))
    assert (one == world.size).all()


@not_over_nccl("messages over NCCL are not compared")
def check_a_mismatched_message(world):
    one = make(world, [0.0] * 4)
    if world.rank == 0 < world.size - 1:
        dist.send(make(world, [0.0] * 5), 1)
    elif world.rank == 1:
        with pytest.raises(dist.MismatchError, match=r"sent float32\[5\].*expected float32\[4\]"):
            dist.recv(one, 0)
    dist.all_reduce(one.add_(1))
    assert (one == world.size).all()


@comparing_calls
def check_a_call_that_one_rank_cannot_make_leaves_none_a_step_behind(world):
    if world.size == 1:
        return
    size, functional = world.size, dist.nn.functional
    one, large = make(world, [0.0] * size), make(world, 0.0).new_zeros(size * 150_000)
    parts = list(one.split(1))
    for call, sound, unsound in [
        (lambda output: world.all_to_all(output, large), large, large.int()),
        (lambda output: world.all_to_all(output, large), large, one[:1].expand(len(large))),
        (lambda output: world.all_to_all(output, one), one, parts),
        (lambda output: world.all_to_all(output, one), one, large),
        (lambda items: world.map(lambda item, _: item, items), [1], (1 // n for n in [0])),
        (lambda op: functional.all_reduce(one, op), "sum", "mean"),
        (lambda tensor: functional.all_reduce(tensor, "max"), one, None),
        (lambda tensor: functional.broadcast(tensor, 0), one, None),
        (functional.all_gather, one, None),
        (lambda inputs: functional.reduce_scatter(one[:1], inputs), parts, []),
        (lambda inputs: functional.all_to_all(parts, inputs, group=None), parts, []),
        (lambda input: functional.all_to_all_single(one, input), one, None),
    ]:
        with pytest.raises(dist.MismatchError, match=rf"rank {size - 1}: \w+, refused: "):
            call(unsound if world.rank == size - 1 else sound)
        call(sound)


def check_bad_arguments(world):
    z, ops, size = make(world, [1j, 2j]), dist.ReduceOp, world.size
    for misuse, reason in [
        (lambda: dist.all_reduce(z, ops.MAX), "no order"),
        (lambda: dist.all_reduce(z, ops.BOR), "bits of integers"),
        (lambda: dist.all_reduce(make(world, 1), ops.AVG), "average does not fit"),
        (lambda: dist.all_reduce(z, 0.5), "Expected a ReduceOp"),
        (lambda: dist.all_reduce(z.expand(2, 2)), "share memory"),
        (lambda: dist.all_reduce(z.repeat(2).unfold(0, 2, 1)), "share memory"),
        (lambda: dist.all_reduce(z.to("meta")), "data of its own"),
        (lambda: dist.broadcast(z, size), "one of the ranks"),
        (lambda: dist.broadcast(z), "one of src and group_src"),
        (lambda: dist.all_gather([z] * (size + 1), z), f"to have {size} tensors"),
        (lambda: dist.all_gather([z.repeat(3, 1)] * size, z.repeat(3, 1).T), r"to be .*\[2, 3\]"),
        (lambda: dist.all_gather([z.real] * size, z), "one dtype"),
        (lambda: dist.all_gather_single(z.repeat(size + 1), z), f"{2 * size} elements"),
        (lambda: dist.all_to_all_single(z, z, [3] * size, [3] * size), "add up to the 2 rows"),
        (lambda: dist.send(z, 0, tag=-1), "Expected a tag"),
    ]:
        with pytest.raises((TypeError, ValueError), match=reason):
            misuse()


class Pair(NamedTuple):
    rank: int
    rest: object


def check_the_world_is_a_team(world):
    def attend(group):
        group.all_reduce(total := make(world, 1j))
        group.all_to_all(
            ranks := make(world, [0] * group.size), make(world, [group.rank] * group.size)
        )
        return Pair(group.rank, {"total": total.conj(), (1, 2): [np.arange(2), ranks, b"x", None]})

    assert isinstance(world, inspan.Team)
    assert dist.init() is world
    for rank, pair in enumerate(world.run(attend)):
        array, ranks, *others = pair.rest[1, 2]
        assert (pair.rank, pair.rest["total"].item()) == (rank, -1j * world.size)
        assert (array.tolist(), ranks.tolist(), others) == (
            [0, 1],
            [*range(world.size)],
            [b"x", None],
        )
    for _ in range(2):
        assert world.map(lambda item, device: (item**2, device == world.device), range(9)) == [
            (item**2, True) for item in range(9)
        ]


def check_large_results_are_shared(world):
    def attend(group):
        tensor = torch.arange(100_000 + group.rank, device=group.device)
        return [
            tensor.view(1, -1) * 1j,
            tensor[::2].numpy(force=True),
            slice(1, None),
            bytes(10**6),
        ]

    for rank, (tensor, array, part, text) in enumerate(world.run(attend)):
        expected = torch.arange(100_000 + rank, device=world.device)
        assert torch.equal(tensor, expected[None] * 1j)
        assert (array.tolist(), part, text) == (
            expected[::2].tolist(),
            slice(1, None),
            bytes(10**6),
        )


def check_a_large_all_to_all_in_place_or_not(world):
    def parts(rank):
        return (
            torch.arange(world.size * 150_001, device=world.device).view(world.size, -1) + 1j * rank
        )

    expected = torch.stack([parts(rank)[world.rank] for rank in range(world.size)])
    for in_place in True, False, world.rank == 0:
        sent = parts(world.rank)
        world.all_to_all(received := sent if in_place else sent.T.clone().T.conj(), sent)
        assert torch.equal(received, expected)


@not_over_nccl("a first receive blocks until its sender has connected")
def check_unchecked_calls_may_be_in_flight_across_a_run(world):
    if world.size > 1:
        world._communicator.check, note = False, make(world, [world.rank])
        time.sleep(0.1 * world.rank)
        works = [dist.all_reduce(make(world, [1]), async_op=True) for _ in range(2)]
        works += [dist.irecv(note, 0)] if world.rank == 1 else []
        time.sleep(0.1 * world.rank)
        world.run(lambda group: time.sleep(0.4) if group.rank else dist.send(note, 1))
        assert all(work.wait() for work in works)
        assert note == world.rank * (world.rank != 1)
        world._communicator.check = None


def check_a_rank_with_no_room_for_results_fails_all(world):
    def refuse(deserializer, device):
        raise MemoryError("no room")

    if world.size > 1:
        with pytest.MonkeyPatch.context() as patch:
            if world.rank == 1:
                patch.setattr(Deserializer, "allocate_buffers", refuse)
            with pytest.raises((MemoryError, RuntimeError), match="no room"):
                world.run(lambda group: bytes(10**6))
        assert world.run(lambda group: 1) == [1] * world.size


def check_a_second_thread_is_refused(world):
    with ThreadPoolExecutor(1) as thread:
        errors = world.run(lambda _: str(thread.submit(world.run, print).exception()))
    assert all("Another thread" in error for error in errors)


def check_one_ranks_error_reaches_all(world):
    def attend(group):
        if group.rank == 0:
            raise KeyError("the cause")
        group.all_reduce(make(world, 1))

    for check in False, None:  # without checks too, or the others would wait for ever
        world._communicator.check = check
        with pytest.raises((KeyError, RuntimeError), match="the cause"):
            world.run(attend)
    with pytest.raises((ZeroDivisionError, RuntimeError), match="by zero"):
        world.map(lambda item, device: 1 / item, [1, 0, 2])
    with pytest.raises(TypeError, match="but got a set"):
        world.run(lambda group: {1})
    assert world.run(lambda group: make(world, [1, 5]).max(0))[-1].indices == 1
    assert world.run(lambda group: group.rank) == list(range(world.size))
