"""Finding out whether mpi4py's library can join this job, without starting MPI.

Importing `mpi4py.MPI` starts MPI, which ends the process if it cannot talk to the launcher.
"""

import os
import stat
import subprocess
import sys
from functools import cache
from importlib.util import find_spec

ADVICE = "start the job with that MPI's own mpiexec, or set $MPI4PY_LIBMPI to the launcher's libmpi"

_PROBE = """
import ctypes, sys
sys.path[:] = sys.argv[1:]
from mpi4py import MPI
name, version = MPI.get_vendor()[0], MPI.Get_library_version().lower()
has_pmix = "pmix" in version or hasattr(ctypes.CDLL(MPI.__file__), "PMIx_Init")
print(f"\\n{name}:{int(has_pmix or name == 'Open MPI')}")
"""


def is_installed() -> bool:
    return find_spec("mpi4py") is not None


def why_unavailable() -> str | None:
    if "mpi4py.MPI" in sys.modules and sys.modules["mpi4py.MPI"].Is_initialized():
        return None
    if not is_installed():
        return "mpi4py is not installed; in Inspan's folder, run: pip install '.[mpi]' mpich"
    if not (found := _probe()):
        return "mpi4py finds no MPI library; load your cluster's, or run: pip install mpich"
    name, has_pmix = found
    if _offers_only_pmix() and not (has_pmix or _is_told_of_pmix()):
        return f"mpi4py loads {name}, which lacks the PMIx that this launcher speaks; {ADVICE}"
    if not has_pmix and _is_closed(os.environ.get("PMI_FD", "")):
        return "the launcher's connection, $PMI_FD, was not passed on; have mpiexec start Python"
    return None


@cache
def _probe() -> tuple[str, bool] | None:
    """The library's name and whether it has PMIx, or None if there is no library.

    It runs in a subprocess. Here, an import that skipped `MPI_Init` would make the program's own
    import skip it too.
    """
    command = sys.executable, "-c", _PROBE, *map(str, sys.path)
    environment = os.environ | {"MPI4PY_RC_INITIALIZE": "0"}
    ended = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    if ended.returncode:
        return None
    name, _, has_pmix = ended.stdout.decode(errors="replace").splitlines()[-1].rpartition(":")
    return name, has_pmix == "1"


def _offers_only_pmix() -> bool:
    """Whether the launcher speaks only PMIx, as Open MPI's and `srun --mpi=pmix` do."""
    others = "PMI_FD", "PMI_PORT", "PALS_RANKID"
    return "PMIX_RANK" in os.environ and not any(name in os.environ for name in others)


def _is_told_of_pmix() -> bool:
    """Intel MPI loads PMIx if this variable names it."""
    return "pmix" in os.environ.get("I_MPI_PMI_LIBRARY", "")


@cache
def _is_closed(descriptor: str) -> bool:
    """A wrapper that uses `subprocess` passes on `$PMI_FD`, but closes the socket that it names.

    The answer is cached, since the store may later open a socket with the same descriptor.
    """
    if not descriptor.isdecimal() or sys.platform == "win32":
        return False
    try:
        return not stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode)
    except OSError:
        return True
