"""The operations of a rewritten method: they decide, on every call, what fuses.

`dataflow/rewriting.py` explains how they are called, and what they may rely on. Any value may be an
ordinary one, and then they do what the original code did.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as global_hooks

from inspan.linear.activations import ACTIVATIONS
from inspan.linear.backends import HALF_DTYPES
from inspan.linear.conversion import projection_of
from inspan.linear.functional import are_plain, is_traced, run_group, run_layer, run_mlp
from inspan.linear.fusing.callees import SKIPPED, function_of
from inspan.linear.fusing.deferred import Chunk, Deferred, Group, Packed
from inspan.linear.fusing.verdicts import Gate, Kind, is_pure, recognise
from inspan.linear.projection import Projection, Up

_LAZY = Deferred, Chunk, Packed
_PLAIN_ITERATORS = tuple(kind.__iter__ for kind in (nn.ModuleList, nn.Sequential, list, tuple))
_HALVES: tuple[Up, Up] = "first_half", "second_half"


class Entry(NamedTuple):
    """A fused method as another one calls it, so that deferred values can pass between them."""

    function: Callable[..., Any]
    takes_deferred: bool


# For each fused method, a function that gives its entry unless its class was patched since.
ENTRIES: dict[Any, Callable[[], Entry | None]] = {}


class Flow:
    """`Rehearsal` overrides the last section's methods, to follow a call without running it."""

    def real(self, value: Any) -> Any:
        """The tensor, or whatever else a value stands for."""
        kind = type(value)
        if kind is Deferred:
            return self._compute(value) if value.value is None else value.value
        if kind is Packed:
            return self.real(value.first), *value.others
        if kind is not Chunk:
            return value
        self._settle((value,))
        return self._run(_half, value.whole.value, value.index, value.activation)

    def route(self, waiting: tuple[Any, ...], callee: Any, x: Any) -> list[Any]:
        """The argument and function for `callee(x)`. `waiting` has the other deferred values."""
        is_lazy = type(x) in _LAZY
        if (layer := self._layer_of(callee)) is not None:
            if is_lazy:
                x = self._input_from(x)
            if type(x) is Deferred or self._may_defer(x):
                return [Deferred(x, layer), kept]
            is_lazy = False
        if not is_lazy and isinstance(callee, nn.Module) and len(callee._modules) == 0:
            self._settle(waiting)
            return [x, callee]  # a norm, say, which has nothing to fuse
        function, owner = function_of(callee)
        if is_lazy and (result := self._after(x, self._kind_of(function, owner))):
            return [result, kept]
        self._settle(waiting)
        return self._entered(callee, function, owner, x)

    def sibling(self, group: Group, index: int) -> Any:
        """What the call of one of a group's layers gives."""
        if (layer := group.layers[index]) is None:
            return _taken(group, index)
        return Deferred(group.x, layer, None, None, group, index)

    def route_first(self, callee: Any, x: Any) -> list[Any]:
        """The first argument and the function for `callee(x, ...)`."""
        if is_dynamo_compiling() and type(x) not in _LAZY:
            return [x, callee]
        return self._entered(callee, *function_of(callee), x)

    def route_pair(
        self, waiting: tuple[Any, ...], callee: Any, first: Any, second: Any
    ) -> list[Any]:
        """The arguments, last first, and the function for `callee(first, second)`."""
        if type(first) in _LAZY and type(second) in _LAZY:
            kind = self._kind_of(*function_of(callee), arguments=2)
            if type(kind) is Gate and kind.arguments == 2:
                gate, up = (second, first) if kind.operand else (first, second)
                if result := _gated(self._after(gate, kind.activation), up):
                    return [None, result, kept]
        self._settle(waiting)
        return [self.real(second), *self.route_first(callee, first)]

    def callee(self, callee: Any) -> Any:
        """The function for a call that has no deferred argument."""
        return self.route_first(callee, None)[1]

    def route_formula(
        self, waiting: tuple[Any, ...], formula: Any, x: Any, owner: Any
    ) -> list[Any]:
        if type(x) in _LAZY and (result := self._after(x, self._kind_of(formula, owner, True))):
            return [result, kept]
        self._settle(waiting)
        return [self._read_by(formula, x), formula]

    def group(
        self, x: Any, callees: tuple[Any, ...], between: tuple[Any, ...], meet: bool
    ) -> Group | None:
        """The layers `callees` as a group. The modules `between` are called among them."""
        if not (self._may_defer(x) and self._may_join(x, between, meet)):
            return None
        layers: list[Projection | None] = []
        for callee in callees:
            if (layer := self._layer_of(callee)) is None:
                return None
            # In full precision, the compiler's own GEMMs take less host time than an operator.
            if layer.precision != "fp8" and is_dynamo_compiling():
                return None
            layers.append(layer)
        return Group(x, layers, [None] * len(layers))

    def size(self, value: Any, dim: int, by_method: bool) -> Any:
        """`value.size(dim)` or `value.shape[dim]`. The value stays for its one reader."""
        if _is_raw(value) and type(value.x) is not Deferred:
            return self._run(_size_of, value.x, value.layer, dim)
        self._settle((value,))
        if type(value) is Chunk:
            value = Chunk(value.whole, value.index)
        return self._run(_size, self.real(value), dim, by_method)

    def runs_code(self, items: Any) -> bool:
        """Whether a loop over `items` might run code between its iterations."""
        return getattr(type(items), "__iter__", None) not in _PLAIN_ITERATORS

    def halves(
        self, waiting: tuple[Any, ...], x: Any, method: str, size: Any, dim: Any, names: Any
    ) -> Any:
        """The two parts of `x.chunk(size, dim)` or its like; see `dataflow/splits.py`."""
        if _is_raw(x):
            x = Deferred(self.real(x.x), _alone(x).layer)
            if self._is_halving(x, method, size, dim):
                return Chunk(x, 0), Chunk(x, 1)
        self._settle(waiting)
        return self._run(_split, self.real(x), method, size, dim, names)

    def multiply(self, left: Any, right: Any) -> Any:
        gated = _gated(left, right) or _gated(right, left)
        return gated or self._run(operator.mul, self.real(left), self.real(right))

    def add(self, left: Any, right: Any) -> Any:
        if type(left) not in _LAZY and type(right) not in _LAZY:
            return self._run(operator.add, left, right)
        # The compiler adds a residual in the kernel that follows, usually a norm's, at no cost.
        if not is_dynamo_compiling():
            layer, other = (right, left) if _is_raw(right) else (left, right)
            if _is_raw(layer):
                layer, residual = _alone(layer), self.real(other)
                if self._is_residual(residual):
                    return self._compute(layer, residual)
                left, right = (residual, layer) if layer is right else (layer, residual)
        return self._run(operator.add, self.real(left), self.real(right))

    def pack(self, first: Any, *others: Any) -> Any:
        return Packed(first, others) if type(first) in _LAZY else (first, *others)

    def unpack(self, value: Any) -> Any:
        """A sequence, of which the first item may be deferred."""
        return (value.first, *value.others) if type(value) is Packed else self.real(value)

    def _after(self, x: Any, kind: Any) -> Any:
        """The deferred value that an elementwise function makes of x, or None."""
        if kind is None or type(x) is Packed:
            return None
        if kind in ACTIVATIONS:
            before = None
        elif kind == "identity":
            return x
        elif kind == "square":
            kind, before = "relu_squared", "relu"
        else:
            return self._gated_halves(x, kind) if type(kind) is Gate else None
        if x.activation != before:
            return None
        if type(x) is Chunk:
            return Chunk(x.whole, x.index, kind)
        if x.up is not None or not _is_open(x):
            return None
        # A second layer that has an activation gains more from fusing with that.
        return Deferred(self.real(x.x), _alone(x).layer, kind)

    def _gated_halves(self, x: Any, gate: Gate) -> Deferred | None:
        if gate.arguments != 1 or not (_is_raw(x) and self._is_halving(x, "chunk", 2, -1)):
            return None
        return Deferred(self.real(x.x), _alone(x).layer, gate.activation, _HALVES[1 - gate.operand])

    def _input_from(self, x: Any) -> Any:
        """A hidden layer stays deferred, so that its backward pass fuses with the next layer's."""
        is_hidden = type(x) is Deferred and x.activation is not None and x.value is None
        return x if is_hidden else self.real(x)

    def _entered(self, callee: Any, function: Any, owner: Any, x: Any) -> list[Any]:
        is_lazy = type(x) in _LAZY
        # The compiler gains only from what a callee fuses with its argument.
        entry = self._entry(function, owner) if is_lazy or not is_dynamo_compiling() else None
        if entry is None:
            return [self._read_by(callee, x) if is_lazy else x, callee]
        return [x if entry.takes_deferred else self.real(x), partial(entry.function, owner)]

    def _settle(self, values: tuple[Any, ...]) -> None:
        """Computes deferred values in place, since other code is about to run."""
        for value in values:
            if type(value) is Packed:
                self._settle((value.first,))
            elif type(value) is Chunk:
                self._settle((value.whole,))
            elif type(value) is Deferred and value.value is None:
                value.value = self.real(value)
                value.x = value.group = None

    def _compute(self, value: Deferred, residual: Tensor | None = None) -> Any:
        x, group = value.x, value.group
        if group is not None:
            layers = group.layers
            places = [index for index in range(len(layers)) if layers[index] is not None]
            if layers[value.index] is not None and len(places) > 1:
                results = self._run(run_group, x, [layers[index] for index in places])
                for order, index in enumerate(places):
                    layers[index], group.results[index] = None, results[order]
                group.x = None
            if layers[value.index] is None:
                return _taken(group, value.index)
        if type(x) is Deferred:
            return self._run(run_mlp, x.x, x.layer, x.activation, x.up, value.layer, residual)
        return self._run(run_layer, x, value.layer, value.activation, value.up, residual)

    # What follows touches modules and tensors.

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def _read_by(self, reader: Any, x: Any) -> Any:
        return self.real(x)

    def _layer_of(self, callee: Any) -> Projection | None:
        layer = projection_of(callee)
        return None if layer is None or SKIPPED in callee.__dict__ else layer

    def _kind_of(
        self, function: Any, owner: Any, is_formula: bool = False, arguments: int = 1
    ) -> Kind:
        return recognise(function, owner)

    def _entry(self, function: Any, owner: Any) -> Entry | None:
        """Global hooks and exporters must see each module that is called."""
        find = ENTRIES.get(function)
        if find is None or not isinstance(owner, nn.Module) or is_traced():
            return None
        return None if global_hooks._has_any_global_hook() else find()

    def _may_defer(self, x: Any) -> bool:
        """Without kernels for the dtype, the user's own code gives the user's own results."""
        if type(x) is not Tensor and type(x) is not nn.Parameter:
            return False
        return x.dtype in HALF_DTYPES or torch._C._is_any_autocast_enabled()

    def _may_join(self, x: Any, between: tuple[Any, ...], meet: bool) -> bool:
        """A group is one node to autograd, which must not tie together what was independent."""
        if torch.is_grad_enabled() and not (meet and isinstance(x, Tensor) and x.requires_grad):
            return False
        return len(between) == 0 or all(map(is_pure, between))

    def _is_residual(self, value: Any) -> bool:
        """A sum takes its strides from its operands, and the kernels' results are contiguous."""
        return are_plain(value) and value.is_contiguous()

    def _is_halving(self, x: Deferred, method: str, size: Any, dim: Any) -> bool:
        if type(dim) is not int or (dim != -1 and dim != x.x.dim() - 1):
            return False
        half, odd = divmod(x.layer.shape[0], 2)
        is_list = method == "split" and isinstance(size, (list, tuple))
        sizes = tuple(size) if is_list else (size, size)
        wanted = 2 if method in ("chunk", "tensor_split") else half
        is_halving = all(type(each) is int and each == wanted for each in sizes)
        return is_halving and len(sizes) == 2 and half > 0 and not odd


def kept(value: Any, *ignored: Any) -> Any:
    """The function to call when the route has made the result already."""
    return value


def _is_raw(value: Any) -> bool:
    return type(value) is Deferred and value.activation is None and _is_open(value)


def _is_open(value: Deferred) -> bool:
    """Whether it has not been computed, by itself or with its group."""
    group = value.group
    return value.value is None and (group is None or group.layers[value.index] is not None)


def _taken(group: Any, index: int) -> Any:
    result, group.results[index] = group.results[index], None
    return result


def _alone(value: Deferred) -> Deferred:
    """Takes a layer that has no result yet out of its group."""
    if value.group is not None:
        value.group.layers[value.index], value.group = None, None
    return value


def _gated(gate: Any, up: Any) -> Deferred | None:
    if type(gate) is Chunk and type(up) is Chunk:
        whole = gate.whole
        if whole is up.whole and whole.value is None and gate.activation and not up.activation:
            return Deferred(whole.x, whole.layer, gate.activation, _HALVES[up.index])
    elif type(gate) is Deferred and _is_raw(up):
        is_activated = gate.activation is not None and gate.up is None and gate.value is None
        if is_activated and gate.x is up.x:
            return Deferred(gate.x, gate.layer, gate.activation, _alone(up).layer)
    return None


def _half(whole: Tensor, index: int, activation: Any) -> Tensor:
    size = whole.shape[-1] // 2  # autograd lets a slice be changed in place, but not a chunk
    return ACTIVATIONS[activation].apply(whole.narrow(-1, index * size, size))


def _size_of(x: Tensor, layer: Projection, dim: int) -> int:
    return layer.shape[0] if dim in (-1, x.dim() - 1) else x.size(dim)


def _size(x: Any, dim: int, by_method: bool) -> Any:
    return x.size(dim) if by_method else x.shape[dim]


def _split(x: Any, method: str, size: Any, dim: Any, names: tuple[str, ...]) -> Any:
    if method == "slices":
        return x[..., :size], x[..., size:]
    given, count = (size, dim), 2 - len(names)
    return getattr(x, method)(*given[:count], **dict(zip(names, given[count:], strict=True)))


def _hide_from_compiler(function: Callable[..., Any]) -> None:
    """After a graph break, Dynamo would compile each helper that a method calls by itself.

    It still traces them as part of a method. They call none of the user's code.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


for _helper in kept, *filter(callable, vars(Flow).values()):
    _hide_from_compiler(_helper)

FLOW = Flow()
