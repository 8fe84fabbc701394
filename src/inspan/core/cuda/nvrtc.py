"""Compiling CUDA C++ at run time. This needs NVRTC, but neither a GPU nor a host compiler."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from typing import Any

from inspan.core import disk_cache
from inspan.core.cuda.driver import require_bindings, torch_cuda_major
from inspan.core.errors import DeviceError, InstallationError

# Turing to Blackwell, as compute capability × 10.
ARCHITECTURES = (75, 80, 86, 89, 90, 100, 120)

_CAUSE_WIDTH = 120  # the bindings list every folder that they searched


@dataclass(frozen=True)
class Source:
    """A `.cu` file, which may include the `.cuh` files beside it, and the macros to define."""

    path: Path
    defines: tuple[tuple[str, str | int], ...] = ()
    portable: bool = True  # False for architecture-specific code, such as sm_90a's WGMMA


def nvrtc_version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


def nvrtc_package(major: int) -> str:
    """NVIDIA's wheels lost their suffix with CUDA 13."""
    return "nvidia-cuda-nvrtc" + f"-cu{major}" * (major < 13)


def compile_source(source: Source, architecture: int) -> bytes:
    """Code that the driver can load on one architecture, from the disk cache where possible."""
    return disk_cache.load_or_build(*_recipe(source, architecture))


def load_compiled(source: Source, architecture: int) -> bytes | None:
    """The same code, but only if the disk cache has it."""
    return disk_cache.load(_recipe(source, architecture)[0])


def _recipe(source: Source, architecture: int) -> tuple[str, Callable[[], bytes]]:
    """The code's key in the disk cache, and a function that compiles it."""
    text = source.path.read_bytes()
    headers = {h.name.encode(): h.read_bytes() for h in sorted(source.path.parent.glob("*.cuh"))}
    target = _target(architecture) if source.portable else f"sm_{architecture}a"
    output = "CUBIN" if target.startswith("sm_") else "PTX"
    options = [f"--gpu-architecture={target}", "--std=c++17"]
    options += [f"-D{name}={value}" for name, value in source.defines]
    key = repr((text, headers, options, nvrtc_version()))
    return key, lambda: _compile(source.path.name, text, headers, options, output)


def _target(architecture: int) -> str:
    """A cubin runs on all later cards of its generation, and on drivers older than NVRTC.

    A generation that NVRTC does not know gets PTX, which that card's newer driver compiles.
    """
    (known,) = _call("nvrtcGetSupportedArchs")
    for candidate in architecture, architecture - architecture % 10:
        if candidate in known:
            return f"sm_{candidate}"
    earlier = (each for each in known if each < architecture and each % 10 == 0)
    return f"compute_{max(earlier, default=architecture)}"


def _compile(
    name: str, text: bytes, headers: dict[bytes, bytes], options: list[str], output: str
) -> bytes:
    (program,) = _call(
        "nvrtcCreateProgram", text, name.encode(), len(headers), [*headers.values()], [*headers]
    )
    try:
        try:
            _call("nvrtcCompileProgram", program, len(options), [o.encode() for o in options])
        except DeviceError as error:
            log = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise DeviceError(f"{name} did not compile with {' '.join(options)}:\n{log}") from error
        return _read(program, output)
    finally:
        _call("nvrtcDestroyProgram", program)


def _read(program: Any, output: str) -> bytes:
    (size,) = _call(f"nvrtcGet{output}Size", program)
    buffer = bytearray(size)
    _call(f"nvrtcGet{output}", program, buffer)
    return bytes(buffer)


def _call(function: str, *arguments: Any) -> list[Any]:
    require_bindings()
    from cuda.bindings import __version__, nvrtc

    try:
        status, *results = getattr(nvrtc, function)(*arguments)
    except RuntimeError as error:  # the bindings load the library on their first call
        require_bindings(matching=True)
        major = torch_cuda_major() or int(__version__.partition(".")[0])
        raise InstallationError(
            f"Inspan's CUDA kernels need NVRTC {major}, but it could not be loaded "
            f"({shorten(str(error), _CAUSE_WIDTH)}). "
            f'Run: pip install "{nvrtc_package(major)}=={major}.*"'
        ) from error
    if status:
        raise DeviceError(f"{function} failed with {status.name}.")
    return list(results)
