"""The values that stand for a layer's output until its reader is known."""

from dataclasses import dataclass
from typing import Any

from inspan.linear.activations import Activation
from inspan.linear.projection import Projection, Up


@dataclass(slots=True, eq=False)
class Group:
    """Layers on one input. A layer leaves its place once it has an epilogue or a result."""

    x: Any
    layers: list[Projection | None]
    results: list[Any]


@dataclass(slots=True, eq=False)
class Deferred:
    """`activation(layer(x))`, times `up`. In an MLP's second layer, x is deferred too."""

    x: Any
    layer: Projection
    activation: Activation = None
    up: Up | None = None
    group: Group | None = None
    index: int = 0  # in the group
    value: Any = None  # once it had to be computed


@dataclass(slots=True, eq=False)
class Chunk:
    """The first or second half of the columns of a layer's raw output, and its activation."""

    whole: Deferred
    index: int
    activation: Activation = None


@dataclass(slots=True, eq=False)
class Packed:
    """A method's tuple of results, of which the first is deferred."""

    first: Any
    others: tuple[Any, ...]
