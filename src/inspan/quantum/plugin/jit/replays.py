"""Tracing one call, and replaying it: by JAX for its own arrays, and by a graph for all others."""

import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from autograd.tracer import isbox

from inspan.quantum.plugin.jit.signature import Arguments
from inspan.quantum.plugin.jit.watches import Watches
from inspan.quantum.plugin.tracing.arrays import proxy_for
from inspan.quantum.plugin.tracing.graph import GuardError
from inspan.quantum.plugin.tracing.guards import Reader, reader_among
from inspan.quantum.plugin.tracing.tensors import TensorRecorder
from inspan.quantum.plugin.tracing.trace import Trace, TracedValueError, UnreplayableError


class Replay(Protocol):
    nbytes: int  # an estimate of the host memory that it holds
    first_result: Any  # that of the traced call

    def __call__(self, values: Sequence[Any]) -> Any:
        """Raises GuardError if it does not hold for these values."""


def gradient_pattern(values: Sequence[Any]) -> tuple[bool, ...]:
    flags = (isbox(value) or getattr(value, "requires_grad", False) for value in values)
    return torch.is_grad_enabled(), *flags


class GraphReplay:
    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        self._watches = Watches([function, *arguments.statics], replays_samples=True)
        # What `qml.math.detach` does to NumPy's and autograd's arrays depends on which they are.
        detaches = self._watches.detaches and not all(map(torch.is_tensor, arguments.values))
        trace = Trace(partial(proxy_for, detaches), self._watches.holds)
        args, kwargs = arguments.with_values(list(map(trace.argument, arguments.values)))
        try:
            with trace.recording(), TensorRecorder():
                output = trace.template_of(function(*args, **kwargs))
        finally:
            if trace.failure:
                raise trace.failure
        _settle(self._watches)
        self._graph, self.first_result = trace.finish(output)
        self.nbytes = trace.nbytes
        # PennyLane may drop a gate by its value, but only if that needs no gradient.
        self._closed_over = trace.closed_over
        is_specific = trace.has_guards_on_values or detaches
        self._pattern = self._pattern_of(arguments.values) if is_specific else None

    def __call__(self, values: Sequence[Any]) -> Any:
        self._watches.check()
        if self._pattern and self._pattern != self._pattern_of(values):
            raise GuardError("other values need gradients")
        return self._graph(values)

    def _pattern_of(self, values: Sequence[Any]) -> tuple[bool, ...]:
        return gradient_pattern([*values, *self._closed_over])


class JaxReplay:
    nbytes = 0

    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        import jax

        def traced(*values: Any) -> Any:
            args, kwargs = arguments.with_values(values)
            return function(*args, **kwargs)

        self._watches = Watches([function, *arguments.statics], replays_samples=False)
        self._compiled = jax.jit(traced)
        try:
            self._compiled.trace(*arguments.values)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            reader, name = reader_among(reversed(frames))
            if reader is Reader.USER:
                raise TracedValueError(name) from error
            raise
        _settle(self._watches)
        self.first_result = self._compiled(*arguments.values)
        arguments.forget_values()

    def __call__(self, values: Sequence[Any]) -> Any:
        self._watches.check()
        return self._compiled(*values)


def _settle(watches: Watches) -> None:
    if watches.has_drawn_numbers():
        raise UnreplayableError("it draws random numbers, which a replay would not draw again")
    watches.settle()
