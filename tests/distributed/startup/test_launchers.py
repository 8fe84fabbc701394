import pytest

from inspan.distributed import BackendError
from inspan.distributed.startup import rendezvous
from inspan.distributed.startup.launchers import Launch, first_slurm_host, read_launch


def variables(text):
    return dict(pair.split("=") for pair in text.split())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", (None, 0, 1, 0, 1)),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", ("torchrun", 5, 8, 1, 4)),
        ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1", ("MPICH", 5, 8, 1, None)),
        (
            "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1",
            ("Open MPI", 5, 8, 1, None),
        ),
        ("SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1", ("Slurm", 5, 8, 1, None)),
        ("PALS_RANKID=5 PALS_LOCAL_RANKID=1", ("PALS", 5, None, 1, None)),
        (
            "SLURM_PROCID=0 SLURM_NTASKS=2 RANK=5 WORLD_SIZE=8 LOCAL_RANK=1",
            ("torchrun", 5, 8, 1, None),
        ),
        ("PMI_RANK=5 PMI_SIZE=8 SLURM_LOCALID=1", ("MPICH", 5, 8, 1, None)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=7", (None, 0, 1, 0, 1)),
    ],
)
def test_launchers(text, expected):
    assert read_launch(variables(text)) == expected


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("RANK=one WORLD_SIZE=2", "RANK to be a number, but it is 'one'"),
        ("RANK=-1 WORLD_SIZE=2", "RANK to be a number"),
        ("RANK=2 WORLD_SIZE=2", "WORLD_SIZE must be larger, but it is 2"),
        ("PMI_RANK=0", "PMI_SIZE must be larger, but it is not set"),
    ],
)
def test_variables_that_make_no_sense(text, reason):
    with pytest.raises(BackendError, match=reason):
        read_launch(variables(text))


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b", "a"), ("gpu[03-06,09],c", "gpu03"), ("r[1,2]n[7-9]", "r1n7")],
)
def test_slurms_lists_of_hosts(nodes, first):
    assert first_slurm_host(nodes) == first


def test_a_job_with_no_address_or_a_bad_port(monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(BackendError, match=r"Set \$MASTER_ADDR"):
        rendezvous.connect(Launch("torchrun", 1, 2, 0, None), False, None)
    monkeypatch.setenv("MASTER_PORT", "70000")
    with pytest.raises(BackendError, match="MASTER_PORT to be from 1"):
        rendezvous.connect(Launch("torchrun", 1, 2, 1, 2), False, None)
