"""Virtual environments that see nothing of the checkout, and no compiler."""

import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from tests.distributed import jobs, mpich
from tests.release.building import run

SITE_PACKAGES = Path(sysconfig.get_path("purelib")).relative_to(sys.prefix)
# The release that is tested here. Without a pin, pip may fetch gigabytes of CUDA.
TORCH = f"torch=={Version(metadata.version('torch')).public}"
_LEAKS = "PYTHON", "VIRTUAL_ENV", "CCL_ROOT", "CUDA_HOME", "CUDA_PATH", "NUMBA_CACHE_DIR"


class Environment:
    """It starts empty: even pip stays outside."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin" / "python"
        self.package = folder / SITE_PACKAGES / "inspan"

    def pip(self, *arguments):
        return run(sys.executable, "-m", "pip", "--python", self.python, *arguments)

    def install(self, *arguments):
        """Every dependency must come as a wheel, since anything else might need a compiler."""
        self.pip("install", "--no-compile", "--only-binary=:all:", *arguments)

    def run(self, arguments, cwd, ranks=1):
        """Runs `python arguments` on the CPU, with only its own programs on the PATH."""
        variables = {k: v for k, v in jobs.environment().items() if not k.startswith(_LEAKS)}
        variables |= {"PATH": str(self.python.parent), "CUDA_VISIBLE_DEVICES": ""}
        variables["INSPAN_CACHE_DIR"] = str(self.folder / "cache")
        launcher = []
        if ranks > 1:
            launcher = [*mpich.MPIEXEC, "-n", str(ranks)]
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(jobs.free_port())}
        command = [*launcher, self.python, *map(os.fspath, arguments)]
        options = {"capture_output": True, "text": True, "timeout": 600}
        return subprocess.run(command, cwd=cwd, env=variables, **options)
