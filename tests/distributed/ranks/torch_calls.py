"""Torch's own functions on the back end "inspan"."""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as td
import torch.distributed._functional_collectives as functional
import torch.distributed.tensor  # which defines some of the operators
from torch.distributed import ReduceOp

import inspan.distributed as dist
from inspan.distributed.backend.work import BackendWork
from inspan.distributed.runtime.communicator import communicator_of
from inspan.distributed.transports.builtin import GpuTransport
from tests.distributed import jobs
from tests.distributed.ranks import matrix
from tests.distributed.ranks.behaviour import make

STARTS_THROUGH_TORCH = True
OPERATORS = torch.ops._c10d_functional


class TorchsCase(matrix.Case):
    def ops(self):
        """Torch's wrappers refuse a complex product before any back end sees it."""
        return [op for op in super().ops() if not (op == "PRODUCT" and self.dtype.is_complex)]


def through_torch(check):
    views = [view for view in matrix.VIEWS if "conj" not in view]  # which they refuse too
    return mock.patch.multiple(matrix, dist=td, Case=TorchsCase, VIEWS=views)(check)


globals().update({name: through_torch(getattr(matrix, name)) for name in jobs.checks_of(matrix)})


def own(world, rank=None):
    """A strided complex tensor with two rows for each rank."""
    rank = world.rank if rank is None else rank
    return (torch.arange(4 * world.size, device=world.device) * (1 + rank * 1j))[::2]


def everyones(world):
    return torch.stack([own(world, rank) for rank in range(world.size)])


def check_conjugates_where_torch_lets_them_through(world):
    parts = [torch.empty_like(own(world)).conj() for _ in range(world.size)]
    td.gather(own(world).conj(), parts if world.rank == 0 else None)
    assert world.rank or torch.stack(parts).equal(everyones(world).conj())
    td.reduce_scatter_tensor(output := torch.empty_like(own(world)[:2]), own(world).conj())
    assert output.equal(everyones(world).sum(0).conj()[2 * world.rank :][:2])


def functional_cases(world):
    """For each operator: its arguments before the group's name, its output, and its result."""
    rank, size, rows = world.rank, world.size, everyones(world)
    total, mine = rows.sum(0), slice(2 * rank, 2 * rank + 2)
    gathered, scattered = rows.flatten(), total[mine]
    twos, exchanged = [2] * size, rows[:, mine].flatten()
    return {
        "all_reduce": ((own(world), "sum"), None, total),
        "all_reduce_": ((own(world), "sum"), None, total),
        "all_reduce_coalesced": (([own(world)], "sum"), None, total),
        "all_reduce_coalesced_": (([own(world)], "sum"), None, total),
        "broadcast": ((own(world), size - 1), None, rows[-1]),
        "broadcast_": ((own(world), size - 1), None, rows[-1]),
        "all_gather_into_tensor": ((own(world), size), None, gathered),
        "all_gather_into_tensor_out": ((own(world), size), torch.empty_like(gathered), gathered),
        "all_gather_into_tensor_coalesced": (([own(world)], size), None, gathered),
        "reduce_scatter_tensor": ((own(world), "sum", size), None, scattered),
        "reduce_scatter_tensor_out": ((own(world), "sum", size), scattered * 0, scattered),
        "reduce_scatter_tensor_coalesced": (([own(world)], "sum", size), None, scattered),
        "all_to_all_single": ((own(world), twos, twos), None, exchanged),
    }


def check_every_functional_collective_is_right_and_reaches_ours(world):
    names = torch._C._dispatch_get_all_op_names()
    known = {name.split("::")[1] for name in names if name.startswith("_c10d_functional::")}
    others = {"wait_tensor", "_wrap_tensor_autograd", "isend", "irecv", "batch_p2p_ops"}
    assert known - others == set(functional_cases(world))
    communicator = communicator_of(None)
    for name, (arguments, out, expected) in functional_cases(world).items():
        begun, options = communicator._begun, {} if out is None else {"out": out}
        result = getattr(OPERATORS, name)(*arguments, td.group.WORLD.group_name, **options)
        result = OPERATORS.wait_tensor(result[0] if isinstance(result, list) else result)
        assert (result.tolist(), communicator._begun) == (expected.tolist(), begun + 1), name
    begun, square = communicator._begun, own(world).contiguous().view(world.size, 2)
    column = torch.ops._dtensor.shard_dim_alltoall(square.conj(), 1, 0, td.group.WORLD.group_name)
    assert column.flatten().equal(everyones(world).conj()[:, 2 * world.rank :][:, :2].flatten())
    assert communicator._begun == begun + 1


def check_other_groups_keep_torchs_functional_kernels(world):
    group, out = td.new_group(backend="gloo"), torch.empty(world.size)
    OPERATORS.all_gather_into_tensor_out(torch.ones(1), world.size, group.group_name, out=out)
    assert OPERATORS.wait_tensor(out).tolist() == [1] * world.size
    assert communicator_of(group)._begun == 0


def check_functional_messages(world):
    if hasattr(OPERATORS, "batch_p2p_ops"):
        peers = [(world.rank + step) % world.size for step in (1, -1)]
        tensors, name = [own(world), own(world) * 0], td.group.WORLD.group_name
        results = OPERATORS.batch_p2p_ops(["isend", "irecv"], peers, [0, 0], tensors, name)
        assert [*map(OPERATORS.wait_tensor, results)][1].equal(own(world, peers[1]))


def check_a_functional_result_is_waited_for(world):
    td.all_reduce(total := functional.all_reduce(make(world, [1.0]), "sum", td.group.WORLD))
    assert total.tolist() == [world.size**2]


def check_collectives_in_a_compiled_function(world):
    def doubled_sum(x):
        td.all_reduce(y := 2 * x)
        return y + 1

    compiled = torch.compile(doubled_sum, backend="aot_eager", fullgraph=True)
    assert compiled(make(world, [1.0])).tolist() == [2 * world.size + 1]


def check_coalesced_calls(world):
    warnings.simplefilter("ignore", FutureWarning)
    rows, tensors = everyones(world), [own(world), own(world)[:1].clone()]
    parts = [[torch.empty_like(each) for each in tensors] for _ in rows]
    td.all_gather_coalesced(parts, tensors)
    assert [[each.tolist() for each in part] for part in parts] == [
        [row.tolist(), row[:1].tolist()] for row in rows
    ]
    td.all_reduce_coalesced(tensors, async_op=True).wait()
    assert tensors[0].equal(rows.sum(0))
    sums, copy, box = [own(world), own(world)], own(world), own(world)
    after, before = ((world.rank + step) % world.size for step in (1, -1))
    with td._coalescing_manager(device=world.device, async_ops=True) as manager:
        td.broadcast(copy, 0, async_op=True)
        td.isend(own(world), after), td.irecv(box, before)
        td.all_reduce(sums[0]), td.all_reduce(sums[1])
    manager.wait()
    assert torch.stack([*sums, copy, box]).equal(
        torch.stack([rows.sum(0), rows.sum(0), rows[0], rows[before]])
    )


def check_the_short_forms_of_a_groups_methods(world):
    group, ranks = td.group.WORLD, range(world.size)
    group.allreduce(largest := make(world, [world.rank]), ReduceOp.MAX).wait()
    group.allreduce([count := make(world, [1])]).wait()
    group.broadcast(last := make(world, [world.rank]), ranks[-1]).wait()
    group.reduce(least := make(world, [world.rank + 5]), ranks[-1], ReduceOp.MIN).wait()
    group.allgather(parts := [make(world, [9]) for _ in ranks], make(world, [world.rank])).wait()
    group.barrier().wait()
    assert torch.cat([largest, count, last, *parts]).tolist() == [
        *(ranks[-1], world.size, ranks[-1]),
        *ranks,
    ]
    assert least == (5 if world.rank == ranks[-1] else world.rank + 5)


def check_objects(world):
    td.all_gather_object(found := [None] * world.size, {"rank": world.rank})
    td.broadcast_object_list(box := [world.rank or "first"])
    assert (found, box) == ([{"rank": rank} for rank in range(world.size)], ["first"])


def check_what_torch_allows_is_allowed(world):
    td.all_reduce(mean := make(world, [127, -world.rank], torch.int8), ReduceOp.AVG)
    assert mean.tolist() == [127, int(-(world.size - 1) / 2)]
    with torch.inference_mode():
        frozen = make(world, [1.0, 1.0])
    td.all_reduce(frozen[::2])
    assert frozen.tolist() == [world.size, 1]
    saved = make(world, [1.0, 1.0]).requires_grad_().exp()
    td.all_reduce(saved[::2], ReduceOp.AVG)
    saved.sum().backward()  # which a new version of `saved` would stop
    td.all_reduce(torch.empty(3, device="meta"))
    td.all_reduce(sparse := torch.eye(2).to_sparse())
    assert sparse.to_dense().equal(world.size * torch.eye(2))


def check_works_and_futures(world):
    work = td.all_reduce(tensor := own(world), async_op=True)
    total = work.get_future().then(lambda done: done.value()[0].sum()).wait()
    assert work.wait(timedelta(seconds=20))
    assert work.is_success()
    assert tensor.equal(everyones(world).sum(0))
    assert total == torch.view_as_real(tensor).sum() == work.result()[0].sum()


def check_a_receive_from_any_rank(world):
    if world.rank == 0:
        assert td.recv(box := torch.zeros(2)) == world.size - 1
        assert box.tolist() == [0, 2]
    elif world.rank == world.size - 1:
        td.send(torch.arange(4.0)[::2], 0)


def group_on_gpus(world):
    """A new group, its communicator, and `world` with the device that it takes for a GPU.

    Without NCCL, Gloo stands in for it, and the host for a GPU.
    """
    communicator = communicator_of(group := td.new_group())
    if world.backend != "nccl":
        communicator.gpu_transports["cpu"] = GpuTransport(communicator.group(), "nccl", "cpu")
        world = SimpleNamespace(rank=world.rank, size=world.size, device=torch.device("cpu"))
    return group, communicator, world


def check_a_plain_sum_on_gpus_is_torchs_own_but_is_compared(world):
    group, communicator, world = group_on_gpus(world)
    ones = torch.ones(4, device=world.device)
    for is_async in True, False:
        mine = ones.repeat(2)[::2] if world.rank else ones.clone()  # Views take the long way.
        if work := td.all_reduce(mine, group=group, async_op=is_async):
            assert isinstance(work, BackendWork) == bool(world.rank)
            assert work.get_future().wait()[0].tolist() == [world.size] * 4
        assert mine.tolist() == [world.size] * 4
    with pytest.raises(dist.MismatchError, match=r"float32\[3\]"):
        td.all_reduce(ones[: 3 + bool(world.rank)], group=group)
    assert (ones.tolist(), communicator._begun) == ([1] * 4, 3)
    td.destroy_process_group(group)


def check_a_batch_of_gpu_messages_starts_as_one(world):
    """Torch would start them one by one, which over NCCL waits for ever."""
    group, _, world = group_on_gpus(world)
    after, before = ((world.rank + step) % world.size for step in (1, -1))
    sent, box = own(world).repeat(1 << 18), own(world).repeat(1 << 18)
    ops = [td.P2POp(td.isend, sent, after, group), td.P2POp(td.irecv, box, before, group)]
    torchs = td.batch_isend_irecv
    with mock.patch.object(td, "batch_isend_irecv", side_effect=torchs) as on_the_carrier:
        assert all(work.wait() for work in torchs(ops))
    assert [len(call.args[0]) for call in on_the_carrier.call_args_list] == [2]
    assert box.equal(own(world, before).repeat(1 << 18))
    td.destroy_process_group(group)


def check_a_message_in_a_block_that_never_ended_is_an_error(world):
    group = td.new_group()
    with pytest.raises(KeyError), td._coalescing_manager(group, world.device):
        raise KeyError
    with pytest.raises(RuntimeError, match="has not started"):
        td.send(own(world), (world.rank + 1) % world.size, group)


def check_a_timeout_that_is_set_later_holds(world):
    if world.backend == "mpi":  # where a failed group ends the job with an error
        return
    group = td.new_group()
    td.barrier(group)
    td.distributed_c10d._set_pg_timeout(timedelta(seconds=0.3), group)
    if world.rank == 0:
        work = td.all_reduce(torch.ones(1), group=group, async_op=True)
        with pytest.raises(RuntimeError, match="not complete after"):
            work.wait(timedelta(milliseconds=1))
        with pytest.raises(dist.CommunicationError, match=r"timeout of 0\.3 s"):
            work.wait()


def check_mismatches_raise_on_all_ranks(world):
    warnings.simplefilter("ignore", FutureWarning)
    odd, one, name = world.rank == world.size - 1, make(world, [1.0] * 4), td.group.WORLD.group_name

    def gather_out(input):
        out = input.new_empty(world.size * len(input))
        OPERATORS.wait_tensor(
            OPERATORS.all_gather_into_tensor_out(input, world.size, name, out=out)
        )

    for call, usual, other in [
        (td.all_reduce, one, one.int()),
        (td.all_reduce, one, one[:3]),
        (td.all_reduce, one, one.cpu().to_sparse()),
        (td.all_reduce, one, one[:1].expand(4)),
        (lambda op: td.all_reduce(one, op, async_op=True).wait(), ReduceOp.SUM, ReduceOp.MAX),
        (lambda root: td.broadcast(one, root), 0, 1),
        (lambda call: call(), td.barrier, lambda: td.all_reduce(one)),
        (td.all_reduce_coalesced, [one], [one, one.clone()]),
        (lambda x: functional.all_reduce(x, "sum", td.group.WORLD).tolist(), one, one.double()),
        (gather_out, one, one[:2]),
    ]:
        with pytest.raises(dist.MismatchError, match=f"\n  rank {world.size - 1}: "):
            call(other if odd else usual)
    td.all_reduce(one)
    assert one.tolist() == [world.size] * 4


def check_subgroups_and_their_end(world):
    members, before = sorted({0, world.size - 1}), len(td.distributed_c10d._world.pg_map)
    for new_group, destroy in (
        (td.new_group, td.destroy_process_group),
        (dist.new_group, dist.destroy_process_group),
    ):
        group = new_group(members)
        if world.rank in members:
            assert (td.get_backend(group), td.get_process_group_ranks(group)) == ("inspan", members)
            assert communicator_of(group).backend == world.backend
            td.broadcast(tensor := own(world), members[-1], group)
            assert tensor.equal(own(world, members[-1]))
            destroy(group)
    assert len(td.distributed_c10d._world.pg_map) == before


def check_torchs_call_pairs_with_inspans(world):
    (td if world.rank else dist).all_reduce(tensor := make(world, [1.0, 1.0])[::2])
    assert tensor == world.size


def check_threads_that_share_a_group_take_turns(world):
    def sums(_):
        for _ in range(50):
            td.all_reduce(tensor := torch.ones(1000))
            assert (tensor == world.size).all()
            time.sleep(0)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(sums, range(2)))
