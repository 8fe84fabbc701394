"""Reading a process's rank and the job's size from the variables that its launcher sets."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from inspan.distributed.errors import BackendError


class _Variables(NamedTuple):
    rank: str
    size: str
    local_rank: str
    local_size: str


# Launchers nest, as when srun starts torchrun. Those that are usually innermost come first.
_LAUNCHERS = {
    "torchrun": _Variables("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "Open MPI": _Variables(
        *(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    ),
    "PALS": _Variables("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    "MPICH": _Variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "Slurm": _Variables("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", ""),
}
_INTERACTIVE_STEP = str(0xFFFFFFFA)  # Slurm's number for the shell of salloc


class Launch(NamedTuple):
    launcher: str | None
    rank: int
    size: int | None  # PALS does not say
    local_rank: int
    local_size: int | None

    @property
    def speaks_mpi(self) -> bool:
        return self.launcher in ("Open MPI", "PALS", "MPICH")


def read_launch(environment: Mapping[str, str]) -> Launch:
    def number(*names: str) -> int | None:
        for name in names:
            if text := environment.get(name, "").strip():
                if not re.fullmatch(r"[0-9]{1,9}", text):
                    raise BackendError(f"Expected ${name} to be a number, but it is {text!r}.")
                return int(text)
        return None

    for launcher, variables in _LAUNCHERS.items():
        rank = number(variables.rank)
        if rank is None or (launcher == "Slurm" and _is_lone_shell(environment)):
            continue
        size = number(variables.size, "WORLD_SIZE")
        if (size is None and launcher != "PALS") or (size is not None and rank >= size):
            raise BackendError(
                f"${variables.rank} is {rank}, so ${variables.size} must be larger, but it is "
                f"{'not set' if size is None else size}."
            )
        local_rank = number(variables.local_rank, "SLURM_LOCALID")
        local_rank = rank if local_rank is None else local_rank
        return Launch(launcher, rank, size, local_rank, number(variables.local_size))
    return Launch(None, 0, 1, 0, 1)


def first_slurm_host(nodes: str) -> str:
    """The first host of a Slurm node list, such as "gpu03" for "gpu[03-06,09],cpu1"."""
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _is_lone_shell(environment: Mapping[str, str]) -> bool:
    """sbatch and salloc set the same variables as srun, but start only one process."""
    step = environment.get("SLURM_STEP_ID")
    return "SLURM_JOB_ID" in environment and step in (None, _INTERACTIVE_STEP)
