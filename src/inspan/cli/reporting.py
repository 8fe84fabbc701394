"""How a command warns, and how it ends when it fails or is stopped."""

import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer

from inspan import InspanError
from inspan.core.out_of_memory import raise_if_out_of_memory

_FAILED = 1
_SIGNALLED = 128  # plus the signal's number, as shells report it


@contextmanager
def reporting() -> Iterator[None]:
    """Prints an error as one line. SIGTERM unwinds as Ctrl-C does, so temporary files go."""
    is_main = threading.current_thread() is threading.main_thread()
    earlier = signal.signal(signal.SIGTERM, _terminate) if is_main else None
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: warn(str(message))
            try:
                yield
            except MemoryError as error:  # reading and printing values allocate too
                raise_if_out_of_memory(error)
                raise
    except KeyboardInterrupt:
        raise typer.Exit(_SIGNALLED + signal.SIGINT) from None
    except BrokenPipeError:  # Typer ends quietly on this one
        raise
    except OSError as error:
        _fail(f"{error.filename!r}: {error.strerror}." if error.filename else str(error))
    except (InspanError, ValueError, OverflowError) as error:
        _fail(str(error))
    finally:
        if earlier is not None:
            signal.signal(signal.SIGTERM, earlier)


def warn(message: str) -> None:
    """Prints directly, since the filters of `warnings` could hide that a value is in doubt."""
    typer.echo(f"warning: {message}", err=True)


def _fail(message: str) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(_FAILED) from None


def _terminate(number: int, frame: object) -> NoReturn:
    raise SystemExit(_SIGNALLED + number)
