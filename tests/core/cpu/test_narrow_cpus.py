"""The CPU kernels without AVX-512. Each case compiles them all anew."""

import json
import os
import platform
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

KERNELS = [
    "inspan.quantum.backends.cpu.kernels",
    "inspan.fhe.backends.cpu.blind_rotate_grouped",
    "inspan.fhe.backends.cpu.blind_rotate_single",
]
SUBSET = [
    "tests/core/cpu/test_simd.py",
    "tests/quantum/ir/test_gates.py",
    "tests/quantum/backends/test_stages.py",
    "tests/quantum/plugin/convert/test_observables.py",
    "tests/quantum/statevector/test_batches.py",
    "tests/fhe/backends/test_exactness.py",
    "-k",
    "(cpu or test_simd) and not (cuda or cache or wide_vectors)",
]
INSTRUCTIONS = {"avx512": "%zmm", "avx": "%ymm", "fma": "vfmadd", "sse2": "mulpd"}


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs x86-64")
@pytest.mark.parametrize(
    ("cpu", "torchs", "expected"),
    [("haswell", "avx2", ["avx", "fma", "sse2"]), ("x86-64", "default", ["sse2"])],
    ids=["avx2", "sse2"],
)
def test_the_kernels_pass_with_narrower_vectors(cpu, torchs, expected, tmp_path):
    # With a name alone, Numba would still add this machine's features, AVX-512 among them.
    settings = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": "", "ATEN_CPU_CAPABILITY": torchs}
    environment = os.environ | settings | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.core.cpu.test_narrow_cpus"]
    root = Path(__file__).parents[3]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout)
    assert json.loads(done.stdout.splitlines()[-1]) == dict.fromkeys(KERNELS, expected)


def instructions_in(module):
    kernels = [each for each in vars(module).values() if hasattr(each, "inspect_asm")]
    code = "".join(text for kernel in kernels for text in kernel.inspect_asm().values())
    return [name for name, mark in INSTRUCTIONS.items() if mark in code]


if __name__ == "__main__":
    status = pytest.main(["-q", "-p", "no:cacheprovider", *SUBSET])
    print(json.dumps({name: instructions_in(import_module(name)) for name in KERNELS}))
    sys.exit(status)
