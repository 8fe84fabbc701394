"""The device's own methods for derivatives of tapes, in the forms that PennyLane specifies."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pennylane.math import Interface
from pennylane.tape import QuantumScript

from inspan.quantum.ir.measurements import shape_of
from inspan.quantum.plugin.convert.register import Register
from inspan.quantum.plugin.convert.tapes import ParsedTape
from inspan.quantum.plugin.gradients.by_rows import jvps
from inspan.quantum.scheduling.merging import Results
from inspan.quantum.simulator import Simulator


class Derivatives:
    def __init__(
        self, simulator: Simulator, circuits: Sequence[QuantumScript], register: Register
    ) -> None:
        self._simulator = simulator
        self._tapes = [register.parse(c, set(c.trainable_params)) for c in circuits]

    def results_and_jacobians(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Expectation values are differentiated by rows, and other results by columns."""
        self._check(as_jacobian=True)
        by_rows = [
            tape.is_trainable and bool(tape.job.measurements) and tape.job.only_expectations
            for tape in self._tapes
        ]
        pairs = list(zip(self._tapes, by_rows, strict=True))
        swept = iter(self._simulator.jacobians([tape.job for tape, rows in pairs if rows]))
        others = iter(self._simulator.evaluate([tape.job for tape, rows in pairs if not rows]))
        results, jacobians = [], []
        for tape, rows in pairs:
            values, gradients = next(swept) if rows else (next(others), None)
            columns = tape.columns(gradients) if gradients else self._columns(tape)
            results.append(tape.results(values))
            jacobians.append(tape.jacobian(columns))
        return tuple(results), tuple(jacobians)

    def jvps(self, tangents: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        self._check(as_jacobian=False)
        self._check_count("tangents", tangents)
        trained = {i: tape for i, tape in enumerate(self._tapes) if tape.is_trainable}
        inputs = [tape.checked_tangents(tangents[index]) for index, tape in trained.items()]
        products = iter(jvps(self._simulator, [tape.job for tape in trained.values()], inputs))
        return tuple(
            tape.results(next(products) if tape.is_trainable else _zeros(tape))
            for tape in self._tapes
        )

    def vjps(self, cotangents: Sequence[Any], interface: Interface) -> tuple[Any, ...]:
        self._check(as_jacobian=False)
        self._check_count("cotangents", cotangents)
        trained = {i: tape for i, tape in enumerate(self._tapes) if tape.is_trainable}
        weights = [tape.checked_cotangents(cotangents[index]) for index, tape in trained.items()]
        products = iter(self._simulator.vjps([tape.job for tape in trained.values()], weights))
        # torch's complex gradients are the conjugates of autograd's.
        finish = np.conj if interface is Interface.TORCH else lambda gradient: gradient
        return tuple(
            tuple(map(finish, tape.vjp(next(products)))) if tape.is_trainable else ()
            for tape in self._tapes
        )

    def _check(self, as_jacobian: bool) -> None:
        for tape in self._tapes:
            tape.check_derivatives(as_jacobian)

    def _check_count(self, subject: str, vectors: Sequence[Any]) -> None:
        if len(vectors) != len(self._tapes):
            raise ValueError(
                f"Expected {subject} for each of {len(self._tapes)} tapes, but got {len(vectors)}."
            )

    def _columns(self, tape: ParsedTape) -> list[np.ndarray]:
        """A forward derivative for each parameter, all in one batch."""
        if not (count := len(tape.slots)):
            return []
        inputs = tape.job.inputs.select(np.tile(np.arange(tape.job.inputs.batch_size), count))
        tangents = tape.tangents(list(np.eye(count)))
        (columns,) = jvps(self._simulator, [tape.job._replace(inputs=inputs)], [tangents])
        return [column.reshape(count, -1, *column.shape[1:]) for column in columns]


def _zeros(tape: ParsedTape) -> Results:
    return [np.zeros((tape.job.inputs.batch_size, *shape_of(m))) for m in tape.job.measurements]
