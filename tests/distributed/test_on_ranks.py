"""The checks in `ranks/`, each on real processes. A suite's checks share one job."""

import pytest

from tests.distributed import jobs
from tests.distributed.jobs import NCCL_RANKS
from tests.distributed.ranks import (
    batch_norm,
    behaviour,
    checkpoints,
    engines,
    frameworks,
    gradients,
    matrix,
    reducer,
    torch_calls,
    training,
    zero,
)

gpu = pytest.mark.gpu
GLOO, THREE, MPI, CCL = ("gloo", 2, "cpu"), ("gloo", 3, "cpu"), ("mpi", 2, "cpu"), ("ccl", 2, "cpu")
NCCL, STAGED = ("nccl", 1, "cuda:0"), ("gloo", 2, "cuda:0")
FOUR, FOUR_STAGED = ("gloo", 4, "cpu"), ("gloo", 4, "cuda:0")
SUITES = {
    matrix: [GLOO, THREE, MPI, CCL, NCCL, STAGED, *NCCL_RANKS],
    behaviour: [GLOO, THREE, MPI, CCL, NCCL, STAGED, *NCCL_RANKS],
    gradients: [THREE, NCCL, STAGED, *NCCL_RANKS],
    training: [GLOO, MPI, NCCL, *NCCL_RANKS],
    batch_norm: [THREE, FOUR, NCCL, *NCCL_RANKS],
    zero: [THREE, MPI, NCCL, *NCCL_RANKS],
    checkpoints: [THREE, NCCL, *NCCL_RANKS],
    engines: [GLOO, FOUR, MPI, STAGED, FOUR_STAGED, *NCCL_RANKS],
    torch_calls: [GLOO, THREE, MPI, CCL, STAGED, *NCCL_RANKS],
    reducer: [GLOO, NCCL, ("nccl", 2, "cuda:0"), ("nccl", 2, "cuda")],
    frameworks: [GLOO, MPI, ("nccl", 2, "cuda:0")],
}
QUICK = {(matrix, GLOO), (training, GLOO), (torch_calls, GLOO)}


def marks_of(suite, job):
    if "cuda" in job[2]:
        return [gpu]
    return [] if (suite, job) in QUICK else [pytest.mark.slow]


CASES = [
    pytest.param(
        suite,
        check,
        job,
        id="-".join([suite.__name__.split(".")[-1], *map(str, job), check]),
        marks=marks_of(suite, job),
    )
    for suite, its_jobs in SUITES.items()
    for job in its_jobs
    for check in jobs.cases_of(suite, *job)
]


@pytest.mark.parametrize(("suite", "check", "job"), CASES)
def test_on_ranks(suite, check, job):
    jobs.assert_passed(suite, check, *job)


def test_only_ranks_that_share_a_gpu_pass_for_hosts_of_their_own():
    def settings(size, devices):
        program = "import os; print(os.getenv('NCCL_HOSTID'), os.getenv('NCCL_SOCKET_IFNAME'))"
        return [text.split() for _, text in jobs.run(["-c", program], size, INSPAN_DEVICES=devices)]

    hosts, interfaces = zip(*settings(4, "cuda:0"), strict=True)
    assert (len(set(hosts)), set(interfaces)) == (4, {"lo"})
    assert settings(2, "cuda:0,cuda:1") == [["None", "lo"]] * 2


def test_a_rank_that_prints_much_does_not_hold_up_the_others(tmp_path):
    program = f"""
import os, pathlib, time
printed = pathlib.Path({str(tmp_path / "printed")!r})
if os.environ["RANK"] == "1":
    print("." * (1 << 20), end="", flush=True)
    printed.touch()
while not printed.exists():
    time.sleep(0.01)
"""
    assert len(jobs.output_of(["-c", program], 2, seconds=10)) == 1 << 20
