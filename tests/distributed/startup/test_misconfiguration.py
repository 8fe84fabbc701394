"""Launchers, MPI libraries and settings that do not fit together."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch.distributed as torch_distributed

from inspan.distributed import BackendError
from inspan.distributed.startup import discovery, handshake
from inspan.distributed.startup.launchers import Launch
from inspan.distributed.transports import mpi, mpi_probe
from tests.distributed import jobs
from tests.distributed.jobs import PREAMBLE

pytestmark = pytest.mark.slow

AS_OPEN_MPI = """
rank, size = os.environ.pop("RANK"), os.environ.pop("WORLD_SIZE")
os.environ.update(OMPI_COMM_WORLD_RANK=rank, OMPI_COMM_WORLD_SIZE=size, PMIX_RANK=rank)
os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"] = size
"""
AS_MPICH = """
os.environ.update(PMI_RANK=os.environ.pop("RANK"), PMI_SIZE="2", MPI_LOCALNRANKS="2")
"""
SUM = """
world = dist.init(timeout=30)
dist.all_reduce(total := torch.tensor(10 ** world.rank))
print(f"{world.backend} gives {total};")
dist.destroy_process_group()
"""


def refused(call):
    return f"\ntry:\n    {call}\nexcept dist.BackendError as error:\n    print('refused:', error)\n"


@pytest.mark.parametrize(
    ("launcher", "reason"),
    [
        (AS_OPEN_MPI, "mpi4py loads MPICH, which lacks the PMIx"),
        (AS_MPICH, "which mpi4py loads, it is 0 of 1"),
        (AS_MPICH + "os.environ['PMI_FD'] = '999'", "$PMI_FD, was not passed on"),
    ],
    ids=["another's launcher", "each alone", "behind a wrapper"],
)
def test_an_mpi_that_cannot_join_the_job_gives_way_to_gloo(launcher, reason):
    with_no_address = f"del os.environ['MASTER_ADDR']{SUM}"
    program = PREAMBLE + launcher + refused("dist.init('mpi')") + SUM + with_no_address
    output = jobs.output_of(["-W", "always", "-c", program], 2)
    assert output.count("gloo gives 11;") == output.count("refused:") + 2 == 4, output
    assert output.count("The ranks use gloo, not mpi") == 2
    assert output.count(reason) == 4


def test_no_rank_starts_mpi_unless_all_can():
    lacking = "if os.environ['PMI_RANK'] == '1': sys.modules['mpi4py'] = None"
    program = f"{PREAMBLE}{lacking}{SUM}assert 'mpi4py.MPI' not in sys.modules"
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": jobs.free_port()}
    output = jobs.output_of(["-c", program], 2, "mpiexec", **address)
    assert output.count("gloo gives 11;") == 2
    assert "On rank 1, mpi4py is not installed" in output


def test_the_doctor_under_a_launcher_that_would_abort_mpi():
    program = f"import os{AS_OPEN_MPI}from inspan.cli import app, checks\n"
    program += "checks.CHECKS.clear(); app()"
    report = json.loads(jobs.output_of(["-W", "ignore", "-c", program, "doctor", "--json"], 2))
    assert "$MPI4PY_LIBMPI" in report["backends"]["mpi"]
    assert report["checks"][0]["detail"].startswith("2 over gloo")


@pytest.mark.parametrize(
    ("variables", "has_pmix", "is_usable"),
    [
        ({"SLURM_PROCID": "0"}, False, False),
        ({"OMPI_COMM_WORLD_RANK": "0"}, True, True),
        ({"I_MPI_PMI_LIBRARY": "libpmix.so"}, False, True),
        ({"PMI_PORT": "localhost:1"}, False, True),
        ({"PALS_RANKID": "0"}, False, True),
    ],
)
def test_which_libraries_fit_a_launcher_with_pmix(variables, has_pmix, is_usable, monkeypatch):
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
    monkeypatch.setattr(mpi_probe, "_probe", lambda: ("Some MPI", has_pmix))
    for name, value in (variables | {"PMIX_RANK": "0"}).items():
        monkeypatch.setenv(name, value)
    assert (mpi_probe.why_unavailable() is None) == is_usable


@pytest.mark.parametrize(
    ("launch", "threads", "is_finalized", "reason"),
    [
        (Launch("PALS", 0, None, 0, 4), 3, False, "it is 0 of 1"),
        (Launch("MPICH", 0, 1, 0, 1), 2, False, "MPI_THREAD_MULTIPLE"),
        (Launch("MPICH", 0, 1, 0, 1), 3, True, "finalized"),
    ],
)
def test_an_mpi_that_runs_but_cannot_serve(launch, threads, is_finalized, reason, monkeypatch):
    library = SimpleNamespace(
        COMM_WORLD=SimpleNamespace(Get_rank=lambda: 0, Get_size=lambda: 1),
        THREAD_MULTIPLE=3,
        Query_thread=lambda: threads,
        Is_finalized=lambda: is_finalized,
        get_vendor=lambda: ["Some MPI"],
    )
    monkeypatch.setattr(mpi, "library", lambda: library)
    assert reason in discovery.mpi_mismatch(launch)


@pytest.mark.parametrize(
    ("difference", "reason"),
    [
        ("os.environ['WORLD_SIZE'] = '3'", "the number of ranks is 3, but on rank 0, 2"),
        ("os.environ['INSPAN_CHECK'] = '0'", "the check is off, but on rank 0, on"),
        ("name = None", "the back end is the default, but on rank 0, gloo"),
    ],
)
def test_a_rank_whose_settings_differ_is_refused(difference, reason):
    program = f"{PREAMBLE}name = 'gloo'\nif os.environ['RANK'] == '1': {difference}\n"
    with jobs.started(["-c", program + "dist.init(name, timeout=60)"], 2) as (_, second):
        assert f"BackendError: On rank 1, {reason}" in second.communicate(timeout=50)[0]


def test_two_processes_with_one_rank():
    store = torch_distributed.HashStore()
    handshake.register_rank(store, 0, 3), handshake.register_rank(store, 1, 3)
    with pytest.raises(BackendError, match="Two processes were told that they are rank 1"):
        handshake.register_rank(store, 1, 3)
