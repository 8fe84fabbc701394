"""Compiling CPU kernels with Numba. A damaged or read-only cache only costs time."""

import hashlib
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
from llvmlite.binding import ffi
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.serialize import dumps

from inspan.core.disk_cache import read_entry, write_entry
from inspan.core.forks import hold_over_forks
from inspan.core.progress import working

Function = TypeVar("Function", bound=Callable[..., Any])

_ROUTINE = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,  # Counting references to arrays is atomic, and threads share those arrays.
}
_PACKAGE = Path(__file__).parents[2]
_IMPORT = re.compile(rb"^from inspan\.([\w.]+) import ", re.MULTILINE)

# A child that was forked in the middle of a compilation could never load a kernel.
hold_over_forks(ffi.lib._lock._lock)
hold_over_forks(global_compiler_lock._lock)


def kernel(function: Function) -> Function:
    """An entry point: it releases the GIL, and is cached on disk."""
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
    name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
    # Numba calls this only once its cache has missed.
    announce = working(f"Compiling the CPU kernel {name}, which is done once")
    dispatcher._compiler.compile = announce(dispatcher._compiler.compile)
    with suppress(RuntimeError, OSError):  # no folder can be written, or the sources not read
        dispatcher._cache = _KernelCache(function)
    return cast(Function, dispatcher)


def routine(function: Function) -> Function:
    """A function that only kernels call. It borrows arrays, and may not make or return one."""
    return cast(Function, numba.njit(**_ROUTINE)(function))


def inlined(function: Function) -> Function:
    """A routine that is always inlined, where LLVM would not and passing its arrays is costly."""
    return cast(Function, numba.njit(forceinline=True, **_ROUTINE)(function))


class _KernelCache(FunctionCache):
    """Numba's cache, but with checksums, and invalidated by changes to imported files too."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # Read now, since the files may be upgraded before this process compiles what it imported.
        sources = _sources_digest(Path(function.__code__.co_filename).parent)
        versions = repr((numba.__version__, llvmlite.__version__, sources))
        self._cache_file = _Entries(Path(self.cache_path), self._impl.filename_base, versions)

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(Exception):  # what other versions of NumPy pickled can raise anything
            return super().load_overload(signature, context)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)


class _Entries:
    """Stores a file for each signature and processor.

    Numba's own store numbers its files in a shared index, so racing processes can give one
    signature the code of another. It also has no checksum, and would run damaged machine code.
    """

    def __init__(self, folder: Path, kernel: str, versions: str) -> None:
        self._folder, self._kernel, self._versions = folder, kernel, versions

    def load(self, key: Any) -> Any:
        payload = read_entry(self._path(key), self._versions + repr(key))
        return None if payload is None else pickle.loads(payload)

    def save(self, key: Any, compiled: Any) -> None:
        write_entry(self._path(key), self._versions + repr(key), dumps(compiled))

    def _path(self, key: Any) -> Path:
        """Newer versions replace the file. Its suffix is Numba's, for those who clear caches."""
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return self._folder / f"{self._kernel}.{name}.nbi"


@cache
def _sources_digest(folder: Path) -> str:
    """Covers a folder and all that it imports from Inspan, since constants are compiled in too."""
    digest, sources = hashlib.sha256(), sorted(folder.glob("*.py"))
    for source in sources:
        text = source.read_bytes()
        digest.update(text)
        for name in _IMPORT.findall(text):
            stem = _PACKAGE.joinpath(*name.decode().split("."))
            files = sorted(stem.glob("*.py")) if stem.is_dir() else [stem.with_suffix(".py")]
            sources += [file for file in files if file not in sources]
    return digest.hexdigest()
