"""Builds a release, and tries it as a user would: python -m tests.release

Each extra gets a new environment outside the checkout. pip installs the wheel there, and the
examples run. Then the sdist takes the wheel's place, and then a git URL.
"""

import shutil
import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tests.release import building, trials
from tests.release.environments import TORCH, Environment


class Kind(StrEnum):
    wheel = "wheel"
    sdist = "sdist"
    git = "git"


def try_extra(release, urls, extra, folder):
    environment, first = Environment(folder), None
    for kind, url in urls.items():
        environment.install(TORCH, *trials.requirements(extra, url))
        environment.pip("check")
        building.check_package(release, environment.package)
        # With the same metadata, the dependencies that stay are those of a new environment.
        (metadata,) = environment.package.parent.glob("inspan-*.dist-info/METADATA")
        first = first or metadata.read_text()
        assert metadata.read_text() == first, f"The metadata differs for {kind}."
        trials.run_doctor(environment, extra, release.unpacked)
        trials.run_examples(environment, extra, release.unpacked, ranks=2)
        shims = try_shim(release, environment, *trials.SHIMS.get(extra, ()))
        environment.pip("uninstall", "--yes", "inspan", *shims)
        print(f"ok: {kind}, with {extra or 'no extra'}", *shims, sep=", and ", flush=True)


def try_shim(release, environment, name=None, program=None):
    if name is None:
        return []
    environment.install(release.unpacked / "shims" / name)
    result = environment.run(["-c", program], release.unpacked)
    assert result.stdout == "True\n", result.stdout + result.stderr
    return [name]


def main(
    extras: Annotated[
        list[str] | None, typer.Argument(help="Only these; '' is none.", show_default="all")
    ] = None,
    kind: Annotated[Kind | None, typer.Option(help="Only this kind of install.")] = None,
) -> None:
    """Try the wheel, the sdist and a git URL. If all ran and pass, dist/ gets the first two."""
    if unknown := set(extras or ()) - trials.EXTRAS.keys():
        raise typer.BadParameter(f"Expected some of {list(trials.EXTRAS)}, but got {unknown}.")
    with tempfile.TemporaryDirectory(prefix="inspan-release-") as scratch:
        release = building.build(Path(scratch))
        building.check_contents(release)
        urls = {Kind.wheel: release.wheel.as_uri(), Kind.sdist: release.sdist.as_uri()}
        urls[Kind.git] = building.git_url(release)
        urls = {kind: urls[kind]} if kind else urls
        for extra in extras or trials.EXTRAS:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                try_extra(release, urls, extra, Path(folder))
        if not extras and not kind:
            (dist := building.ROOT / "dist").mkdir(exist_ok=True)
            for file in release.wheel, release.sdist:
                print(shutil.copy(file, dist))


if __name__ == "__main__":
    typer.run(main)
