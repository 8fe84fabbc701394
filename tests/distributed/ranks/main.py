"""One rank of `jobs.outcomes`."""

import faulthandler
import json
import os
import sys
import traceback
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import torch

import inspan.distributed as dist
from tests.distributed.jobs import SUITE_SECONDS, checks_of, why_skipped

if __name__ == "__main__":
    # A rank that hangs shows where, and ends, so that the checks before keep their outcomes.
    faulthandler.dump_traceback_later(SUITE_SECONDS, exit=True)
    suite, backend, folder = import_module(sys.argv[1]), *sys.argv[2:]
    # NCCL's timeout also covers the other ranks' compiling, and their turns on a shared GPU.
    timeout = timedelta(seconds=90 if backend == "nccl" else 30)
    if getattr(suite, "STARTS_THROUGH_TORCH", False):
        os.environ["INSPAN_TRANSPORT"] = backend
        torch.distributed.init_process_group("inspan", timeout=timeout)
    world, errors = dist.init(backend, timeout=timeout), {}
    assert world.backend == backend
    for name in checks_of(suite):
        if why_skipped(getattr(suite, name), backend, world.size):
            continue
        try:
            errors[name] = getattr(suite, name)(world)
        except BaseException:  # pytest's failures are no `Exception`
            errors[name] = traceback.format_exc()
        Path(folder, str(world.rank)).write_text(json.dumps(errors))
        dist.barrier()
