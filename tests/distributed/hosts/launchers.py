"""Launchers for `jobs` that put half of the ranks on each of two hosts.

The hosts are network namespaces, which each job makes anew. They share the files, /dev/shm
included, so nothing but their identity keeps ranks from taking a way around the link.
"""

import os
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

HOSTS = "near", "far"
NETWORK, ON = (Path(__file__).with_name(name) for name in ("network.sh", "on.sh"))
# `make openmpi` puts it there, apart from MPICH, whose files have the same names.
OPEN_MPI = Path(os.environ.get("OPENMPI_PREFIX") or Path(sys.prefix, "openmpi"))
# In a namespace of processes, not even a launcher's daemon outlives the job.
UNSHARE = "unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc"


def in_a_network(script):
    return [*UNSHARE.split(), "sh", str(NETWORK), script]


def on(host, *command):
    return shlex.join(["sh", str(ON), host, shlex.join(map(str, command))])


@cache
def why_no_hosts():
    if missing := [name for name in ("unshare", "ip", "hostname") if not shutil.which(name)]:
        return f"needs Linux, with these programs: {', '.join(missing)}"
    trial = subprocess.run(in_a_network(on("far", "true")), capture_output=True, text=True)
    return f"may not make network namespaces: {trial.stderr.strip()}" if trial.returncode else None


def on_each_host(command_of):
    """The job ends when both commands have, and fails if either does."""
    if reason := why_no_hosts():
        pytest.skip(reason)
    near, far = (on(host, *command_of(host)) for host in HOSTS)
    return in_a_network(f"{far} & {near} || failed=$?; wait $!; exit ${{failed:-0}}")


def by_hand(command, size):
    """One rank on each host, which is told nothing of the other."""
    job = f"WORLD_SIZE={size}"
    return on_each_host(lambda host: ["env", f"RANK={HOSTS.index(host)}", job, *command])


def torchrun(command, size, options="--master-addr=near --node-rank={node}"):
    start = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nnodes=2"]
    start.append(f"--nproc-per-node={size // 2}")
    return on_each_host(
        lambda host: [*start, *options.format(node=HOSTS.index(host)).split(), *command]
    )


def elastic_torchrun(command, size):
    return torchrun(command, size, "--rdzv-backend=c10d --rdzv-endpoint=near")


def open_mpi(command, size):
    mpiexec = OPEN_MPI / "bin/mpiexec"
    if reason := why_no_hosts():
        pytest.skip(reason)
    if not mpiexec.exists():
        pytest.skip(f"needs Open MPI 5 in {OPEN_MPI}: run `make openmpi`, or set $OPENMPI_PREFIX")
    options = ["--allow-run-as-root", "--prtemca", "plm_ssh_agent", f"sh {ON}", "--bind-to", "none"]
    options += ["-x", f"MPI4PY_LIBMPI={OPEN_MPI / 'lib/libmpi.so.40'}"]
    options += ["--host", ",".join(f"{host}:{size // 2}" for host in HOSTS)]
    return in_a_network(on("near", mpiexec, *options, *command))
