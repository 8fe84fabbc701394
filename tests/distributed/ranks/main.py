"""One rank of `jobs.outcomes`."""

import json
import sys
import traceback
from importlib import import_module
from pathlib import Path

import inspan.distributed as dist
from tests.distributed.jobs import checks_of

if __name__ == "__main__":
    suite, backend, folder = import_module(sys.argv[1]), *sys.argv[2:]
    world, errors = dist.init(backend, timeout=30), {}
    assert world.backend == backend
    for name in checks_of(suite):
        try:
            errors[name] = getattr(suite, name)(world)
        except BaseException:  # pytest's failures are no `Exception`
            errors[name] = traceback.format_exc()
        Path(folder, str(world.rank)).write_text(json.dumps(errors))
        dist.barrier()
