"""What clusters do otherwise than the MPICH wheel and a plain shell."""

import pytest

from inspan.distributed.startup.launchers import read_launch
from tests.distributed import jobs

pytestmark = pytest.mark.slow


def test_an_mpi_with_few_tags_and_small_counts():
    output = jobs.output_of(["-m", "tests.distributed.ranks.small_mpi"], 2, "mpiexec")
    assert output.count("passed") == 2


def test_the_shell_of_salloc_waits_for_no_other_ranks():
    job = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
    assert read_launch(job | {"SLURM_STEP_ID": "4294967290"}).size == 1
    assert read_launch(job | {"SLURM_STEP_ID": "0"}).size == 8
