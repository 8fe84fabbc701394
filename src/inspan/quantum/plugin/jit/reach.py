"""Finding what a function can reach other than through its arguments.

The search follows closures and the globals that the code names. Within objects, it follows the
attributes that any of that code names.
"""

import dis
import sys
import sysconfig
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import pennylane as qml
import torch
from pennylane.transforms.core import BoundTransform, Transform

from inspan.quantum.plugin.convert.algebra import is_word
from inspan.quantum.plugin.device import SimulatorDevice
from inspan.quantum.plugin.tracing.calls import names_in

ATOMS = (bool, int, float, complex, str, bytes, range, type(None), np.generic)
MISSING = object()  # what a place holds before it is set

_FRAMEWORKS = names_in("inspan pennylane torch numpy scipy jax jaxlib autograd autoray")
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_IMPLICIT_NAMES = names_in("__call__ __getitem__ __getattr__ __iter__ __len__ forward")
_HOOKS = names_in("_forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks")
_MODULE_TABLES = "_parameters", "_buffers", "_modules"
# The attributes through which a framework's objects hold what is the user's.
_ATTRIBUTES: dict[type, Iterable[str]] = {
    qml.QNode: names_in(
        "func device diff_method execute_kwargs _interface _shots _compile_pipeline"
    ),
    SimulatorDevice: ["_transforms"],
    qml.NoiseModel: ["_model_map", "_meas_map", "_metadata"],
    qml.BooleanFn: ["fn"],
    qml.CompilePipeline: ["_compile_pipeline"],
    BoundTransform: ["_transform", "_args", "_kwargs"],
    Transform: ["_tape_transform"],
    qml.tape.QuantumScript: ["_ops", "_measurements"],
    qml.measurements.MeasurementProcess: ["obs", "_eigvals"],
    qml.qnn.TorchLayer: ["qnode", "qnode_weights"],
    UserDict: ["data"],
    UserList: ["data"],
    ChainMap: ["maps"],
}
# Each call of `qml.noise.partial_wires(...)` writes its wires into this dictionary.
_PARTIAL_WIRES_ARGUMENTS = "partial_wires.<locals>._partial", "arg_params"
_NO_ATTRIBUTES: dict[str, Any] = {}

_Namespace = dict[Any, Any] | type


class Place(NamedTuple):
    """A variable, an attribute or an entry, which could be bound to another object."""

    name: str
    get: Callable[[Any, Any, Any], Any]  # as `getattr` or `dict.get`
    owner: Any
    key: Any

    @property
    def identity(self) -> Hashable:
        return id(self.owner), self.key

    @property
    def is_size(self) -> bool:
        return self.get is _size_of

    def read(self) -> Any:
        return self.get(self.owner, self.key, MISSING)


class _Names(NamedTuple):
    of_globals: frozenset[str]
    of_attributes: frozenset[str]
    of_modules: frozenset[str]


class Reach:
    def __init__(self, roots: Iterable[Any]) -> None:
        self.places: list[Place] = []
        self.objects: dict[int, tuple[str, Any]] = {}  # by id, each with a name that leads to it
        self._waiting = [("an argument", root) for root in roots]
        self.attributes = set(_IMPLICIT_NAMES)  # the names in all the code that was reached
        self._namespaces: list[tuple[_Namespace, set[str]]] = []  # with the names followed
        self._package: str | None = None  # of the first function that is the user's
        self._search(self.attributes.__contains__)
        self.named = list(self.objects.values())
        if not self.attributes.isdisjoint({"getattr", "vars", "__dict__"}):
            self._search(lambda name: not str(name).startswith("__"))

    def _search(self, is_wanted: Callable[[str], bool]) -> None:
        while True:
            for namespace, followed in self._namespaces:
                names = set(filter(is_wanted, _entries_of(namespace).keys() - followed))
                followed |= names
                self._follow(namespace, names)
            if not self._waiting:
                return
            while self._waiting:
                self._visit(*self._waiting.pop())

    def _add_names(self, namespace: _Namespace) -> None:
        """Follows those of its entries that the code names, now or once more code is found."""
        self._namespaces.append((namespace, set()))

    def _add_attributes(self, namespace: _Namespace) -> None:
        self._add_names(namespace)
        # A new attribute may hide one of a class.
        self.places.append(Place("an attribute", _size_of, namespace, _size_of))

    def _follow(self, namespace: _Namespace, keys: Iterable[Any], name: str = "") -> None:
        get = _class_entry if isinstance(namespace, type) else dict.get
        for key in keys:
            if key in _entries_of(namespace):
                self._add(Place(name or key, get, namespace, key))

    def _add(self, place: Place) -> None:
        self.places.append(place)
        self._waiting.append((place.name, place.read()))

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, ATOMS) or id(value) in self.objects:
            return
        self.objects[id(value)] = name, value
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, qml.operation.Operator):
            self._visit_operator(name, value)
        elif isinstance(value, ModuleType):
            if self._is_users(value.__name__, getattr(value, "__file__", None)):
                self._add_names(vars(value))
        elif isinstance(value, type):
            self._visit_class(value)
        else:
            if isinstance(value, dict):
                self._follow(value, list(value), name=name)
                self.places.append(Place(name, _size_of, value, _size_of))
            self._waiting += ((name, part) for part in _parts_of(value))
            if not isinstance(value, np.ndarray | torch.Tensor):
                self._visit_instance(value)

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if (code.co_qualname, name) == _PARTIAL_WIRES_ARGUMENTS:
                self._follow(cell.cell_contents, cell.cell_contents.keys() - {"wires"})
            elif _is_filled(cell):
                self._add(Place(name, getattr, cell, "cell_contents"))
        module = str(function.__globals__.get("__name__"))
        if _is_frameworks(module):
            return
        names = _names_of(code)
        self.attributes |= names.of_attributes
        if self._is_users(module, code.co_filename, is_function=True):
            self._follow(function.__globals__, names.of_globals)
            self._waiting += ((name, sys.modules.get(name)) for name in names.of_modules)
            self._waiting += [("a default", (function.__defaults__, function.__kwdefaults__))]
            self._add_names(vars(function))

    def _visit_operator(self, name: str, op: qml.operation.Operator) -> None:
        """Its numbers may change, but its structure cannot."""
        own = vars(op)
        self._waiting.append((name, type(op)))
        self._follow(own, ["scalar"] + [each for each in ("data", "_data") if own.get(each)])
        inner = [*own.get("operands", ()), *own.get("_hyperparameters", {}).values()]
        if isinstance(own.get("_coeffs"), torch.Tensor):  # The operands hold views of it.
            inner.append(own["_coeffs"])
        self._waiting += ((name, each) for each in inner if not is_word(each))

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if not _is_frameworks(str(base.__module__)):
                self._add_attributes(base)
                if issubclass(kind, qml.operation.Operator):  # PennyLane calls its methods.
                    methods = [name for name, entry in vars(base).items() if _is_method(entry)]
                    self._follow(base, methods)

    def _visit_instance(self, value: Any) -> None:
        own, kind = getattr(value, "__dict__", None), type(value)
        own = own if isinstance(own, dict) else _NO_ATTRIBUTES
        self._waiting.append((kind.__name__, kind))
        for base in kind.__mro__:
            self._follow(own, _ATTRIBUTES.get(base, ()))
            for slot in (
                vars(base).get("__slots__", ()) if not _is_frameworks(base.__module__) else ()
            ):
                self._add(Place(slot, getattr, value, slot))
        if isinstance(value, torch.nn.Module):
            self._visit_module(value)
        elif kind.__module__.startswith(("numpy", "scipy")):  # Their code is not read.
            self._follow(own, list(own))
        elif not kind.__module__.startswith(("pennylane", "inspan")) and own is not _NO_ATTRIBUTES:
            self._add_attributes(own)
        self._follow(own, ["__wrapped__"])

    def _visit_module(self, module: torch.nn.Module) -> None:
        """Torch's own code is not read, so all that one of its modules holds counts."""
        own = vars(module)
        self._follow(own, ["training", *_HOOKS])
        bases = set(type(module).__mro__) - {torch.nn.Module}
        if any(base.__module__.startswith("torch.") for base in bases):
            self._follow(own, [*_MODULE_TABLES, *(n for n in own if not n.startswith("_"))])
        else:
            for table in _MODULE_TABLES:
                self._add_names(own[table])
        self._add_attributes(own)

    def _is_users(self, module: str, file: str | None, is_function: bool = False) -> bool:
        """Installed packages' globals are taken as fixed, but for those of the QNode's own."""
        package = module.partition(".")[0]
        if _is_frameworks(module):
            return False
        if is_function and self._package is None:
            self._package = package
        return package == self._package or not (file or "").startswith(_INSTALLED)


def _entries_of(namespace: _Namespace) -> Mapping[Any, Any]:
    return vars(namespace) if isinstance(namespace, type) else namespace


def _class_entry(kind: Any, name: str, default: Any) -> Any:
    return vars(kind).get(name, default)


def _size_of(namespace: _Namespace, *_: Any) -> int:
    return len(_entries_of(namespace))


def _is_frameworks(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _FRAMEWORKS or package in sys.stdlib_module_names


def _is_method(entry: Any) -> bool:
    return isinstance(entry, FunctionType | staticmethod | classmethod | property | cached_property)


def _is_filled(cell: Any) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True


def _parts_of(value: Any) -> Iterator[Any]:
    match value:
        case tuple() | list() | set() | frozenset() | deque():
            yield from value
        case np.ndarray() if value.dtype == object:
            yield from np.asarray(value).flat
        case qml.NoiseModel():
            yield from (*value.model_map, *value.meas_map)
        case partial():
            yield from (value.func, value.args, value.keywords)
        case MethodType():
            yield from (value.__func__, value.__self__)
        case property():
            yield value.fget
        case cached_property():
            yield value.func
        case staticmethod() | classmethod():
            yield value.__func__


@lru_cache(maxsize=1024)
def _names_of(code: CodeType) -> _Names:
    instructions = list(dis.get_instructions(code))
    of_globals, of_modules = (
        {each.argval for each in instructions if each.opname == opname}
        for opname in ("LOAD_GLOBAL", "IMPORT_NAME")
    )
    if "globals" in of_globals:
        of_globals |= {constant for constant in code.co_consts if isinstance(constant, str)}
    inner = [_names_of(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    kinds = zip((of_globals, code.co_names, of_modules), *inner, strict=True)
    return _Names(*(frozenset().union(*names) for names in kinds))
