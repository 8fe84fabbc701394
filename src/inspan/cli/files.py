"""The files of `inspan fhe`, with checks so that a mistyped name overwrites nothing of value."""

import errno
import io
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import typer


def load_array(path: Path) -> Any:
    from inspan import fhe

    if isinstance(found := fhe.load(path), fhe.SecretKey | fhe.CloudKey | fhe.PublicKey):
        raise fhe.FileFormatError(f"{str(path)!r} holds a key, but encrypted values were expected.")
    return found


def check_output(path: Path) -> None:
    """Refuses a bad path for values, before the work that computes them."""
    from inspan.fhe.io.saving import check_destination, kind_at

    check_destination(path)
    if (kind := kind_at(path)) in ("cloud key", "public key"):
        advice = f"This file holds a {kind}. Choose another name, or delete it first"
        raise FileExistsError(errno.EEXIST, advice, str(path))
    with suppress(OSError):  # either may be no file
        if os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno())):
            raise typer.BadParameter(f"{str(path)!r} is standard input, and would be overwritten.")


def check_key_output(path: Path, overwrite: bool, is_secret: bool = False) -> None:
    from inspan.fhe.io.saving import check_destination

    if path.exists() and not overwrite:
        advice = "This file exists. Choose another name, or pass --overwrite"
        raise FileExistsError(errno.EEXIST, advice, str(path))
    check_destination(path, for_secret_key=is_secret)


def check_distinct(written: Sequence[Path], kept: Sequence[Path] = ()) -> None:
    seen = {os.path.realpath(path) for path in kept}
    for path in written:
        if str(path) == "-":
            raise typer.BadParameter(
                "Expected a file's name: nothing is written to standard output."
            )
        if os.path.realpath(path) in seen:
            raise typer.BadParameter(f"{str(path)!r} is named twice, and would be overwritten.")
        seen.add(os.path.realpath(path))


def save_together(things: Mapping[Path, Any], overwrite: bool = True) -> None:
    """Writes all to temporary files first, so that a failure changes none of the paths."""
    from inspan.fhe import SecretKey
    from inspan.fhe.io.atomic import staged

    with ExitStack() as stack:
        renames = []
        for path, thing in things.items():
            thing.save(content := io.BytesIO())
            temporary = staged(path, content.getvalue(), isinstance(thing, SecretKey), overwrite)
            renames.append(stack.enter_context(temporary))
        for put_in_place in renames:
            put_in_place()
