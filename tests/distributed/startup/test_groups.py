import inspect
import itertools
import json
import re

import pytest
import torch
import torch.distributed as torch_distributed

import inspan.distributed as dist
from inspan.distributed.startup import discovery
from tests.distributed import jobs
from tests.distributed.jobs import PREAMBLE

pytestmark = pytest.mark.slow

SUM_AND_GATHER = """
z = torch.tensor([1j * (dist.get_rank() + 1)])
dist.all_reduce(z)
dist.all_gather(parts := [z.clone(), z.clone()], z + dist.get_rank())
assert torch.cat(parts).tolist() == [3j, 1 + 3j]
"""


@pytest.fixture
def alone(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("INSPAN_DEVICES", "cpu")
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def test_signatures_are_torchs_and_other_names_are_its_own():
    for name in set(dist.__all__) & set(dir(torch_distributed)) - {"nn", "P2POp"}:
        ours, theirs = (
            inspect.signature(getattr(m, name)).parameters for m in (dist, torch_distributed)
        )
        named = [each for each in ours if each not in ("arguments", "options")]
        assert named[: len(theirs)] == list(theirs)[: len(named)], name
        assert "options" in ours or len(ours) >= len(theirs), name
    for name in set(dir(torch_distributed)) - {*dist.__all__}:
        assert name.startswith("_") or getattr(dist, name) is getattr(torch_distributed, name), name


@pytest.mark.usefixtures("alone")
class TestOneProcess:
    def test_it_starts_ends_and_starts_again(self):
        with pytest.raises(RuntimeError, match=r"init\(\) first"):
            dist.barrier()
        for start in dist.init, dist.init_process_group, lambda: dist.init("GLOO", timeout=5):
            start()
            assert repr(dist.init()) == "<World: rank 0 of 1, on cpu, over gloo>"
            dist.all_reduce(z := torch.tensor(2j), dist.ReduceOp.AVG)
            assert z == 2j
            with pytest.raises(dist.BackendError, match="already uses 'gloo'"):
                dist.init("mpi")
            dist.destroy_process_group()

    def test_it_adopts_torchs_group_and_outlives_it(self):
        for _ in range(2):
            torch_distributed.init_process_group(
                "gloo", store=dist.HashStore(), rank=0, world_size=1
            )
            assert dist.init().map(lambda item, device: -item, [1, 2]) == [-1, -2]
            torch_distributed.destroy_process_group()

    @pytest.mark.parametrize("name", ["xccl", "horovod"])
    def test_a_missing_back_end(self, name):
        listing = r"Found: .*gloo.*Not found:.*xccl: .*install its XPU build"
        with pytest.raises(dist.BackendError, match=re.compile(f"'{name}'.*{listing}", re.DOTALL)):
            dist.init(name)

    def test_bad_settings(self, monkeypatch):
        for options in {"timeout": 0}, {"timeout": "5"}, {"check": "no"}:
            with pytest.raises((TypeError, ValueError), match="Expected"):
                dist.init(**options)
        with pytest.raises(dist.BackendError, match="world_size is 4, but the job has 1"):
            dist.init_process_group("gloo", world_size=4)
        monkeypatch.setenv("INSPAN_CHECK", "maybe")
        with pytest.raises(ValueError, match="INSPAN_CHECK"):
            dist.init()
        assert not dist.is_initialized()


def test_intels_old_packages_are_noticed_and_not_imported(tmp_path, monkeypatch):
    (folder := tmp_path / "oneccl_bind_pt-2.8.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: oneccl_bind_pt\nVersion: 2.8.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert discovery.obsolete_packages() == ["oneccl_bind_pt"]


@pytest.mark.parametrize(
    "imports",
    list(
        itertools.permutations(
            ["import torch", "import inspan.distributed as dist", "from mpi4py import MPI"]
        )
    ),
    ids=lambda imports: ",".join(each.split()[1] for each in imports),
)
def test_ccl_with_the_imports_in_every_order(imports):
    program = f"""
{"; ".join(imports)}
print(dist.init("ccl", timeout=30)){SUM_AND_GATHER}"""
    assert jobs.output_of(["-c", program], 2, "mpiexec").count("over ccl") == 2


def test_importing_looks_for_no_back_end():
    program = PREAMBLE + "assert 'mpi4py' not in sys.modules and not torch.cuda.is_initialized()"
    assert jobs.run(["-c", program], 1) == [(0, "")]


@pytest.mark.parametrize(("launcher", "best"), [("spawn", "gloo"), ("mpiexec", "mpi")])
def test_the_best_back_end_also_serves_torchs_own_names(launcher, best):
    program = f"""{PREAMBLE}
dist.init_process_group()
print(dist.init()){SUM_AND_GATHER}
dist.all_gather_object(names := [0, 0], dist.get_rank())
assert names == [0, 1]
"""
    assert jobs.output_of(["-c", program], 2, launcher).count(f"over {best}") == 2


@pytest.mark.parametrize("launcher", ["spawn", "mpiexec"])
def test_starting_again_and_ending_with_work_in_flight(launcher):
    program = f"""{PREAMBLE}
rank = dist.init(timeout=20).rank
kept = dist.new_group()
time.sleep(1 - rank)
dist.destroy_process_group()
dist.init(timeout=20){SUM_AND_GATHER}
time.sleep(rank)
if rank:
    dist.recv(z, 0), dist.all_reduce(z)
    print("got", z.item())
else:
    dist.isend(z + 1, 1), dist.all_reduce(z, async_op=True)
"""
    assert "got (1+6j)" in jobs.output_of(["-c", program], 2, launcher)


def test_groups_that_only_torch_made_with_the_check_off(tmp_path):
    program = f"""{PREAMBLE}
rank = int(os.environ["RANK"])
torch.distributed.init_process_group("gloo", sys.argv[1], rank=rank, world_size=2)
{SUM_AND_GATHER}
z = torch.full((4,), 1j * rank)
(dist.recv if rank else dist.send)(z[::2], 1 - rank)
print(z.imag.tolist())
dist.destroy_process_group()
"""
    output = jobs.output_of(["-c", program, (tmp_path / "store").as_uri()], 2, INSPAN_CHECK=0)
    assert "[0.0, 1.0, 0.0, 1.0]" in output


def test_the_doctor_checks_the_job_that_it_runs_in():
    program = "from inspan.cli import app, checks; checks.CHECKS.clear(); app()"
    report = json.loads(jobs.output_of(["-c", program, "doctor", "--json"], 2, "mpiexec"))
    (check,) = report["checks"]
    assert (check["status"], check["devices"]) == ("ok", ["cpu", "cpu"])
    assert check["detail"].startswith("2 over mpi")
    assert [name for name, why in report["backends"].items() if why][-1] == "xccl"


def test_the_example_learns_the_same_on_any_ranks():
    def loss(size, launcher, *options):
        arguments = "examples/complex_training.py", "--steps", "12", *options
        return float(re.search(r"loss ([0-9.]+)", jobs.output_of(arguments, size, launcher))[1])

    alone = loss(1, "spawn")
    assert [loss(2, "mpiexec"), loss(3, "spawn", "--shard")] == pytest.approx([alone] * 2, abs=2e-3)
    assert alone < 1.3  # guessing gives ln 4
