"""Quick checks of each part against known answers, and advice for those that fail."""

import importlib
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

from inspan import DeviceError, Group, MissingExtraError, OutOfMemoryError, Pool
from inspan.core.devices import DEVICES_VARIABLE
from inspan.core.disk_cache import CACHE_VARIABLE, cache_folder
from inspan.core.errors import InstallationError, is_installed

_TOLERANCE = 1e-4  # of single precision, which every device has
_BROKEN = "A dependency is broken. Run `pip check`, and reinstall what it names."


class Finding(NamedTuple):
    check: str
    devices: list[str]
    status: Literal["ok", "skipped", "failed"]
    detail: str
    advice: str | None = None


def _collectives_error(pool: Pool) -> float:
    def check(group: Group) -> float:
        # Large enough that copies between unlike devices go through pinned memory.
        ramp = torch.linspace(0, 1, 1 << 20, device=group.device) * (1 + 2j)
        tensor = ramp * (group.rank + 1)
        group.all_reduce(tensor, "avg")
        return float((tensor - ramp * (group.size + 1) / 2).abs().max())

    return max(pool.run(check))


def _quantum_error(pool: Pool) -> float:
    from inspan.quantum.plugin.selfcheck import largest_error

    return largest_error(pool)


def _linear_error(pool: Pool) -> float:
    from inspan.linear.selfcheck import largest_error

    return largest_error(pool)


def _fhe_error(pool: Pool) -> float:
    from inspan.fhe.selfcheck import wrong_fraction

    return wrong_fraction(pool)


# Each check returns its largest deviation from the known answer.
CHECKS: dict[str, Callable[[Pool], float]] = {
    "collectives": _collectives_error,
    "quantum": _quantum_error,
    "linear": _linear_error,
    "fhe": _fhe_error,
}


def run_check(name: str, pool: Pool) -> Finding:
    devices = [str(device) for device in pool.devices]
    start = time.perf_counter()
    try:
        error = CHECKS[name](pool)
    except MissingExtraError as missing:
        # A user may leave an engine's own extra out. Any other missing one makes a GPU unusable.
        return Finding(
            name, devices, "skipped" if missing.name == name else "failed", "missing", str(missing)
        )
    except Exception as failure:
        detail = f"{type(failure).__name__}: {failure}"
        return Finding(name, devices, "failed", detail, _advice(failure))
    if not error <= _TOLERANCE:
        advice = (
            "Do not trust results from these devices. If deleting the kernel cache does not help "
            f"({cache_folder()}), leave them out of ${DEVICES_VARIABLE} and report this output."
        )
        return Finding(name, devices, "failed", f"wrong by {error:.1e}", advice)
    return Finding(name, devices, "ok", f"error {error:.0e}, {time.perf_counter() - start:.1f} s")


def check_jax() -> list[Finding]:
    """JAX is optional, so one that PennyLane cannot use fails no check."""
    if not (is_installed("jax") and is_installed("pennylane")):
        return []
    try:
        importlib.import_module("jax")
        from inspan.quantum.plugin.compilers import JAX_ADVICE, jax_obstacle
    except Exception as failure:
        return [Finding("jax", [], "skipped", f"{type(failure).__name__}: {failure}", _BROKEN)]
    obstacle = jax_obstacle()
    return [Finding("jax", [], "skipped", obstacle, JAX_ADVICE)] if obstacle else []


def _advice(failure: Exception) -> str:
    if isinstance(failure, InstallationError):
        return str(failure)
    if isinstance(failure, OutOfMemoryError | torch.OutOfMemoryError):
        return "Free some of the device's memory: another program may be holding it."
    if isinstance(failure, ImportError):
        return _BROKEN
    if isinstance(failure, DeviceError):
        return (
            "Check that the driver supports torch's CUDA version (see nvidia-smi), or choose other "
            f"devices with ${DEVICES_VARIABLE}."
        )
    return f"Try again with an empty ${CACHE_VARIABLE}. If that fails too, report this output."
