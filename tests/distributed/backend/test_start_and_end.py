"""Programs that name the back end "inspan", and import only torch."""

import re

import pytest

from tests.distributed import jobs

pytestmark = pytest.mark.slow

TORCH = "import os, sys, torch, torch.distributed as td\n"
SUM_A_COLUMN = """
table = torch.arange(4).view(2, 2)
td.all_reduce(table[:, 0])
assert table.tolist() == [[0, 1], [2 * td.get_world_size(), 3]]
from inspan.distributed.runtime.communicator import communicator_of
print(f"<{td.get_backend()} over {communicator_of(None).host().name}>", flush=True)
"""


def shown(program, size=2, launcher="spawn", **variables):
    return re.findall("<(.*?)>", jobs.output_of(["-c", program], size, launcher, **variables))


@pytest.mark.parametrize(
    ("launcher", "name", "variables", "transport"),
    [
        ("torchrun", "inspan", {}, "shared memory"),
        ("mpiexec", "inspan", {}, "mpi"),
        ("mpiexec", "inspan", {"INSPAN_TRANSPORT": "gloo", "INSPAN_NO_SHARED_MEMORY": 1}, "gloo"),
        ("mpiexec", "ccl", {}, "ccl"),
    ],
)
def test_it_starts_ends_and_starts_again(launcher, name, variables, transport):
    once = f"td.init_process_group({name!r}){SUM_A_COLUMN}"
    # Unless rank 0 keeps torch's store, another rank may join it just before it closes.
    end = "kept = td.distributed_c10d._get_default_store()\ntd.destroy_process_group()\n"
    program = f"{TORCH}{once}{end}{once}"
    assert shown(program, 2, launcher, **variables) == [f"{name} over {transport}"] * 4


def test_with_no_launcher_and_no_loading_of_entry_points():
    program = f"{TORCH}del os.environ['RANK'], os.environ['WORLD_SIZE']\n"
    program += "assert not td.is_backend_available('inspan')\nimport inspan.distributed\n"
    program += f"td.init_process_group('inspan'){SUM_A_COLUMN}"
    assert shown(program, 1, TORCH_DEVICE_BACKEND_AUTOLOAD=0) == ["inspan over shared memory"]


def test_a_group_of_it_in_a_job_of_gloo_that_names_its_own_ranks(tmp_path):
    program = f"""{TORCH}
rank = 1 - int(os.environ["RANK"])
for name in "inspan", "gloo":
    td.init_process_group(name, {(tmp_path / "store").as_uri()!r} + name, rank=rank, world_size=2)
    group, table = td.new_group(backend="inspan"), torch.ones(2, 2)
    td.all_reduce(table[:, 0], group=group)
    print(f"<{{table.tolist()}}>")
    td.destroy_process_group()
"""
    assert shown(program) == ["[[2.0, 1.0], [2.0, 1.0]]"] * 4


def test_a_broken_inspan_leaves_torch_as_it_is(tmp_path):
    (tmp_path / "inspan.py").write_text("raise SystemError('broken')")
    program = f"""import sys; sys.path.insert(0, {str(tmp_path)!r})
{TORCH}
assert td.is_backend_available("inspan") and not td.is_backend_available("ccl")
td.init_process_group("cpu:gloo")
assert td.group.WORLD.name() == "gloo"
td.destroy_process_group()
print("<torch works>", flush=True)
td.init_process_group("inspan")
"""
    ((status, output),) = jobs.run(["-c", program], 1)
    assert status == 1
    assert re.search("<torch works>(.|\n)*SystemError: broken", output), output


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"INSPAN_TRANSPORT": "pigeon"}, "'pigeon' is unknown"),
        ({"INSPAN_TRANSPORT": "mpi"}, "'mpi' cannot serve this job"),
    ],
)
def test_a_transport_that_cannot_serve_is_named(variables, cause):
    for status, output in jobs.run(
        ["-c", f"{TORCH}td.init_process_group('inspan')"], 2, **variables
    ):
        assert status == 1
        assert re.search(f"BackendError: .*{cause}", output), output


@pytest.mark.parametrize("fault", ["os.kill(os.getpid(), 9)", "raise KeyError", "sys.exit()"])
def test_a_rank_that_fails_under_ddp_is_an_error_on_the_other(fault):
    program = f"""{TORCH}
td.init_process_group("inspan")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
for step in range(5):
    loss = model(torch.ones(2)).sum()
    if step == 3 and td.get_rank() == 1:
        {fault}
    loss.backward()
"""
    (status, output), _ = jobs.run(["-c", program], 2, seconds=60)
    assert status == 1, output
    assert re.search("CommunicationError: all_reduce.*may have died", output), output


def test_a_failed_calls_thread_ends_before_the_interpreter():
    """It would abort the process if it were still inside torch's future by then."""
    program = f"""{TORCH}import time
import inspan.distributed as dist
td.init_process_group("inspan")
td.barrier()
if td.get_rank() == 1:
    time.sleep(0.3)
    os.kill(os.getpid(), 9)
work = dist.all_reduce(torch.ones(2), async_op=True)
work.get_future().add_done_callback(lambda _: time.sleep(0.4) or print("called back", flush=True))
work.wait()
"""
    (status, output), _ = jobs.run(["-c", program], 2, seconds=60)
    assert (status, "called back" in output) == (1, True), output


def test_only_this_back_end_starts_without_a_rank_and_never_beside_a_size():
    program = f"""{TORCH}import pytest
del os.environ["RANK"]
for name, size in ("inspan", "2"), ("gloo", "1"):
    os.environ["WORLD_SIZE"] = "1"
    td.init_process_group("inspan"), td.get_backend(), td.destroy_process_group()
    os.environ["WORLD_SIZE"] = size
    with pytest.raises(ValueError, match="RANK expected"):
        td.init_process_group(name)
"""
    jobs.output_of(["-c", program], 1)


def test_a_store_that_holds_an_earlier_attempt_and_other_groups(tmp_path):
    program = f"""{TORCH}from datetime import timedelta
rank, store = int(os.environ["RANK"]), td.FileStore({str(tmp_path / "store")!r}, -1)
def start(seconds):
    store.set_timeout(timedelta(seconds=seconds))
    td.init_process_group("inspan", store=store, rank=rank, world_size=3)
if rank == 0:
    try:
        start(0.2)
    except RuntimeError:
        td.distributed_c10d._world.group_count = 0
        store.set("failed", "")
store.wait(["failed"])
os.environ["TORCHELASTIC_RESTART_COUNT"] = "1"
for members in [0, 1], [0, 2]:
    start(30)
    group = td.new_group(members, timedelta(seconds=30))
    if rank in members:
        td.all_reduce(total := torch.tensor(rank), group=group)
        print(f"<{{total}}>")
    td.barrier(), td.destroy_process_group()
"""
    assert sorted(shown(program, 3)) == ["1", "1", "2", "2"]


def test_a_receive_that_is_pending_at_the_end():
    program = f"""{TORCH}import time
td.init_process_group("inspan")
work = td.irecv(torch.ones(1), 1) if td.get_rank() == 0 else None
td.barrier()
if td.get_rank() == 1:
    time.sleep(1), os._exit(0)
td.destroy_process_group()
import builtins, functools
# This runs while the interpreter is being finalized, and the peer ends meanwhile.
builtins.slow = type("Slow", (), {{"__del__": staticmethod(functools.partial(time.sleep, 3))}})()
"""
    jobs.output_of(["-c", program], 2)
