"""Dividing a pulse's window into panels, on each of which its coefficients are polynomials.

The coefficients are JAX functions, whose parameters `jax.jit` may hide. So the search is a JAX loop
too, and fills tables of a fixed size. It takes the longest panel that fits, found by bisection, so
a panel ends just where a coefficient jumps.

Derivatives by the parameters must fit as well. Where two bins of `qml.pulse.pwc` have the same
value, only those show the jump.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from inspan.quantum.ir.hamiltonians import NODE_COUNT, NODES, PanelKind, interpolation

_CHECKS = np.linspace(0, 1, 64)
_POINTS, _TO_CHECKS = np.concatenate([NODES, _CHECKS]), interpolation(_CHECKS)
# With the checks, this sets the shortest feature that cannot be missed.
_MIN_PANELS = 8
_ROUNDING = 4  # The times, and the functions, are uncertain by so many rounding errors.
_FIT_ROUNDING = 16


class Panels(NamedTuple):
    """Unused panels are at the end."""

    kinds: Any
    intervals: Any  # For each panel, which interval between the user's times it lies in,
    starts: Any  # and from what fraction of that
    ends: Any  # to what fraction.

    def bounds(self, times: Any) -> tuple[Any, Any]:
        """Only the bounds that are the user's times move with those. Jumps stay where they are."""
        first, last = times[self.intervals], times[self.intervals + 1]
        start, end = (
            jax.lax.stop_gradient(first + fractions * (last - first))
            for fractions in (self.starts, self.ends)
        )
        return jnp.where(self.starts == 0, first, start), jnp.where(self.ends == 1, last, end)


def find_panels(
    coefficients: Callable[[Any], Any],
    norms: np.ndarray,
    times: Any,
    tolerance: float,
    longest: float,
    capacity: int,
) -> Panels:
    """The fit changes the state by at most `tolerance`. `norms` are those of the operators."""
    times = jax.lax.stop_gradient(times)
    features = jax.vmap(_with_derivatives(coefficients, times[0]))
    eps, window = jnp.finfo(times.dtype).eps, jnp.abs(jnp.diff(times)).sum()
    longest = jnp.minimum(longest, window / _MIN_PANELS)

    def kind_of(first: Any, last: Any) -> Any:
        """It is UNUSED if the coefficients do not fit. NaN fits, and shows in the results."""
        values = features(first + _POINTS * (last - first))
        changes = values - values[0]
        misfit = jnp.abs(jnp.tensordot(_TO_CHECKS, changes[:NODE_COUNT], 1) - changes[NODE_COUNT:])
        size, spread = jnp.abs(values).max(axis=0), jnp.abs(changes).max(axis=0)
        lever = jnp.maximum(jnp.abs(first), jnp.abs(last)) / jnp.abs(last - first)
        noise = _FIT_ROUNDING * eps * (size + jnp.nan_to_num(lever * spread) / _ROUNDING)
        noise = noise.at[1:].add(tolerance * size[1:])  # For derivatives the tolerance is relative.

        def exceeds(errors: Any) -> Any:
            return (window * (jnp.maximum(errors - noise, 0) @ norms) > tolerance).any()

        kind = jnp.where(exceeds(spread), PanelKind.VARYING, PanelKind.CONSTANT)
        return jnp.where(exceeds(misfit.max(axis=0)), PanelKind.UNUSED, kind).astype(int)

    def add_panel(search: tuple[Any, Any, Any, Panels]) -> tuple[Any, Any, Any, Panels]:
        count, interval, start, panels = search
        origin, length = times[interval], times[interval + 1] - times[interval]
        reach, resolution = (
            jnp.where(length == 0, 1, span / jnp.abs(length))
            for span in (longest, _ROUNDING * eps * (jnp.abs(origin) + jnp.abs(length)))
        )

        def bisect(bracket: tuple[Any, ...]) -> tuple[Any, ...]:
            low, high, trial, kind = bracket
            inset = jnp.minimum(resolution, (trial - start) / 2)  # A jump may lie on a bound.
            own = kind_of(origin + (start + inset) * length, origin + (trial - inset) * length)
            fits = own != PanelKind.UNUSED
            low, high = jnp.where(fits, trial, low), jnp.where(fits, high, trial)
            return low, high, (low + high) / 2, jnp.where(fits, own, kind)

        most = jnp.where(start + 1.01 * reach < 1, start + reach, 1)
        bracket = start, most, most, jnp.array(PanelKind.VARYING.value, int)
        _, end, _, kind = jax.lax.while_loop(lambda b: b[1] - b[0] > resolution, bisect, bracket)
        entries = zip(panels, (kind, interval, start, end), strict=True)
        panels = Panels(*(table.at[count].set(entry) for table, entry in entries))
        return count + 1, interval + (end == 1), jnp.where(end == 1, 0, end), panels

    def continues(search: tuple[Any, Any, Any, Panels]) -> Any:
        return (search[0] < capacity) & (search[1] < len(times) - 1)

    whole, fractions = jnp.zeros(capacity, int), jnp.zeros(capacity, times.dtype)
    begun = whole[0], whole[0], fractions[0], Panels(whole, whole, fractions, fractions)
    _, interval, _, panels = jax.lax.while_loop(continues, add_panel, begun)
    has_ended = interval == len(times) - 1
    return Panels(jnp.where(has_ended, panels.kinds, PanelKind.OVERFLOW.value), *panels[1:])


def _with_derivatives(coefficients: Callable[[Any], Any], example: Any) -> Callable[[Any], Any]:
    """Gives [order, operator]: the values, and up to two derivatives along a generic direction.

    That direction moves all that JAX traces, whether it is a parameter or closed over.
    """
    program = jax.make_jaxpr(coefficients)(example)
    moved = {
        at: jax.lax.stop_gradient(value)
        for at, value in enumerate(program.consts)
        if isinstance(value, jax.core.Tracer) and jnp.issubdtype(value.dtype, jnp.inexact)
    }
    rng = np.random.default_rng(0)
    directions = {
        at: (rng.uniform(0.5, 1.5, value.shape) * (1 + jnp.abs(value))).astype(value.dtype)
        for at, value in moved.items()
    }

    def features(time: Any, places: Collection[int], along: Callable[..., Any], orders: int) -> Any:
        def values(inputs: dict[int, Any]) -> Any:
            consts = [(moved | inputs).get(at, value) for at, value in enumerate(program.consts)]
            return jax.core.eval_jaxpr(program.jaxpr, consts, time)[0]

        functions: list[Callable[..., Any]] = [values]
        for _ in range(orders):
            functions.append(partial(along, functions[-1], {at: directions[at] for at in places}))
        value, *derivatives = (each({at: moved[at] for at in places}) for each in functions)
        return jnp.stack([value, *(jnp.where(jnp.isfinite(d), d, 0) for d in derivatives)])

    def differentiated(places: Collection[int]) -> Callable[[Any], Any] | None:
        """A `custom_vjp` has no forward mode, and may have no second derivative."""
        for along, orders in ((_forward, 2), (_reverse, 2), (_reverse, 1)) if places else ():
            jitted = jax.jit(partial(features, places=places, along=along, orders=orders))
            with suppress(TypeError, ValueError, NotImplementedError):
                jitted.eval_shape(example)
                return cast(Callable[[Any], Any], jitted)
        return None

    # What goes through a callback has no derivative at all, so nobody can train it.
    return (
        differentiated(moved.keys())
        or differentiated([at for at in moved if differentiated([at])])
        or partial(features, places=(), along=_forward, orders=0)
    )


def _forward(function: Callable[..., Any], directions: dict[int, Any], inputs: Any) -> Any:
    return jax.jvp(function, (inputs,), (directions,))[1]


def _reverse(function: Callable[..., Any], directions: dict[int, Any], inputs: Any) -> Any:
    jacobians = jax.jacrev(function)(inputs)
    return sum(jnp.tensordot(jacobians[at], each, each.ndim) for at, each in directions.items())
