"""Ranks that die or never come. The bounds on time only tell an error from a long wait."""

import re

import psutil
import pytest

from tests.distributed import jobs
from tests.distributed.jobs import PREAMBLE

pytestmark = pytest.mark.slow

SURVIVE = """
start = time.monotonic()
try:
    {}
except dist.CommunicationError as error:
    print(f"after {{time.monotonic() - start:.1f}} s: {{error}}", flush=True)
"""


def seconds_in(output):
    return [float(each) for each in re.findall(r"after ([0-9.]+) s", output)]


def assert_ended(output):
    ranks = [int(each) for each in re.findall(r"process ([0-9]+);", output)]
    assert len(ranks) == 2, output
    left = [p for p in psutil.process_iter() if p.pid in ranks and p.status() != "zombie"]
    assert psutil.wait_procs(left, 5)[1] == []


@pytest.mark.parametrize("check", [True, False])
def test_a_killed_rank_is_an_error_on_all_others(check):
    program = f"""{PREAMBLE}
world = dist.init(check={check}, timeout=60)
dist.barrier()
if world.rank == 3:
    time.sleep(0.5), os.kill(os.getpid(), 9)
{SURVIVE.format("dist.all_reduce(torch.ones(1 << 20))")}
{SURVIVE.format("dist.barrier()")}
time.sleep(5)  # so that no rank learns of it by another's exit
"""
    for status, output in jobs.run(["-c", program], 4)[:3]:
        assert (status, len(seconds_in(output))) == (0, 2), output
        assert max(seconds_in(output)) < 5
        assert re.search(r"all_reduce\(float32.*may have died(.|\n)*no longer be used", output)


def test_a_rank_that_never_starts():
    program = PREAMBLE + SURVIVE.format("dist.init(timeout=2)")
    ((_, output),) = jobs.run(["-c", program], 2, absent=[1])
    assert "Rank 0 of 2 did not meet all the others within 2 s" in output


@pytest.mark.parametrize("call", ["dist.all_reduce(torch.ones(1))", "dist.recv(torch.ones(1), 1)"])
@pytest.mark.parametrize("backend", ["gloo", "mpi", "ccl"])
def test_a_rank_that_never_makes_the_call(backend, call):
    program = f"""{PREAMBLE}
world = dist.init({backend!r}, timeout=30)
group = dist.new_group(timeout=2)
if world.rank == 1:
    time.sleep(60)
{SURVIVE.format(call[:-1] + ", group=group)")}
os._exit(3)
"""
    ((status, output),) = jobs.run(["-c", program], 2, "mpiexec", seconds=50)
    assert status != 0
    assert [1.5 < seconds < 10 for seconds in seconds_in(output)] == [True], output


@pytest.mark.parametrize(
    ("launcher", "backend", "fault"),
    [
        ("mpiexec", "mpi", "raise KeyError"),
        ("mpiexec", "mpi", "sys.exit(3)"),
        ("mpiexec", "ccl", "raise KeyError"),
        ("torchrun", "gloo", "os.kill(os.getpid(), 9)"),
    ],
)
def test_under_a_launcher_the_job_fails_and_leaves_no_process(launcher, backend, fault):
    program = f"""{PREAMBLE}
world = dist.init({backend!r}, timeout=600)
print(f"process {{os.getpid()}};", flush=True)
dist.barrier()
if world.rank == 1:
    {fault}
dist.all_reduce(torch.ones(1))
"""
    ((status, output),) = jobs.run(["-c", program], 2, launcher, seconds=40)
    assert status != 0, output
    assert_ended(output)


KILLED_IN_MID_RUN = {
    "sharded": """
from inspan.quantum.backends.cpu import CpuBackend
from tests.quantum import programs
with failing_member(1, [CpuBackend], "undo", 1, die):
    programs.energy(programs.qml.device("inspan.qubit", mpi=True))
""",
    "encrypted": """
from tests.distributed.ranks.engines import backends, evaluator, fhe, np
secret, vm = evaluator(world)
x = fhe.share(secret and secret.encrypt(np.uint8([200, 7])), world)
with vm, failing_member(1, [backends.select_backend(world.device)], "bootstrap", 2, die):
    x * x
""",
}


@pytest.mark.parametrize(
    ("work", "launcher", "backend"),
    [("sharded", "spawn", "gloo"), ("encrypted", "mpiexec", "mpi")],
)
def test_a_rank_that_is_killed_at_work_ends_the_job(work, launcher, backend, tmp_path):
    program = f"""{PREAMBLE}
from tests.failures import failing_member
world = dist.init({backend!r}, timeout=600)
die = lambda: (os.mkdir(sys.argv[1]), os.kill(os.getpid(), 9))
print(f"process {{os.getpid()}};", flush=True)
{KILLED_IN_MID_RUN[work]}
"""
    ends = jobs.run(["-c", program, tmp_path / "died"], 2, launcher, seconds=200)
    output = "".join(text for _, text in ends)
    assert all(status for status, _ in ends), output
    assert (tmp_path / "died").exists(), output
    # mpiexec interrupts the other rank, and says nothing of the death if that one aborts at once.
    assert launcher == "mpiexec" or re.search("CommunicationError: .*may have died", output), output
    assert_ended(output)
