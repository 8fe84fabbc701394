"""The rules of docs/architecture.md."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src" / "inspan"
ENGINES = {"quantum", "linear", "fhe"}
FRONTS = {"cli", "compat"}
MODULES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.glob("*/**/*.py"))


def imports_of(module):
    for node in ast.walk(ast.parse((PACKAGE / module).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def importers_of(*prefixes):
    dotted = tuple(f"{prefix}." for prefix in prefixes)
    return {m for m in MODULES if any(f"{name}.".startswith(dotted) for name in imports_of(m))}


@pytest.mark.parametrize("part", sorted(FRONTS | ENGINES | {"distributed"}))
def test_imports_run_one_way(part):
    allowed = {part} if part in FRONTS else {part, *FRONTS}
    assert {module.parts[0] for module in importers_of(f"inspan.{part}")} <= allowed


def test_only_back_ends_know_numba_or_cuda():
    compilers = "numba", "llvmlite", "cuda", "torch.cuda"
    wrappers = "inspan.core.cuda", "inspan.core.cpu.jit", "inspan.core.cpu.simd"
    wrappers += ("inspan.core.cpu.complex_vectors",)
    users = {m.parts[:2] for m in importers_of(*compilers, *wrappers) if m.parts[0] in ENGINES}
    assert users == {(engine, "backends") for engine in ENGINES}


def test_only_the_plugin_knows_pennylane():
    assert {m.parts[:2] for m in importers_of("pennylane", "autograd")} == {("quantum", "plugin")}


def test_importing_inspan_loads_and_changes_nothing():
    code = """
import sys, threading, torch
before, modules = dict(vars(torch)), set(sys.modules)
import inspan
inspan.Pool()
heavy = ("inspan.quantum", "inspan.linear", "inspan.fhe", "inspan.cli")
heavy += ("inspan.distributed", "mpi4py", "numba", "pennylane", "cuda")
assert not [name for name in set(sys.modules) - modules if name.startswith(heavy)]
assert all(vars(torch)[name] is value for name, value in before.items())
assert not torch.cuda.is_initialized() and threading.active_count() == 1
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
