"""Writing a file wholly or not at all."""

import errno
import io
import os
import secrets
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

Destination = str | os.PathLike[str] | BinaryIO

_PRIVATE, _SHARED = 0o600, 0o666  # before the umask


def check_place(path: Path) -> None:
    folder = Path(os.path.realpath(path)).parent
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file. Give a file's name, or an open file.")
    if not folder.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(folder))
    if not os.access(folder, os.W_OK):
        raise PermissionError(errno.EACCES, "This folder cannot be written to", str(folder))


def write_to_path(path: Path, content: bytes, private: bool, overwrite: bool) -> None:
    target = Path(os.path.realpath(path))  # a link stays a link
    draft = target.with_name(f".inspan-{secrets.token_hex(8)}.part")
    mode = _PRIVATE if private else _SHARED
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if not overwrite:
            _place_if_new(draft, target)
            return
        if not private and target.exists():
            draft.chmod(stat.S_IMODE(target.stat().st_mode))
        draft.replace(target)
    except OSError as error:  # the draft's name would only puzzle
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            draft.unlink()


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


def _place_if_new(draft: Path, target: Path) -> None:
    try:
        os.link(draft, target)
    except FileExistsError:
        raise
    except OSError:  # this file system has no hard links, so claim the name first
        target.touch(_PRIVATE, exist_ok=False)
        draft.replace(target)
