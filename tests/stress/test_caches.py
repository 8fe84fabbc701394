"""Kernel caches that are raced for, damaged, or cannot be written."""

import ctypes
import errno
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import inspan
from inspan.core.cuda import nvrtc
from tests.stress.processes import PATIENCE, Child, forked, fresh, spawned
from tests.stress.sizes import skip_unless_full_size
from tests.stress.workloads import WORKLOADS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="needs forks and mounts"),
]

CONSTANT = 0x5A17C3E1  # easy to find in machine code
DTYPES = "int64", "int32", "complex128"

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND = 1, 32, 4096


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Holds a small kernel of each kind, and their caches."""
    (tmp_path / "shifting.py").write_text(
        "from inspan.core.cpu.jit import kernel\n"
        f"@kernel\ndef shift(x):\n    return x + {CONSTANT}\n"
    )
    (tmp_path / "shift.cu").write_text(
        f'extern "C" __global__ void NAME(int *x) {{ *x += {CONSTANT}; }}'
    )
    for variable in "INSPAN_CACHE_DIR", "NUMBA_CACHE_DIR":
        monkeypatch.setenv(variable, str(tmp_path / "caches" / variable))
    return tmp_path


def entries(folder):
    return sorted(path for path in (folder / "caches").rglob("*") if path.is_file())


def use_small_kernels(folder, dtypes):
    """How many were compiled: for the CPU, and for CUDA."""
    sys.path.insert(0, str(folder))
    shift, compile_now, compiled = import_module("shifting").shift, nvrtc._compile, []
    nvrtc._compile = lambda *arguments: compiled.append(arguments) or compile_now(*arguments)
    for dtype in dtypes:
        x = np.dtype(dtype).type(2)
        assert repr(shift(x)) == repr(x.item() + CONSTANT)
        code = nvrtc.compile_source(nvrtc.Source(folder / "shift.cu", (("NAME", dtype),)), 90)
        assert dtype.encode() in code
        assert CONSTANT.to_bytes(4, "little") in code
    return len(shift.stats.cache_misses), len(compiled)


def race(folder):
    together, replace = multiprocessing.get_context("fork").Barrier(4), os.replace

    def racer(dtype):
        # All have looked at the cache, and made their files, before any puts one in place.
        os.replace = lambda *paths: (together.wait(PATIENCE), replace(*paths))
        return use_small_kernels(folder, [dtype])

    racers = [Child("fork", racer, dtype) for dtype in (*DTYPES, DTYPES[0])]
    assert [each.result() for each in racers] == [(1, 1)] * 4
    assert forked(use_small_kernels, folder, DTYPES) == (0, 0)


def test_processes_fill_empty_caches_together(folder):
    fresh(race, folder)
    assert len(entries(folder)) == 2 * len(DTYPES)  # and no drafts


def change_the_constant(paths):
    old, new = (number.to_bytes(4, "little") for number in (CONSTANT, CONSTANT + 1))
    for path in paths:
        path.write_bytes(path.read_bytes().replace(old, new))


def truncate(paths):
    for path in paths:
        os.truncate(path, path.stat().st_size // 2)


def mix_up(paths):
    contents = [path.read_bytes() for path in paths]
    for path, content in zip(paths, contents[1:] + contents[:1], strict=True):
        path.write_bytes(content)


def damage_and_use(folder):
    dtypes = DTYPES[:2]
    forked(use_small_kernels, folder, dtypes)
    for damage in change_the_constant, truncate, mix_up:
        damage(entries(folder))
        assert forked(use_small_kernels, folder, dtypes) == (2, 2), damage
    assert forked(use_small_kernels, folder, dtypes) == (0, 0)


def test_damaged_entries_are_never_run_and_are_replaced(folder):
    fresh(damage_and_use, folder)


def test_an_upgrade_of_an_imported_constant_reaches_the_kernel(folder):
    package = folder / "inspan"
    shutil.copytree(Path(inspan.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
    (package / "core/near.py").write_text("from inspan.core.far import STEP\n")
    (folder / "stepping.py").write_text(
        "from inspan.core.cpu.jit import kernel\nfrom inspan.core.near import STEP\n"
        "print(kernel(lambda x: x + STEP)(1))\n"
    )
    for step in 1, 20:
        (package / "core/far.py").write_text(f"STEP = {step}\n")
        assert int(subprocess.check_output([sys.executable, folder / "stepping.py"])) == 1 + step
        assert entries(folder)


def mount_read_only(*folders):
    """For this process alone. Unlike a file's mode, this stops root too. False if not allowed."""
    os.environ["XDG_CACHE_HOME"] = str(folders[0])  # Numba's last resort
    libc = ctypes.CDLL(None)
    if libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS):
        return False
    for folder in folders:
        path = bytes(folder)
        kept = os.statvfs(folder).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
        for flags in _MS_BIND, _MS_BIND | _MS_REMOUNT | _MS_RDONLY | kept:
            if libc.mount(path, path, None, ctypes.c_ulong(flags), None):
                return False
        with pytest.raises(OSError, match=os.strerror(errno.EROFS)):
            (folder / "probe").touch()
    return True


def fill_the_disk(folder):
    """Files can still be made, but take no bytes."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    return True


def use_unwritable(folder, forbid):
    """One kernel of each kind is there from before, and one is not."""
    forked(use_small_kernels, folder, DTYPES[:1])
    before = entries(folder)
    compiled = forked(lambda: forbid(folder) and use_small_kernels(folder, DTYPES[:2]))
    assert entries(folder) == before
    return compiled


def test_read_only_caches(folder):
    if not (compiled := fresh(use_unwritable, folder, mount_read_only)):
        pytest.skip("this system allows no private mounts")
    assert compiled == (2, 1)  # Numba does not look in a folder that it cannot write to


def test_caches_on_a_full_disk(folder):
    assert fresh(use_unwritable, folder, fill_the_disk) == (1, 1)


def use_engines(device):
    pool = inspan.Pool([device, device])
    for workload in WORKLOADS.values():
        workload(pool)(0)
    return True


def use_engines_read_only(folder, device):
    package = Path(inspan.__file__).parent
    return forked(lambda: mount_read_only(folder, package) and use_engines(device))


def test_the_engines_fill_caches_together_and_mend_them(folder, device):
    skip_unless_full_size(device)

    def stamps():
        return {path: path.stat().st_ino for path in entries(folder)}

    racers = [Child("spawn", use_engines, device) for _ in range(3)]
    assert all(each.result() for each in racers)
    filled = stamps()
    spawned(use_engines, device)
    assert filled
    assert stamps() == filled, "something was compiled again"

    damaged = {}
    for path in filled:
        content = bytearray(path.read_bytes())
        content[len(content) // 8] ^= 0xFF
        path.write_bytes(content)
        damaged[path] = content
    spawned(use_engines, device)
    assert not [path for path in filled if path.read_bytes() == damaged[path]]


def test_the_engines_on_a_read_only_system(folder, device):
    skip_unless_full_size(device)
    if not spawned(use_engines_read_only, folder, device):
        pytest.skip("this system allows no private mounts")
    assert not entries(folder)
