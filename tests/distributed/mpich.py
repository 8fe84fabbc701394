"""Starts a job under MPICH, clear of what an earlier job left in shared memory.

MPICH names a job's segment after its launcher's process id, and only MPI_Finalize removes it. Many
tests end a job before that. Once the id comes round again, the new job would read the old one's
messages, and fail inside MPI_Init.

As a script, this takes the arguments of `mpiexec`.
"""

import os
import sys
from pathlib import Path

# Unlike the usual mpiexec, this one listens on no port.
GFORKER = Path(sys.executable).with_name("mpiexec.gforker")
MPIEXEC = [sys.executable, "-I", __file__]


def segments_of(pid):
    """The segment of a job that process `pid` launches, and its own if it starts MPI alone."""
    job = 0x811C9DC5
    for byte in f"kvs_{pid}_0".encode():  # FNV-1a
        job = (job ^ byte) * 0x01000193 % 2**32
    return [Path(f"/dev/shm/mpich_shm_{name:x}_0") for name in (job, pid)]


def remove_segments(pid):
    for segment in segments_of(pid):
        segment.unlink(missing_ok=True)


if __name__ == "__main__":
    remove_segments(os.getpid())
    os.execv(GFORKER, [GFORKER, *sys.argv[1:]])
