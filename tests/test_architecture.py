"""The rules of docs/architecture.md."""

import ast
import re
import subprocess
import sys
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src" / "inspan"
ENGINES = {"quantum", "linear", "fhe"}
FRONTS = {"cli", "compat"}
# Within each of these packages, an entry may import only those before it.
LAYERS = {
    "quantum": "ir compiler backends statevector scheduling simulator plugin",
    "quantum/plugin": "torch_capture autograd_entries tracing convert measure gradients compilers "
    "mcm_method options result_cache preprocess traced_tapes device jit metric selfcheck",
    "linear": "activations precisions projection epilogue validation call_cache backends "
    "snapshots kept_plans operators gradients autograd functional bare dataflow conversion "
    "parallel modules fusing selfcheck",
    "fhe": "errors parameters scheme io backends runtime circuits arrays keys evaluator loading "
    "sharing selfcheck",
    "distributed": "errors transports runtime collectives p2p team startup backend nn training",
}
MAX_ENTRIES = 14  # at the top of `quantum` and of `fhe`
MODULES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.glob("*/**/*.py"))


@cache
def imports_of(module):
    return list(_imports_of(module))


def _imports_of(module):
    for node in ast.walk(ast.parse((PACKAGE / module).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules_imported_by(module):
    """Inspan's own, wherever in the file the import stands."""
    for name in imports_of(module):
        if name.startswith("inspan."):
            path = Path(*name.split(".")[1:])
            files = (f for p in (path, path.parent) for f in (f"{p}.py", p / "__init__.py"))
            yield next(Path(file) for file in files if (PACKAGE / file).exists())


def importers_of(*prefixes):
    dotted = tuple(f"{prefix}." for prefix in prefixes)
    return {m for m in MODULES if any(f"{name}.".startswith(dotted) for name in imports_of(m))}


@pytest.mark.parametrize("part", sorted(FRONTS | ENGINES | {"distributed"}))
def test_imports_run_one_way(part):
    allowed = {part} if part in FRONTS else {part, *FRONTS}
    assert {module.parts[0] for module in importers_of(f"inspan.{part}")} <= allowed


def entry_of(module, package):
    """The file or folder at the top of `package` that holds `module`, if any does."""
    is_inside = module.is_relative_to(package)
    return Path(module.relative_to(package).parts[0]).stem if is_inside else None


@pytest.mark.parametrize("package", LAYERS)
def test_folders_import_only_those_before_them(package):
    order = [None, *LAYERS[package].split(), "__init__"]
    assert {entry_of(module, package) for module in MODULES} == set(order)
    upward = [
        f"{module} imports {imported}"
        for module in MODULES
        for imported in modules_imported_by(module)
        if entry_of(module, package)
        and order.index(entry_of(imported, package)) > order.index(entry_of(module, package))
    ]
    assert not upward


@pytest.mark.parametrize("package", ["quantum", "fhe"])
def test_an_engines_top_fits_on_a_screen(package):
    assert len({entry_of(module, package) for module in MODULES} - {None}) <= MAX_ENTRIES


@pytest.mark.parametrize("part", sorted({module.parts[0] for module in MODULES}))
def test_no_imports_form_a_cycle(part):
    graph = {m: set(modules_imported_by(m)) for m in MODULES if m.parts[0] == part}
    assert set(TopologicalSorter(graph).static_order()) >= graph.keys()


def test_only_back_ends_know_numba_or_cuda():
    compilers = "numba", "llvmlite", "cuda", "torch.cuda"
    wrappers = "inspan.core.cuda", "inspan.core.cpu.jit", "inspan.core.cpu.simd"
    wrappers += "inspan.core.cpu.complex_vectors", "inspan.core.cpu.gathers"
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


def test_the_files_that_the_page_names_exist():
    page = (PACKAGE.parents[1] / "docs" / "architecture.md").read_text(encoding="utf-8")
    page += (PACKAGE.parents[1] / "docs" / "extending.md").read_text(encoding="utf-8")
    names = set(re.findall(r"`([\w/*]+\.(?:py|cuh?))`", page))
    folders = PACKAGE, PACKAGE.parents[1] / "tests"
    assert len(names) > 50
    missing = [n for n in names if not any(any(f.rglob(n.removeprefix("tests/"))) for f in folders)]
    assert not missing
