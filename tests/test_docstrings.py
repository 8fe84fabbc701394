"""`help()` explains every public name, and its examples run."""

import doctest
import importlib
import inspect
import re
import subprocess
import sys
import typing

import pytest

from inspan.compat._lightning import QubitDevice
from tests.distributed import jobs
from tests.test_api import MODULES, NOT_CONSTRUCTED, ROOT, members_of

WITH_EXAMPLES = [
    path for path in sorted(ROOT.glob("src/inspan/**/*.py")) if ">>> " in path.read_text("utf-8")
]


def public_objects():
    yield "inspan.qubit", QubitDevice
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            if not getattr(value, "__module__", "").startswith("inspan") or not callable(value):
                continue
            yield f"{module.__name__}.{name}", value
            for member in members_of(value) if inspect.isclass(value) else ():
                each = inspect.getattr_static(value, member, None)
                if isinstance(each, property | classmethod | staticmethod) or callable(each):
                    yield f"{module.__name__}.{name}.{member}", getattr(value, member)


PUBLIC = dict(public_objects())


def arguments_of(name, value):
    is_class = inspect.isclass(value)
    is_bare = is_class and (name.split(".")[-1] in NOT_CONSTRUCTED or issubclass(value, Exception))
    if is_bare or not callable(value):
        return []
    return [each for each in inspect.signature(value).parameters if each not in ("self", "cls")]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_names_every_argument(name):
    value = PUBLIC[name]
    text = value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)
    assert text
    assert not [each for each in arguments_of(name, value) if not re.search(rf"\b{each}\b", text)]


def test_no_public_function_returns_any():
    functions = {name: value for name, value in PUBLIC.items() if inspect.isfunction(value)}
    vague = [
        name
        for name, function in functions.items()
        for form in typing.get_overloads(function) or [function]
        if inspect.get_annotations(form).get("return", "Any") in (typing.Any, "Any")
    ]
    assert functions
    assert not vague


@pytest.mark.slow
def test_the_examples_run():
    """They get a process of their own, since some start a process group."""
    names = [".".join(p.relative_to(ROOT / "src").with_suffix("").parts) for p in WITH_EXAMPLES]
    command = [sys.executable, "-m", "tests.test_docstrings", *names]
    result = subprocess.run(
        command, cwd=ROOT, env=jobs.environment(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert {"quantum", "linear", "fhe", "distributed", "core"} <= {n.split(".")[1] for n in names}


if __name__ == "__main__":
    modules = (importlib.import_module(name.removesuffix(".__init__")) for name in sys.argv[1:])
    counts = [doctest.testmod(module, optionflags=doctest.ELLIPSIS) for module in modules]
    sys.exit(any(failed or not attempted for failed, attempted in counts))
