"""Filling an environment with links to distributions that are installed elsewhere.

It gets those that pip would install and no others, in a fraction of a second. So a dependency that
is not declared is missing here too. Only a real install shows that an index can supply them.
"""

import csv
import os
from functools import cache
from importlib import metadata
from itertools import accumulate

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.release.environments import SITE_PACKAGES


def link(environment, requirements, prefixes):
    """Takes each distribution from the first of the `prefixes` that has it."""
    installed = {name: prefix for prefix in reversed(prefixes) for name in _installed(prefix)}
    needed = _resolve(requirements, installed)
    for prefix in prefixes:
        ours = {name for name in needed if installed[name] == prefix}
        # A folder is linked whole, with its bytecode, unless others have files in it too.
        others = (_paths(prefix, name) for name in _installed(prefix).keys() - ours)
        shared = set().union(*others)
        for path in sorted(set().union(*(_paths(prefix, name) for name in ours))):
            folder = path.rpartition("/")[0]
            if folder and folder not in shared:
                continue
            target = environment.folder / path
            if (path in shared or target.is_dir()) and (prefix / path).is_dir():
                target.mkdir(exist_ok=True)
                shared.add(path)
            else:
                target.symlink_to(prefix / path)


def _resolve(requirements, installed):
    pending, seen = [Requirement(text) for text in requirements], set()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        assert name in installed, f"{requirement} is not installed here; run make setup."
        distribution = _installed(installed[name])[name]
        assert requirement.specifier.contains(distribution.version, prereleases=True), requirement
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                for each in map(Requirement, distribution.requires or ()):
                    if not each.marker or each.marker.evaluate({"extra": extra}):
                        pending.append(each)
    return {name for name, _ in seen}


@cache
def _installed(prefix):
    found = metadata.distributions(path=[str(prefix / SITE_PACKAGES)])
    return {canonicalize_name(each.name): each for each in found}


@cache
def _paths(prefix, name):
    """A distribution's files and all their folders, relative to its prefix."""
    rows = csv.reader((_installed(prefix)[name].read_text("RECORD") or "").splitlines())
    files = (os.path.normpath(f"{SITE_PACKAGES}/{row[0]}") for row in rows)
    return {path for file in files for path in accumulate(file.split("/"), "{}/{}".format)}
