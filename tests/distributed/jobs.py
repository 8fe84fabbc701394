"""Starting real jobs, on the loopback interface alone or in a network of their own."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import pytest
import torch

from tests.distributed.mpich import MPIEXEC, remove_segments
from tests.stress.sizes import STRESSES_GPUS

ROOT = Path(__file__).parents[2]
ONECCL = Path(sys.prefix, "ccl")  # where `make setup` puts it
PREAMBLE = "import os, sys, time, torch, inspan.distributed as dist\n"
# NCCL refuses two ranks on one GPU only if it takes them for one host. So each gets its own
# $NCCL_HOSTID, and these leave them only sockets. Two channels keep their kernels small.
NCCL_ON_ONE_GPU = {
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_SOCKET_FAMILY": "AF_INET",
    "NCCL_MAX_NCHANNELS": 2,
    "NCCL_DEBUG": "WARN",
    **{f"NCCL_{name}_DISABLE": 1 for name in ("IB", "P2P", "SHM")},
    **{f"NCCL_{name}_ENABLE": 0 for name in ("NVLS", "MNNVL", "RAS", "CUMEM_HOST")},
}
# Jobs for `assert_passed`: ranks that share one GPU, and ranks that have one each.
NCCL_RANKS = [("nccl", size, device) for device in ("cuda:0", "cuda") for size in (2, 4)]
SUITE_SECONDS = 1800 if STRESSES_GPUS else 300
ALL = "on_a_shared_gpu"  # stands for all checks of a suite


def environment(**more):
    loopback = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "FI_TCP_IFACE"], "lo")
    loopback |= {"FI_SOCKETS_IFACE": "lo", "UCX_TLS": "self,sm"}
    settings = {"OMP_NUM_THREADS": "1", "INSPAN_DEVICES": "cpu", "CCL_ROOT": ONECCL, **more}
    settings["PYTHONFAULTHANDLER"] = "1"
    return os.environ | loopback | {name: str(value) for name, value in settings.items()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def reserved_port():
    """A socket that keeps other jobs from its port. It does not listen, so rank 0 can bind too."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


@contextmanager
def started(arguments, size, launcher="spawn", absent=(), **more):
    """The processes of `python arguments`. None outlives the block.

    A `launcher` that is a function gives the command line that starts the whole job.
    """
    command, holder = [sys.executable, *map(str, arguments)], reserved_port()
    if callable(launcher):
        plans = [(launcher(command, size), {})]
    elif launcher == "mpiexec":
        plans = [([*MPIEXEC, "-n", str(size), *command], {})]
    elif launcher == "torchrun":  # with a file, it opens no store of its own to the network
        endpoint = Path(tempfile.gettempdir(), f"inspan-{uuid.uuid4()}")
        options = f"--nproc-per-node={size} --rdzv-backend=c10d --rdzv-conf=store_type=file"
        options += f" --rdzv-endpoint={endpoint} --local-addr=127.0.0.1 --no-python"
        torchrun = [sys.executable, "-m", "torch.distributed.run", *options.split()]
        plans = [([*torchrun, *command], {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1})]
    else:
        _, port = holder.getsockname()
        job = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        ranks = [job | {"RANK": rank} for rank in range(size)]
        if size > 1 and more.get("INSPAN_DEVICES") == "cuda:0":
            for rank, own in enumerate(ranks):
                own |= NCCL_ON_ONE_GPU | {"LOCAL_RANK": rank, "NCCL_HOSTID": f"inspan-host-{rank}"}
        plans = [(command, own) for rank, own in enumerate(ranks) if rank not in absent]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    processes = [
        subprocess.Popen(each, cwd=ROOT, env=environment(**own | more), **output)
        for each, own in plans
    ]
    try:
        yield processes
    finally:
        holder.close()
        for process in processes:
            if process.poll() is None:
                for each in *psutil.Process(process.pid).children(recursive=True), process:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
            process.wait()
            process.stdout.close()
            remove_segments(process.pid)


def run(arguments, size, launcher="spawn", seconds=90, **more):
    """Each process's exit status and output."""
    with started(arguments, size, launcher, **more) as processes:
        # All at once, or a rank would block on its full pipe while the others wait for it.
        with ThreadPoolExecutor(len(processes)) as readers:
            outputs = [*readers.map(lambda it: it.communicate(timeout=seconds)[0], processes)]
        # This mpiexec tells of a rank that a signal ended only in words.
        pairs = zip(processes, outputs, strict=True)
        return [(p.returncode or int("signaled with" in text), text) for p, text in pairs]


def output_of(arguments, size, launcher="spawn", **more):
    ends = run(arguments, size, launcher, **more)
    assert [status for status, _ in ends] == [0] * len(ends), "\n".join(text for _, text in ends)
    return "".join(text for _, text in ends)


@cache
def outcomes(suite, backend, size, device, launcher=None):
    """Runs all checks of a module of `ranks` in one job, and gives each rank's errors by name.

    The ranks share `device`, except that with "cuda" each has a GPU of its own.
    """
    launcher = launcher or ("mpiexec" if backend in ("mpi", "ccl") else "spawn")
    if device == "cuda":
        device = ",".join(f"cuda:{rank}" for rank in range(size))
    with tempfile.TemporaryDirectory() as folder:
        arguments = "-m", "tests.distributed.ranks.main", suite, backend, folder
        ends = run(arguments, size, launcher, seconds=SUITE_SECONDS + 30, INSPAN_DEVICES=device)
        return ends, [json.loads(path.read_text()) for path in sorted(Path(folder).iterdir())]


def checks_of(suite):
    return [name for name in vars(suite) if name.startswith("check_")]


def cases_of(suite, backend, size, device):
    """A test for each check, or else one for all.

    Each worker of pytest-xdist that gets one of a job's tests runs the whole job. NCCL ranks that
    share a GPU take too long for that.
    """
    return [ALL] if backend == "nccl" and size > 1 and device == "cuda:0" else checks_of(suite)


def not_over_nccl(reason):
    """Marks a check that several NCCL ranks cannot make. Its test is skipped, with the reason."""

    def mark(check):
        check.not_over_nccl = reason
        return check

    return mark


def why_skipped(check, backend, size):
    return getattr(check, "not_over_nccl", None) if backend == "nccl" and size > 1 else None


def assert_passed(suite, check, backend, size, device, launcher=None):
    names = checks_of(suite) if check == ALL else [check]
    reasons = {name: why_skipped(getattr(suite, name), backend, size) for name in names}
    if all(reasons.values()):
        pytest.skip(reasons[names[0]])
    if device == "cuda" and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} GPUs")
    ends, ranks = outcomes(suite.__name__, backend, size, device, launcher)
    made = [name for name in names if not reasons[name]]
    errors = [errors.get(name, f"{name} did not end.") for errors in ranks for name in made]
    assert errors == [None] * size * len(made), "\n".join(
        [*filter(None, errors), *(text for _, text in ends)]
    )
    assert not any(status for status, _ in ends), ends
