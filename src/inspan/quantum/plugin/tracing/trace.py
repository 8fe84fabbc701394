"""The recording of one call. That call really runs, so its result is the caller's result."""

import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NoReturn

import autograd.numpy
import numpy as np
import torch
from autograd.tracer import getval, isbox

from inspan.quantum.plugin.tracing import calls, guards
from inspan.quantum.plugin.tracing.errors import TracedValueError, UnreplayableError
from inspan.quantum.plugin.tracing.graph import Graph, Node, Origin, Variable, mapped
from inspan.quantum.plugin.tracing.guards import Reader
from inspan.quantum.plugin.tracing.writes import Writes, owner_of, targets_of


class Proxy:
    """Stands for a value that is no tensor. Tensors are known by their identity instead."""

    __slots__ = ("trace", "variable")

    def __init__(self, trace: "Trace", variable: Variable) -> None:
        self.trace, self.variable = trace, variable


def sample_of(leaf: Any) -> Any:
    return leaf.variable.sample if isinstance(leaf, Proxy) else leaf


class _Current(threading.local):
    trace: "Trace | None" = None


_current = _Current()


def active_trace() -> "Trace | None":
    return _current.trace


class Trace:
    def __init__(
        self,
        proxy_for: Callable[["Trace", Variable], Proxy],
        is_closed_over: Callable[[torch.Tensor], bool],
    ) -> None:
        self.failure: Exception | None = None  # Libraries may swallow or translate exceptions.
        # PennyLane may drop a gate by its value, but only if that needs no gradient.
        self.depends_on_gradient_flags = False
        self.has_object_arrays = False
        self.nbytes = 0  # of the tables that its calls hold
        self._proxy_for, self._is_closed_over = proxy_for, is_closed_over
        self._is_grad_enabled = torch.is_grad_enabled()
        self._numbers = count()
        self._arguments: list[Variable] = []
        self._effects: list[Variable] = []
        self._tensors: dict[int, Variable] = {}
        self._object_arrays: dict[int, tuple[list[Any], Variable, np.ndarray]] = {}
        self._guarded: set[int] = set()
        self.writes = Writes()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Gradients are on meanwhile, so that code which turns them off shows."""
        with torch.enable_grad():
            _current.trace = self
            try:
                yield
            finally:
                _current.trace = None

    @contextmanager
    def suspended(self) -> Iterator[None]:
        before, _current.trace = _current.trace, None
        try:
            yield
        finally:
            _current.trace = before

    def argument(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):  # The caller may pass one tensor twice.
            value = value.view_as(value) if torch.is_grad_enabled() else value.detach()
        self._arguments.append(self._variable(value, Origin.ARGUMENT))
        return self._stand_in(self._arguments[-1])

    def template_of(self, output: Any) -> Any:
        """The function's output, with variables for its leaves."""
        return mapped(self._output_leaf, output)

    def finish(self, template: Any) -> tuple[Graph, Any]:
        """The graph, and the traced call's own output."""
        graph = Graph(self._arguments, template, self._effects)
        # The QNode keeps its last tape, whose proxies keep this object.
        self._arguments, self._effects, self._tensors, self._object_arrays = [], [], {}, {}
        self.writes = Writes()
        return graph, _samples(template)

    def fail(self, error: Exception) -> NoReturn:
        self.failure = self.failure or error
        raise error

    def variable_of(self, value: Any) -> Variable | None:
        """None for a constant that is neither a tensor nor traced."""
        if isinstance(value, Proxy):
            return value.variable if value.trace is self else None
        if isinstance(value, torch.Tensor):
            return self._tensors.get(id(value)) or self._close_over(value)
        return self._gathered(value) if _holds_proxies(value) else None

    def tensors_from_arguments(self) -> dict[int, Variable]:
        """By their ids."""
        tensors = self._tensors.items()
        return {key: each for key, each in tensors if self.origin_of(each) >= Origin.ARGUMENT}

    def origin_of(self, variable: Variable) -> Origin:
        return self.writes.origin_of(variable)

    def call(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        keeps_numbers: bool = False,
    ) -> Any:
        """Makes a call and records it. Returns what stands for its result.

        A result that is no array leaves the trace, as that of `item` does, unless `keeps_numbers`.
        """
        node = self._node(function, args, kwargs)
        for target in targets_of(node):
            self._before_writing(target)
        result = self._run(node)
        if result is NotImplemented:
            return result
        writes = calls.writes_in_place(node)
        if not (writes or keeps_numbers or _holds_arrays(result)):
            return self._guard_reading(node, result)
        variable = self._record(node, result)
        if writes:
            self.writes.add(variable)
            self._effects.append(variable)
        elif calls.may_vary_in_shape(node, result):
            self._guard(guards.same_shapes(result), variable)
        return None if result is None else self._stand_in(variable)

    def call_opaque(self, function: Callable[..., Any], operands: Sequence[Variable]) -> Any:
        """As `call`, for a simulation, whose results may differ at every call."""
        node = Node(function, tuple(operands), {})
        return self._stand_in(self._variable(self._run(node), Origin.SIMULATION, node))

    def ask(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Makes a call that depends on shapes and types alone, so it needs no record."""
        with self.suspended():
            return function(*mapped(sample_of, args), **mapped(sample_of, kwargs))

    def type_of(self, proxy: Proxy) -> type:
        """For a test of its type by the user. Numbers and arrays of no dimensions share a key."""
        self._guard(guards.same_reading(type, type(proxy.variable.sample)), proxy.variable)
        return type(proxy.variable.sample)

    def describe(self, value: Any) -> str:
        """PennyLane hashes gates by printed numbers, so those that just happen to agree differ."""
        variable = self.variable_of(value)
        assert variable
        with self.suspended():
            if self.origin_of(variable) is Origin.CONSTANT:
                return repr(variable.sample)
            return f"Traced<{variable.number}>(shape={calls.shape_of(variable.sample)})"

    def read(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Makes a call whose result leaves the trace, as that of `bool` or `float` does."""
        node = self._node(function, args, kwargs)
        return self._guard_reading(node, self._run(node))

    def _guard_reading(self, node: Node, result: Any) -> Any:
        origin = max(map(self.origin_of, node.inputs), default=Origin.CONSTANT)
        if origin is Origin.CONSTANT:
            return result
        if origin >= Origin.ARGUMENT:
            reader, name = guards.current_reader()
            if reader is Reader.USER:
                self.fail(TracedValueError(name, node.name))
            if reader is Reader.BASIS_STATE and isinstance(result, np.ndarray):
                self._guard(guards.only_bits, *node.inputs)
                return result
            # A test of a value loses no gradient, but the value itself would.
            is_trained = any(calls.needs_gradient(each.sample) for each in node.inputs)
            if origin is Origin.SIMULATION or (is_trained and not isinstance(result, bool)):
                self.fail(UnreplayableError(f"PennyLane reads a traced value, in {name}"))
        self.depends_on_gradient_flags = True
        if tensor := self._viewed_tensor(node):
            self._guard_entries(tensor)
        else:
            self._guard(guards.same_reading(node.function, result), *node.args, **node.kwargs)
        return result

    def _before_writing(self, target: Variable) -> None:
        if (owner := owner_of(target)) is None:
            return
        if isinstance(owner, np.ndarray) or not (
            owner in self._arguments or self._is_closed_over(owner.sample)
        ):
            self.fail(UnreplayableError("it writes traced values into a NumPy array"))
        with self.suspended():
            self.writes.save(target.sample)

    def _viewed_tensor(self, node: Node | None) -> Variable | None:
        """The closed-over tensor that a call reads a part of, if it reads nothing else."""
        while node is not None and len(inputs := node.inputs) == 1:
            (variable,) = inputs
            if self.writes.may_reach(variable) or variable.origin is not Origin.OUTSIDE:
                break
            if variable.node is None:
                return variable
            node = variable.node if calls.is_pure(variable.node) else None
        return None

    def _guard_entries(self, variable: Variable) -> None:
        """One comparison serves all views of a tensor, such as a Hamiltonian's coefficients."""
        with self.suspended():
            tensor = variable.sample if variable.sample._base is None else variable.sample._base
            if id(tensor) not in self._guarded:
                self._guarded.add(id(tensor))
                self._guard(guards.same_entries(tensor), self._variable(tensor, Origin.OUTSIDE))

    def _guard(self, guard: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self.writes.reach_the_caller:  # If the guard failed, a new trace would write again.
            self.fail(UnreplayableError("it writes to an input, and then depends on a value"))
        self._effects.append(self._variable(None, Origin.CONSTANT, Node(guard, args, kwargs)))

    def _node(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Node:
        return Node(function, mapped(self._lifted, tuple(args)), mapped(self._lifted, dict(kwargs)))

    def _run(self, node: Node) -> Any:
        with self.suspended(), torch.set_grad_enabled(self._is_grad_enabled):
            return node.function(*_samples(node.args), **_samples(node.kwargs))

    def _record(self, node: Node, result: Any) -> Variable:
        with self.suspended():
            if self.has_object_arrays and _is_complex_array(result):
                # NumPy takes an array of objects for real, and would give 0 as its imaginary part.
                self.fail(
                    UnreplayableError("it mixes complex numbers with np.array of traced ones")
                )
        return self._variable(result, self._origin(node), node)

    def _origin(self, node: Node) -> Origin:
        least = Origin.CONSTANT if calls.is_pure(node) else Origin.OUTSIDE
        return max([least, *map(self.origin_of, node.inputs)])

    def _variable(self, sample: Any, origin: Origin, node: Node | None = None) -> Variable:
        return Variable(next(self._numbers), sample, origin, node)

    def _stand_in(self, variable: Variable) -> Any:
        sample = variable.sample
        if isinstance(sample, torch.Tensor):
            self._tensors[id(sample)] = variable
            return sample
        if not isinstance(whole := getval(sample), tuple | list):
            return self._proxy_for(self, variable)
        parts = [
            self._stand_in(self._variable(sample[index], variable.origin, _item(variable, index)))
            for index in range(len(whole))
        ]
        return type(whole)(*parts) if hasattr(whole, "_fields") else type(whole)(parts)

    def _lifted(self, leaf: Any) -> Any:
        if variable := self.variable_of(leaf):
            return variable
        leaf = sample_of(leaf)  # A proxy may outlive its own trace.
        if isbox(leaf) or type(leaf).__module__.startswith("jax"):
            self.fail(UnreplayableError("it closes over a value of autograd's or JAX's"))
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf  # It may be written later.

    def _output_leaf(self, leaf: Any) -> Any:
        leaf = self._lifted(leaf)
        if isinstance(leaf, np.ndarray) and leaf.dtype != object:
            return self._variable(leaf.copy(), Origin.CONSTANT, Node(type(leaf).copy, (leaf,), {}))
        if not isinstance(leaf, Variable | np.generic | int | float | complex | str | None):
            self.fail(UnreplayableError(f"it returns a {type(leaf).__name__}"))
        return leaf

    def _gathered(self, array: np.ndarray) -> Variable:
        """One variable for an array of traced scalars, while that has the same entries."""
        entries = list(np.asarray(array).flat)
        known, variable = self._object_arrays.get(id(array), ([], None))[:2]
        if not (variable and all(map(operator.is_, entries, known))):
            flat = self.call(stack, [entries], {}, keeps_numbers=True)
            variable = self.variable_of(flat.reshape(array.shape))
            assert variable
            self._object_arrays[id(array)] = entries, variable, array
        return variable

    def _close_over(self, tensor: torch.Tensor) -> Variable:
        with self.suspended():
            # Any other tensor may have been computed in this call, out of the trace's sight.
            if not (self._is_closed_over(tensor) or _wraps_an_array(tensor)):
                self.fail(
                    UnreplayableError(
                        "it uses a tensor that neither its arguments, its variables nor torch's "
                        "own functions gave it (write torch.tensor for torch.Tensor)"
                    )
                )
        self._tensors[id(tensor)] = self._variable(tensor, Origin.OUTSIDE)
        return self._tensors[id(tensor)]


def _item(variable: Variable, index: int) -> Node:
    return Node(operator.getitem, (variable, index), {})


def _samples(tree: Any) -> Any:
    return mapped(lambda leaf: leaf.sample if type(leaf) is Variable else leaf, tree)


def stack(scalars: Sequence[Any]) -> Any:
    return autograd.numpy.array(scalars)


def _holds_proxies(value: Any) -> bool:
    """PennyLane's arrays of objects wrap their entries in arrays of no dimensions."""
    if not (isinstance(value, np.ndarray) and value.dtype == object):
        return False
    return any(isinstance(each, Proxy) or _holds_proxies(each) for each in np.asarray(value).flat)


def _holds_arrays(result: Any) -> bool:
    first = result[0] if isinstance(result, tuple | list) and result else result
    return isinstance(first, torch.Tensor | np.ndarray)


def _is_complex_array(result: Any) -> bool:
    return isinstance(value := getval(result), np.ndarray | complex) and np.iscomplexobj(value)


def _wraps_an_array(tensor: torch.Tensor) -> bool:
    """True for the result of `torch.from_numpy`, which no mode intercepts."""
    return tensor.is_cpu and tensor.grad_fn is None and not tensor.untyped_storage().resizable()
