"""Inspan's exceptions."""

from importlib.util import find_spec


class InspanError(Exception):
    """The base class of all of Inspan's own errors."""


class DeviceError(InspanError, RuntimeError):
    """A device is unknown or missing, or cannot do what was asked of it."""


class InstallationError(DeviceError):
    """NVIDIA's libraries are missing or do not fit together. The message says what to install."""


class MissingExtraError(InspanError, ImportError):
    """An optional part is used without the packages that it needs."""


class OutOfMemoryError(InspanError, MemoryError):
    """Work was refused because it cannot fit, or an allocation failed during it."""


def require_extra(extra: str, *modules: str) -> None:
    """Raises unless all `modules`, which the optional part `extra` brings, are installed."""
    missing = [module for module in modules if not is_installed(module)]
    if missing:
        raise MissingExtraError(
            f"Inspan's '{extra}' extra is not installed (missing: {', '.join(missing)}). "
            f"In Inspan's folder, run: pip install '.[{extra}]'",
            name=extra,
        )


def is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # its parent package is missing
        return False
