"""docs/api.md lists exactly the public names. Each is a promise, so that page only grows."""

import dis
import importlib
import inspect
import re
from pathlib import Path

import pytest
import typer
from torch.distributed import ReduceOp

from inspan import cli, fhe, quantum
from inspan.compat._lightning import QubitDevice

ROOT = Path(__file__).parents[1]
MODULES = [
    "inspan",
    "inspan.quantum",
    "inspan.linear",
    "inspan.fhe",
    "inspan.distributed",
    "inspan.distributed.nn",
    "inspan.compat.cublas_ops",
    "inspan.compat.nufhe",
    "inspan.compat.nufhe.operators_integer",
]
# Users get these from Inspan, so their constructors are free to change.
NOT_CONSTRUCTED = {"Team", "Group", "World", "Parameters", "SecretKey", "CloudKey", "Circuit"}
NOT_CONSTRUCTED |= {"EncryptedBits", "EncryptedIntegers", "Packed", "PublicKey"}
NOT_CONSTRUCTED |= {"LweSampleArray", "NuFHESecretKey", "NuFHECloudKey"}
# Members of Parameters that only the engine's other modules read.
NOT_FOR_USERS = {
    "bootstrap",
    "key_switch",
    "extracted_dimension",
    "glwe_size",
    "lwe_size",
}
SHORT_DEFAULTS = {
    repr(fhe.DEFAULT): "DEFAULT",
    repr(ReduceOp.SUM): "SUM",
    repr(print): "print",
    "<class 'numpy.complex128'>": "numpy.complex128",
    "datetime.timedelta": "timedelta",
}


def documented():
    """By heading, the code in the tables' first columns. `.name` belongs to the class before it."""
    sections = {}
    for section in (ROOT / "docs" / "api.md").read_text(encoding="utf-8").split("\n## ")[1:]:
        names = sections[section.partition("\n")[0].strip("`")] = []
        for code in re.findall("`(.*?)`", "".join(re.findall(r"(?m)^\|(.*?)\|", section))):
            if not code.startswith("."):
                owner = code.partition("(")[0]
            names.append(owner + code if code.startswith(".") else code)
    return {heading: sorted(names) for heading, names in sections.items()}


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]


def spell(parameters):
    text = str(inspect.Signature(parameters))
    for long, short in SHORT_DEFAULTS.items():
        text = text.replace(long, short)
    return text.replace("'", '"')


def members_of(cls):
    """Its public methods and attributes, less those that torch's classes define."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("inspan.")]
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    for base in ours:
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            steps = dis.get_instructions(constructor)
            names |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    inherited = {name for base in cls.__mro__ if base not in ours for name in vars(base)}
    names -= NOT_FOR_USERS if cls is fhe.Parameters else set()
    return sorted(name for name in names - inherited if not name.startswith("_"))


def entries_of(name, value):
    is_class = inspect.isclass(value)
    is_bare = is_class and (name in NOT_CONSTRUCTED or issubclass(value, Exception))
    yield name + spell(parameters_of(value)) if callable(value) and not is_bare else name
    for member in members_of(value) if is_class else ():
        yield from entries_of(f"{name}.{member}", getattr(value, member, None))


def usages_of(name, command):
    for word, each in getattr(command, "commands", {}).items():
        yield from usages_of(f"{name} {word}", each)
    if hasattr(command, "commands") and not command.params:
        return
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    words = [each.name.upper() + "..." * (each.nargs < 0) for each in arguments]
    options = ["/".join(each.opts) for each in command.params if each not in arguments]
    yield " ".join([name, *words, *options])


def test_the_page_has_every_public_module():
    compat = (ROOT / "src" / "inspan" / "compat").glob("[!_]*")
    assert {f"inspan.compat.{path.stem}" for path in compat} <= set(MODULES)
    assert documented().keys() == {
        *MODULES,
        "inspan.qubit",
        "inspan.mixed",
        "Variables",
        "The command",
    }


@pytest.mark.parametrize("name", MODULES)
def test_names_and_signatures(name):
    module = importlib.import_module(name)
    entries = [
        entry for each in module.__all__ for entry in entries_of(each, getattr(module, each))
    ]
    assert documented()[name] == sorted(entries)


def test_the_arguments_of_the_device():
    parameters = parameters_of(QubitDevice)
    assert [each for each in parameters if each.name != "mpi"] == parameters_of(quantum.QubitDevice)
    signature = spell(parameters).removeprefix("(")
    assert documented()["inspan.qubit"] == [f'qml.device("inspan.qubit", {signature}']
    signature = spell(parameters_of(quantum.MixedDevice)).removeprefix("(")
    assert documented()["inspan.mixed"] == [f'qml.device("inspan.mixed", {signature}']


def test_the_variables():
    code = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("src/inspan/**/*.py"))
    assert documented()["Variables"] == sorted(set(re.findall(r'"(INSPAN_[A-Z_]+)"', code)))


def test_the_command():
    usages = usages_of("inspan", typer.main.get_command(cli.app))
    assert documented()["The command"] == sorted(usages)
