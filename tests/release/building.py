"""Building what a release consists of, and checking what it holds."""

import shutil
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Release(NamedTuple):
    tree: Path  # a copy of the checkout
    sdist: Path
    unpacked: Path  # the sdist's files
    wheel: Path


def run(*command, **options):
    """What the command prints. If it fails, that is in the error."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout


def build(folder):
    """From a copy, since setuptools would reuse what earlier builds left in the checkout."""
    tree = _copy_checkout(folder / "tree")
    sdist = _build("sdist", tree, folder)
    run("tar", "-xzf", sdist, cwd=folder)
    unpacked = folder / sdist.name.removesuffix(".tar.gz")
    return Release(tree, sdist, unpacked, _build("wheel", unpacked, folder))


def _copy_checkout(tree):
    """With work that is not yet committed, but without a user's own files at the root."""
    if (ROOT / ".git").exists():
        names = {line.partition("/")[0] for line in run("git", "ls-files", cwd=ROOT).splitlines()}
    else:
        names = {path.name for path in ROOT.iterdir() if not path.name.startswith(".")}
    kept = (names | {".gitignore"}) - {".ci"}
    ignored = shutil.ignore_patterns(*(ROOT / ".gitignore").read_text().replace("/", "").split())

    def left_out(folder, names):
        return ignored(folder, names) | (set(names) - kept if Path(folder) == ROOT else set())

    return shutil.copytree(ROOT, tree, ignore=left_out)


def _build(kind, source, folder):
    code = f"from setuptools import build_meta; print(build_meta.build_{kind}({str(folder)!r}))"
    name = run(sys.executable, "-c", code, cwd=source).splitlines()[-1]
    for leftover in [*source.glob("build"), *source.glob("src/*.egg-info")]:
        shutil.rmtree(leftover)
    return folder / name


def git_url(release):
    """Commits the copy to a new repository, so that all kinds of install have the same code."""
    folder = shutil.copytree(release.tree, release.tree.with_name("repository"))
    author = "-c", "user.name=Inspan", "-c", "user.email=inspan@example.invalid"
    for arguments in ["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Release"]:
        run("git", *arguments, cwd=folder)
    # After `inspan @`, older releases of pip refuse a URL that has no host.
    return folder.as_uri().replace("file://", "git+file://localhost")


def extras(release):
    with zipfile.ZipFile(release.wheel) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith(".dist-info/METADATA"))
        return set(message_from_bytes(wheel.read(name)).get_all("Provides-Extra"))


def files_in(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}


def check_contents(release):
    left_out = files_in(release.tree).keys() - files_in(release.unpacked).keys()
    assert not left_out, f"The sdist lacks {sorted(left_out)}; see MANIFEST.in."
    assert release.wheel.name.endswith("-py3-none-any.whl"), "The wheel is not pure Python."


def check_package(release, installed):
    """The installed package is the source, byte for byte, with its kernels and py.typed."""
    expected, found = files_in(release.tree / "src" / "inspan"), files_in(installed)
    differing = {name for name, _ in expected.items() ^ found.items()}
    assert not differing, f"These differ from the source, or are missing: {sorted(differing)}"
    assert {".cu", ".cuh", ".typed"} <= {Path(name).suffix for name in found}
