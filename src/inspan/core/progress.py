"""Spinners and progress bars, for long waits on a terminal."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.file_proxy import FileProxy
from rich.live import Live
from rich.markup import escape
from rich.progress import Progress
from rich.spinner import Spinner
from rich.text import Text

from inspan.core.forks import in_forked_children

_QUIET_SECONDS = 1.0

_terminal = threading.Lock()  # never waited for, so it is harmless if held in a forked child


def _restore_stderr() -> None:
    """Through Rich, a child would redraw its parent's spinner, or wait for ever for its lock."""
    if _terminal.locked() and isinstance(sys.stderr, FileProxy):
        sys.stderr = sys.stderr.rich_proxied_file


in_forked_children(_restore_stderr)


@contextmanager
def working(activity: str) -> Iterator[None]:
    """Shows a spinner on stderr, if that is a terminal and no other spinner has it."""
    console = Console(stderr=True)
    if not console.is_terminal or not _terminal.acquire(blocking=False):
        yield
        return
    try:
        spinner = Spinner("dots", Text(activity))
        # By default, Rich would send what other threads print to stderr too.
        with Live(spinner, console=console, transient=True, redirect_stdout=False):
            yield
    finally:
        _terminal.release()


@contextmanager
def counting(activity: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields `advance(steps)`, for any thread. On a terminal, a bar appears after a second."""
    bar = _Bar(activity, total)
    try:
        yield bar.advance
    finally:
        bar.close()


class _Bar:
    def __init__(self, activity: str, total: int) -> None:
        self._activity, self._total, self._done = activity, total, 0
        self._due = time.monotonic() + _QUIET_SECONDS
        self._lock = threading.Lock()
        self._shown: Progress | None = None

    def advance(self, steps: int) -> None:
        with self._lock:
            self._done += steps
            if not self._shown and self._done < self._total and time.monotonic() > self._due:
                self._show()
            if self._shown:
                self._shown.update(self._shown.task_ids[0], completed=self._done)

    def close(self) -> None:
        if self._shown:
            self._shown.stop()
            _terminal.release()

    def _show(self) -> None:
        console = Console(stderr=True)
        if console.is_terminal and _terminal.acquire(blocking=False):
            self._shown = Progress(console=console, transient=True, redirect_stdout=False)
            self._shown.add_task(escape(self._activity), total=self._total, completed=self._done)
            self._shown.start()
