"""Follows a model's rewritten methods without running them, to learn what will fuse.

The rules are those of `Flow` itself. What depends on a tensor, such as its dtype, is taken to fit.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FunctionType
from typing import Any

from torch import nn

from inspan.linear.bare import is_replaced
from inspan.linear.conversion import is_layer, projection_of
from inspan.linear.dataflow.syntax import UnreadableError
from inspan.linear.functional import run_group, run_layer, run_mlp
from inspan.linear.fusing.callees import SKIPPED
from inspan.linear.fusing.deferred import Deferred, Group
from inspan.linear.fusing.elementwise import learn
from inspan.linear.fusing.flow import Entry, Flow, kept
from inspan.linear.fusing.methods import inner_form, may_rewrite, outer_form
from inspan.linear.fusing.verdicts import Kind, is_pure, learn_purity
from inspan.linear.fusing.walking import Follower, Unknown, Walker, is_known
from inspan.linear.projection import Projection

ORIGINAL_METHODS: dict[Any, FunctionType] = {}  # of the fused ones


class Rehearsal(Flow):
    """Collects what each layer fuses with, and the methods that this takes."""

    def __init__(self) -> None:
        self.fusions: dict[nn.Module, dict[str, Any]] = defaultdict(dict)
        self.obstacles: dict[nn.Module, str] = {}  # for layers, and for unreadable modules
        self.methods: dict[nn.Module, set[str]] = defaultdict(set)
        self._walker = Walker(self)
        self._modules: dict[int, tuple[Projection, nn.Module]] = {}
        self._reader: nn.Module | None = None

    def follow(self, module: nn.Module, name: str, method: FunctionType) -> None:
        if (module, name) not in self._walker.followed:
            try:
                self._walker.call(outer_form(method), name, module)
            except UnreadableError as error:
                self.obstacles.setdefault(module, f"{type(module).__name__}.{name} {error}")
            except Exception as error:  # a method that defeats the analysis still runs as it did
                self._walker.stack.clear()
                reason = f"{type(module).__name__}.{name} could not be analysed: {error!r}"
                self.obstacles.setdefault(module, reason)

    def has_seen(self, layer: nn.Module) -> bool:
        """Whether a method that was followed calls it."""
        return layer in self._walker.called

    def learn_activations(self, module: nn.Module, names: Iterable[str]) -> None:
        """For a module that was unpickled, perhaps in a process that has never called `fuse`."""
        for name in names:
            self.follow(module, name, ORIGINAL_METHODS[getattr(type(module), name)])

    def _after(self, x: Any, kind: Kind) -> Any:
        result = super()._after(x, kind)
        if isinstance(result, Deferred) and result is not x:
            self._require(result.layer)
        return result

    def group(self, x: Any, *rest: Any) -> Group | None:
        group = super().group(x, *rest)
        for layer in group.layers if group else ():
            self._walker.trails[id(layer)].add(self._walker.stack[-1])
        return group

    def runs_code(self, items: Any) -> bool:
        return False

    def multiply(self, left: Any, right: Any) -> Any:
        result = super().multiply(left, right)
        if isinstance(result, Deferred):
            self._require(result.layer, result.up)
        return result

    def route_pair(self, *arguments: Any) -> list[Any]:
        route = super().route_pair(*arguments)
        if route[-1] is kept:
            self._require(route[1].layer, route[1].up)
        return route

    def _input_from(self, x: Any) -> Any:
        result = super()._input_from(x)
        if isinstance(result, Deferred):
            self._require(result.layer)
        return result

    def _require(self, *layers: Any) -> None:
        """Keeps the methods through which these layers' outputs have come."""
        trails = (self._walker.trails[id(layer)] for layer in layers)
        for module, name in {self._walker.stack[-1]}.union(*trails):
            self.methods[module].add(name)

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if function is run_group:
            self._require(*arguments[1])
            for layer in arguments[1]:
                self._note(layer, group=[self._module_of(each) for each in arguments[1]])
            return [Unknown() for _ in arguments[1]]
        if function is run_mlp:
            x, first, activation, up, second, residual = arguments
            self._run(run_layer, x, first, activation, up, None)
            self._run(run_layer, x, second, None, None, residual)
            self._note(second, after=self._module_of(first))
        elif function is run_layer:
            _, layer, activation, up, residual = arguments
            if residual is not None:
                self._require(layer)
                self._note(layer, residual=True)
            if isinstance(up, Projection):
                self._note(up, gate=self._module_of(layer))
                up = self._module_of(up)
            if activation:
                self._note(layer, activation=activation, up=up)
            elif obstacle := self._obstacle():
                self.obstacles.setdefault(self._module_of(layer), obstacle)
        return Unknown()

    def _note(self, layer: Projection, **facts: Any) -> None:
        self.fusions[self._module_of(layer)] |= facts

    def _module_of(self, layer: Projection) -> nn.Module:
        return self._modules[id(layer)][1]

    def _read_by(self, reader: Any, x: Any) -> Any:
        self._reader = reader if isinstance(reader, nn.Module) else None
        result, self._reader = self.real(x), None
        return result

    def _obstacle(self) -> str | None:
        """Why the raw output that is being computed did not fuse, if that is known."""
        if self._walker.reason:
            return self._walker.reason
        reader = self._reader
        if reader is None and (stack := self._walker.stack) and not stack[-1][0]._modules:
            reader = stack[-1][0]  # such as a norm, into which the output was followed
        if reader is None:
            return None
        return f"its output goes to a {type(reader).__name__}, which the kernels do not compute"

    def _layer_of(self, callee: Any) -> Projection | None:
        if not is_layer(callee) or projection_of(callee) is None or SKIPPED in vars(callee):
            return None
        self._walker.called.add(callee)
        layer = Projection(Unknown())  # type: ignore[arg-type]
        self._modules[id(layer)] = layer, callee
        return layer

    def _kind_of(
        self, function: Any, owner: Any, is_formula: bool = False, arguments: int = 1
    ) -> Kind:
        return learn(function, owner, is_formula, arguments) if function else None

    def _entry(self, function: Any, owner: Any) -> Entry | None:
        method = ORIGINAL_METHODS.get(function, function)
        if not (isinstance(owner, nn.Module) and isinstance(method, FunctionType)):
            return None
        name = _name_of(function, owner)
        if name is None or (owner, name) in self._walker.stack or is_replaced(owner, name):
            return None
        with suppress(UnreadableError):
            if may_rewrite(owner) and (form := inner_form(method)):
                return Entry(Follower(self._walker, form, name), form.takes_deferred)
        return None

    def _may_defer(self, x: Any) -> bool:
        return True

    def _may_join(self, x: Any, between: tuple[Any, ...], meet: bool) -> bool:
        for callee in between:
            learn_purity(callee)
        return all(map(is_pure, between))

    def _is_residual(self, value: Any) -> bool:
        return isinstance(value, Unknown)

    def _is_halving(self, x: Deferred, method: str, size: Any, dim: Any) -> bool:
        return not is_known(size) or method in ("split", "slices") or size == 2


def _name_of(function: Any, module: nn.Module) -> str | None:
    names = "forward", function.__name__
    return next((name for name in names if getattr(type(module), name, None) is function), None)
