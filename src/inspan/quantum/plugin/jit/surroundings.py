"""What a function reaches other than through its arguments, before and after its trace."""

import io
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pennylane as qml
import torch
from autograd.tracer import isbox
from pennylane.math import Interface

from inspan.quantum.plugin.convert.parameters import is_tracer
from inspan.quantum.plugin.device import SimulatorDevice
from inspan.quantum.plugin.jit.reach import Reach
from inspan.quantum.plugin.jit.signature import Arguments
from inspan.quantum.plugin.jit.watches import Watches
from inspan.quantum.plugin.tracing.errors import UnreplayableError
from inspan.quantum.plugin.tracing.graph import leaves_of

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random


class Surroundings:
    """Make it just before a trace. It refuses what no trace could follow."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        self._roots = [function, *arguments.statics]
        self._reach = reach = Reach(self._roots)
        named = [value for _, value in reach.named]
        self.tensors = [v for _, v in reach.objects.values() if isinstance(v, torch.Tensor)]
        has_others = any(isinstance(v, torch.Tensor) or isbox(v) for v in arguments.values)
        self.uses_jax = arguments.uses_jax or (any(map(_needs_jax, named)) and not has_others)
        for name, value in reach.named:
            if obstacle := self._obstacle(name, value):
                raise UnreplayableError(obstacle)
        if self.mentions("is_grad_enabled"):
            raise UnreplayableError("it asks whether gradients are on")
        self._watches = Watches(reach)
        self._generators: list[Any] = [np.random, random]
        self._generators += [v for _, v in reach.objects.values() if isinstance(v, _GENERATORS)]
        if self.uses_jax:  # A graph draws from these anew, but JAX may not.
            devices = (value for value in named if isinstance(value, SimulatorDevice))
            self._generators += [torch.default_generator, *(device._rng for device in devices)]
        self._states = _states_of(self._generators)

    def mentions(self, name: str) -> bool:
        return name in self._reach.attributes

    def holds(self, value: Any) -> bool:
        return id(value) in self._reach.objects

    def watches(self, is_traced: Callable[[Any], bool]) -> Watches:
        """Call it after the trace. The result holds as long as that trace does."""
        if not all(map(np.array_equal, self._states, _states_of(self._generators))):
            raise UnreplayableError("it draws random numbers, which a replay would not draw again")
        reach = Reach(self._roots)
        logs = self._watches.logs(Watches(reach))
        for place in reach.places:
            if not self.holds(value := place.read()) and any(map(is_traced, leaves_of(value))):
                raise UnreplayableError(f"it stores a traced value in {place.name!r}")
        return Watches(reach, logs)

    def _obstacle(self, name: str, value: Any) -> str | None:
        is_device = isinstance(value, qml.devices.Device | qml.devices.LegacyDevice)
        if is_device and not isinstance(value, SimulatorDevice):
            return f"it runs on {value.name}, which is not one of Inspan's devices"
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return f"it may take values from the iterator {name!r}"
        if self.uses_jax and isinstance(value, torch.Tensor):
            return f"JAX cannot follow the tensor {name!r}"
        if isbox(value) or (not self.uses_jax and is_tracer(value) and _needs_jax(value)):
            return f"it closes over {name!r}, which is being differentiated"
        return None


def _needs_jax(value: Any) -> bool:
    if isinstance(value, qml.QNode):
        return Interface(value.interface) in (Interface.JAX, Interface.JAX_JIT)
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)


def _states_of(generators: Sequence[Any]) -> list[Any]:
    return list(leaves_of(list(map(_state_of, generators))))


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return hash(generator.getstate()) if hasattr(generator, "getstate") else generator.get_state()
