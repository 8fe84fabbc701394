"""No test's job can break a later one through MPICH's shared memory."""

import re
import sys
from pathlib import Path

import pytest

from tests.distributed import jobs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and /dev/shm")

START = "from mpi4py import MPI; world = MPI.COMM_WORLD; world.Barrier()\n"
ABORT = f"""{START}
print(*(line for line in open("/proc/self/maps") if "mpich_shm" in line), flush=True)
world.Barrier()
world.Abort(3)
"""
# Runs a job that aborts, and puts its segment where the next job will look for its own.
AFTER_AN_ABORT = f"""
import os, subprocess, sys
from tests.distributed import mpich
aborted = subprocess.Popen([*mpich.MPIEXEC, "-n", "2", sys.executable, "-c", {ABORT!r}])
aborted.wait()
mpich.segments_of(aborted.pid)[0].rename(mpich.segments_of(os.getpid())[0])
os.execv(sys.executable, [*mpich.MPIEXEC, *sys.argv[1:]])
"""


@pytest.mark.parametrize(("launcher", "size"), [("mpiexec", 2), ("spawn", 1)])
def test_a_job_that_aborts_leaves_no_segment(launcher, size):
    ((status, output),) = jobs.run(["-c", ABORT], size, launcher)
    (segment,) = set(re.findall(r"/dev/shm/mpich_shm_\w+", output))
    assert status
    assert not Path(segment).exists()


def test_a_job_starts_where_an_earlier_one_left_its_segment():
    def launcher(command, size):
        return [sys.executable, "-c", AFTER_AN_ABORT, "-n", str(size), *command]

    output = jobs.output_of(["-c", START + "print(f'sum {world.allreduce(4)}')"], 2, launcher)
    assert output.count("sum 8") == 2
