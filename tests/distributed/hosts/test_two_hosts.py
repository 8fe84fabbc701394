"""Jobs on two hosts, under torchrun and under Open MPI."""

import json
from textwrap import indent

import pytest

from tests.distributed import jobs
from tests.distributed.hosts import collectives, vanishing, workloads
from tests.distributed.hosts.launchers import by_hand, elastic_torchrun, open_mpi, torchrun
from tests.distributed.jobs import PREAMBLE

pytestmark = pytest.mark.slow

LAUNCHERS = {torchrun: "gloo", open_mpi: "mpi"}
SUM = """
dist.all_reduce(total := torch.tensor(10 ** world.rank), group=dist.new_group())
torch.distributed.all_reduce(total)
print(f"{total} by {world.backend} over {os.environ['GLOO_SOCKET_IFNAME']};")
dist.destroy_process_group()
"""


def assert_summed(output, backend, times=1):
    counts = [output.count(f"22 by {backend} over {link};") for link in ("near0", "far0")]
    assert counts == [times, times], output


@pytest.mark.parametrize(
    ("suite", "size", "check"),
    [
        pytest.param(suite, size, check, id=f"{size}-{check}")
        for suite, size in ((collectives, 4), (workloads, 2))
        for check in jobs.checks_of(suite)
    ],
)
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_on_two_hosts(launcher, suite, size, check):
    jobs.assert_passed(suite, check, LAUNCHERS[launcher], size, "cpu", launcher)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_host_that_vanishes_is_an_error_on_both(launcher, tmp_path):
    ((status, output),) = jobs.run(["-m", vanishing.__name__, tmp_path], 2, launcher)
    ranks = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    kinds = [{call: error.partition("(")[0] for call, error in each.items()} for each in ranks]
    assert kinds == [dict.fromkeys([*vanishing.CALLS, "map"], "CommunicationError")] * 2, output
    assert status


def test_torchruns_own_rendezvous():
    program = f"{PREAMBLE}world = dist.init(timeout=60){SUM}"
    assert_summed(jobs.output_of(["-c", program], 2, elastic_torchrun), "gloo")


def test_a_host_that_does_not_know_the_name_of_the_first():
    program = f"""{PREAMBLE}
with open("/run/far.hosts", "w") as names:
    names.write("127.0.0.1 localhost far")
world = dist.init(timeout=30){SUM}"""
    assert_summed(jobs.output_of(["-c", program], 2, open_mpi), "mpi")


def test_torchs_own_urls():
    program = f"""{PREAMBLE}
for url in "tcp://192.0.2.1:1001", "file:///run/store":
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    torch.distributed.init_process_group("inspan", url, rank=int(os.environ["RANK"]), world_size=2)
    world = dist.init(){indent(SUM, "    ")}"""
    assert_summed(jobs.output_of(["-c", program], 2, by_hand), "gloo", times=2)


def test_hosts_of_one_name():
    program = f"""{PREAMBLE}
for port, own_name in (1001, "192.0.2.1"), (1002, "twin"):
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    address = own_name if os.environ["RANK"] == "0" else "192.0.2.1"
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
    world = dist.init(timeout=30){indent(SUM, "    ")}"""
    assert_summed(jobs.output_of(["-c", program], 2, by_hand, ONE_NAME="twin"), "gloo", times=2)
