"""A measurement as a function of those that the engine makes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from pennylane.measurements import MeasurementProcess
from pennylane.operation import Operator
from pennylane.ops import MidMeasure
from pennylane.tape import QuantumScript
from pennylane.wires import Wires


class FinalState(NamedTuple):
    """What the choice of a recipe depends on."""

    tape: QuantumScript
    is_density_matrix: bool

    @property
    def wires(self) -> Wires:
        return self.tape.wires

    @property
    def batch_size(self) -> int:
        return int(self.tape.batch_size or 1)

    @property
    def is_mixed(self) -> bool:
        return self.is_density_matrix or MidMeasure in map(type, self.tape.operations)


class Recipe(NamedTuple):
    """The engine's measurements for one of PennyLane's, and how to combine their results."""

    natives: list[MeasurementProcess]
    finish: Callable[..., Any] | None = None  # combines their results; None for a single one
    gates: Sequence[Operator] = ()  # If there are any, they are appended to a copy of the tape.

    def answer(self, results: Iterator[Any]) -> Any:
        """Takes its own results from the front of `results`."""
        return self.finish(*islice(results, len(self.natives))) if self.finish else next(results)


def joined(recipes: Sequence[Recipe], finish: Callable[..., Any]) -> Recipe:
    """`finish` takes the answer of each recipe."""

    def finish_all(*results: Any) -> Any:
        rest = iter(results)
        return finish(*(recipe.answer(rest) for recipe in recipes))

    return Recipe([native for recipe in recipes for native in recipe.natives], finish_all)
