"""Writing a file wholly or not at all."""

import errno
import io
import os
import secrets
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

Destination = str | os.PathLike[str] | BinaryIO

_PRIVATE, _SHARED = 0o600, 0o666  # before the umask


def check_writable(path: Path, overwrite: bool = True) -> None:
    folder = Path(os.path.realpath(path)).parent
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file. Give a file's name, or an open file.")
    if not folder.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(folder))
    if not _is_writable(folder):
        raise PermissionError(errno.EACCES, "This folder cannot be written to", str(folder))
    # A rename needs only a writable folder, so without this check it would replace a read-only
    # file.
    if overwrite and path.exists() and not _is_writable(path):
        advice = "This file is read-only. Choose another name, or make it writable"
        raise PermissionError(errno.EACCES, advice, str(path))


def _is_writable(path: Path) -> bool:
    return os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids)


def write_to_path(path: Path, content: bytes, private: bool, overwrite: bool) -> None:
    with staged(path, content, private, overwrite) as put_in_place:
        put_in_place()


@contextmanager
def staged(
    path: Path, content: bytes, private: bool, overwrite: bool
) -> Iterator[Callable[[], None]]:
    """Writes a temporary file, and yields the function that renames it to `path`.

    The temporary file is removed when the block ends.
    """
    target = Path(os.path.realpath(path))  # a symbolic link is written through, not replaced
    temporary = target.with_name(f".inspan-{secrets.token_hex(8)}.part")
    mode = _PRIVATE if private else _SHARED

    def put_in_place() -> None:
        with _naming(path):
            if not overwrite:
                return _place_if_new(temporary, target)
            if not private and target.exists():
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            temporary.replace(target)
        return None

    try:
        with _naming(path), open(temporary, "xb", opener=partial(os.open, mode=mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield put_in_place
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:  # name the user's path, not the temporary one
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_to_stream(file: BinaryIO, content: bytes, private: bool) -> None:
    if isinstance(file, io.TextIOBase) or not hasattr(file, "write"):
        raise TypeError(
            f"Expected a path, or a file opened with 'wb', but got {type(file).__name__}."
        )
    if private:
        with suppress(OSError, AttributeError):  # it need not be a file on disk
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                os.fchmod(file.fileno(), _PRIVATE)
    if not isinstance(file, io.RawIOBase):
        file.write(content)
        return
    rest = memoryview(content)
    while rest:  # an unbuffered file may take only a part
        rest = rest[file.write(rest) or 0 :]


def _place_if_new(temporary: Path, target: Path) -> None:
    try:
        os.link(temporary, target)
    except FileExistsError:
        raise
    except OSError:  # this file system has no hard links, so claim the name first
        target.touch(_PRIVATE, exist_ok=False)
        temporary.replace(target)
