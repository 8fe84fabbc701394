"""A measurement as a function of those that the engine makes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from pennylane.measurements import MeasurementProcess
from pennylane.operation import Operator


class Reading(NamedTuple):
    natives: list[MeasurementProcess]
    finish: Callable[..., Any] | None = None  # of their results; None if the one is the answer
    gates: Sequence[Operator] = ()  # If there are any, they end a tape of the reading's own.

    def answer(self, results: Iterator[Any]) -> Any:
        """Takes its own results from the front of `results`."""
        return self.finish(*islice(results, len(self.natives))) if self.finish else next(results)


def joined(readings: Sequence[Reading], finish: Callable[..., Any]) -> Reading:
    """`finish` takes the answer of each reading."""

    def finish_all(*results: Any) -> Any:
        rest = iter(results)
        return finish(*(reading.answer(rest) for reading in readings))

    return Reading([native for reading in readings for native in reading.natives], finish_all)
