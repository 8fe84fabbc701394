"""Tracing one call, for a replay: by JAX for its own arrays, and as a graph for all others."""

import traceback
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from inspan.quantum.plugin.convert.parameters import is_tracer
from inspan.quantum.plugin.jit.signature import Arguments
from inspan.quantum.plugin.jit.surroundings import Surroundings
from inspan.quantum.plugin.jit.watches import Watches
from inspan.quantum.plugin.tracing.arrays import proxy_for
from inspan.quantum.plugin.tracing.calls import needs_gradient
from inspan.quantum.plugin.tracing.errors import GuardError, TracedValueError, UnreplayableError
from inspan.quantum.plugin.tracing.guards import Reader, reader_among
from inspan.quantum.plugin.tracing.tensors import TensorRecorder
from inspan.quantum.plugin.tracing.trace import Proxy, Trace

_GRADIENT_FLAGS = "requires_grad", "grad_fn", "is_leaf"


class Replay(NamedTuple):
    watches: Watches
    run: Callable[[Sequence[Any]], Any]  # It raises GuardError if it does not hold for the values.
    nbytes: int


class _Traced(NamedTuple):
    result: Callable[[], Any]
    run: Callable[[Sequence[Any]], Any]
    is_traced: Callable[[Any], bool]
    nbytes: int = 0


def traced_call(
    function: Callable[..., Any], arguments: Arguments
) -> tuple[Any, Replay | UnreplayableError]:
    """The call's result, and its replay or why it has none. It raises if it has no result."""
    surroundings = Surroundings(function, arguments)
    if surroundings.uses_jax:
        traced = _by_jax(function, arguments)
    else:
        traced = _as_graph(function, arguments, surroundings)
    outcome: Replay | UnreplayableError
    try:
        outcome = Replay(surroundings.watches(traced.is_traced), traced.run, traced.nbytes)
    except UnreplayableError as obstacle:
        outcome = obstacle
    return traced.result(), outcome  # JAX runs only now, so its shots do not count as frozen.


def gradient_pattern(values: Sequence[Any]) -> tuple[bool, ...]:
    return torch.is_grad_enabled(), *map(needs_gradient, values)


def _as_graph(
    function: Callable[..., Any], arguments: Arguments, surroundings: Surroundings
) -> _Traced:
    may_detach = surroundings.mentions("detach")
    trace = Trace(partial(proxy_for, may_detach=may_detach), surroundings.holds)
    args, kwargs = arguments.with_values(list(map(trace.argument, arguments.values)))
    try:
        with trace.recording(), TensorRecorder():
            output = trace.template_of(function(*args, **kwargs))
        if trace.failure:
            raise trace.failure
    except Exception as error:
        trace.writes.undo()
        raise trace.failure or error from None
    traced_ids = trace.tensors_from_arguments()
    graph, result = trace.finish(output)
    run: Callable[[Sequence[Any]], Any] = graph
    if (
        trace.depends_on_gradient_flags
        or any(map(surroundings.mentions, _GRADIENT_FLAGS))
        or (may_detach and not all(map(torch.is_tensor, arguments.values)))
    ):
        tensors = surroundings.tensors
        run = partial(_if_alike, gradient_pattern([*arguments.values, *tensors]), tensors, graph)
    return _Traced(lambda: result, run, partial(_is_traced, traced_ids), trace.nbytes)


def _is_traced(tensor_ids: Container[int], value: Any) -> bool:
    return isinstance(value, Proxy) or id(value) in tensor_ids


def _if_alike(
    pattern: tuple[bool, ...],
    tensors: Sequence[torch.Tensor],
    run: Callable[[Sequence[Any]], Any],
    values: Sequence[Any],
) -> Any:
    if pattern != gradient_pattern([*values, *tensors]):
        raise GuardError("other values need gradients")
    return run(values)


def _by_jax(function: Callable[..., Any], arguments: Arguments) -> _Traced:
    import jax

    @jax.jit
    def compiled(values: Sequence[Any]) -> Any:
        args, kwargs = arguments.with_values(values)
        return function(*args, **kwargs)

    try:
        compiled.trace(arguments.values)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        reader, name = reader_among(reversed(frames))
        if reader is Reader.USER:
            raise TracedValueError(name) from error
        raise
    first = partial(compiled, arguments.values)
    arguments.forget_values()
    return _Traced(first, compiled, is_tracer)
