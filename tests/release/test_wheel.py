"""The wheel with each extra alone, in linked environments. `make release` really installs them."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.distributed import jobs
from tests.release import building, linking, trials
from tests.release.environments import Environment

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return building.build(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def installed(release, tmp_path_factory):
    """The wheel alone. All environments link to it, so Numba compiles each kernel only once."""
    environment = Environment(tmp_path_factory.mktemp("wheel"))
    environment.install("--no-deps", "--no-index", release.wheel)
    return environment


def test_every_file_ships(release, installed):
    building.check_contents(release)
    building.check_package(release, installed.package)


def test_every_extra_is_tried(release):
    assert building.extras(release) - {"dev"} == trials.EXTRAS.keys() - {""}


@pytest.mark.parametrize("extra", trials.EXTRAS, ids=lambda extra: extra or "none")
def test_an_extra_alone(extra, release, installed, tmp_path):
    environment = Environment(tmp_path)
    prefixes = [installed.folder, Path(sys.prefix), jobs.ONECCL]
    linking.link(environment, trials.requirements(extra), prefixes)
    assert environment.package.resolve() == installed.package.resolve()
    shutil.copy(Path(__file__).parents[1] / "startup/sitecustomize.py", environment.package.parent)
    # Each process takes seconds to import torch, so the rest is left to `make release`.
    trials.run_examples(environment, extra, release.unpacked, ranks=1)
    if not trials.EXTRAS[extra].trials:
        trials.run_doctor(environment, extra, release.unpacked)
