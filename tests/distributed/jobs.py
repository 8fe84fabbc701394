"""Starting real jobs, on the loopback interface alone."""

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

ROOT = Path(__file__).parents[2]
# Unlike the usual mpiexec, this one listens on no port.
MPIEXEC = Path(sys.executable).with_name("mpiexec.gforker")
ONECCL = Path(sys.prefix, "ccl")  # where `make setup` puts it
PREAMBLE = "import os, sys, time, torch, inspan.distributed as dist\n"


def environment(**more):
    loopback = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "FI_TCP_IFACE"], "lo")
    loopback |= {"FI_SOCKETS_IFACE": "lo", "UCX_TLS": "self,sm"}
    settings = {"OMP_NUM_THREADS": "1", "INSPAN_DEVICES": "cpu", "CCL_ROOT": ONECCL, **more}
    settings["PYTHONFAULTHANDLER"] = "1"
    return os.environ | loopback | {name: str(value) for name, value in settings.items()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def started(arguments, size, launcher="spawn", absent=(), **more):
    """The processes of `python arguments`. None outlives the block."""
    command = [sys.executable, *map(str, arguments)]
    if launcher == "mpiexec":
        plans = [([MPIEXEC, "-n", str(size), *command], {})]
    elif launcher == "torchrun":  # with a file, it opens no store of its own to the network
        endpoint = Path(tempfile.gettempdir(), f"inspan-{uuid.uuid4()}")
        options = f"--nproc-per-node={size} --rdzv-backend=c10d --rdzv-conf=store_type=file"
        options += f" --rdzv-endpoint={endpoint} --local-addr=127.0.0.1 --no-python"
        torchrun = [sys.executable, "-m", "torch.distributed.run", *options.split()]
        plans = [([*torchrun, *command], {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1})]
    else:
        job = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        plans = [(command, job | {"RANK": rank}) for rank in range(size) if rank not in absent]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    processes = [
        subprocess.Popen(each, cwd=ROOT, env=environment(**own | more), **output)
        for each, own in plans
    ]
    try:
        yield processes
    finally:
        for process in processes:
            if process.poll() is None:
                for each in *psutil.Process(process.pid).children(recursive=True), process:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
            process.wait()
            process.stdout.close()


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
def outcomes(suite, backend, size, device):
    """Runs all checks of a module of `ranks` in one job, and gives each rank's errors by name."""
    launcher = "mpiexec" if backend in ("mpi", "ccl") else "spawn"
    with tempfile.TemporaryDirectory() as folder:
        arguments = "-m", "tests.distributed.ranks.main", suite, backend, folder
        ends = run(arguments, size, launcher, seconds=300, INSPAN_DEVICES=device)
        return ends, [json.loads(path.read_text()) for path in sorted(Path(folder).iterdir())]


def checks_of(suite):
    return [name for name in vars(suite) if name.startswith("check_")]


def assert_passed(suite, check, backend, size, device):
    ends, ranks = outcomes(suite.__name__, backend, size, device)
    errors = [errors.get(check, "It did not end.") for errors in ranks]
    assert errors == [None] * size, "\n".join([*filter(None, errors), *(text for _, text in ends)])
    assert not any(status for status, _ in ends), ends
