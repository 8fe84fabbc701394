"""The device's derivatives of a batch of tapes, in the forms that PennyLane asks for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pennylane.math import Interface
from pennylane.tape import QuantumScript
from pennylane.wires import Wires

from inspan.quantum.ir.circuit import Gradients
from inspan.quantum.ir.measurements import shape_of
from inspan.quantum.plugin.convert.tapes import ParsedTape
from inspan.quantum.plugin.gradients.recording import Recording, recording_of
from inspan.quantum.plugin.gradients.routes import vjp_for_interface
from inspan.quantum.scheduling.merging import Results
from inspan.quantum.simulator import Simulator


class Derivatives:
    def __init__(
        self, simulator: Simulator, circuits: Sequence[QuantumScript], device_wires: Wires | None
    ) -> None:
        self._simulator = simulator
        self._recordings = [recording_of(circuit) or Recording() for circuit in circuits]
        self._tapes: list[ParsedTape] = []
        for circuit, recording in zip(circuits, self._recordings, strict=True):
            if recording.tape is None:
                recording.tape = ParsedTape(circuit, device_wires, set(circuit.trainable_params))
            self._tapes.append(recording.tape)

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
        products = iter(self._simulator.jvps([tape.job for tape in trained.values()], inputs))
        return tuple(
            tape.results(next(products) if tape.is_trainable else _zeros(tape))
            for tape in self._tapes
        )

    def vjps(self, cotangents: Sequence[Any], interface: Interface) -> tuple[Any, ...]:
        self._check(as_jacobian=False)
        self._check_count("cotangents", cotangents)
        shaped = {
            index: tape.checked_cotangents(cotangents[index])
            for index, tape in enumerate(self._tapes)
            if tape.is_trainable
        }
        products = {}
        for index, weights in shaped.items():
            if jacobian := self._recorded_jacobian(index, weights):
                products[index] = jacobian.weighted(np.array(weights))
        if swept := [index for index in shaped if index not in products]:
            jobs = [self._tapes[index].job for index in swept]
            products |= zip(
                swept, self._simulator.vjps(jobs, [shaped[i] for i in swept]), strict=True
            )
        return tuple(
            vjp_for_interface([vjp[0] for vjp in tape.vjp(products[index])], interface)
            if index in products
            else ()
            for index, tape in enumerate(self._tapes)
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
        (columns,) = self._simulator.jvps([tape.job._replace(inputs=inputs)], [tangents])
        return [column.reshape(count, -1, *column.shape[1:]) for column in columns]

    def _recorded_jacobian(self, index: int, cotangents: Results) -> Gradients | None:
        """A second request for a single row means that the caller is building the Jacobian.

        Computing all rows together shares the circuit, and spreads them over the team.
        """
        recording, job = self._recordings[index], self._tapes[index].job
        if not job.only_expectations:
            return None
        recording.single_rows += sum(map(np.count_nonzero, cotangents)) == 1
        if recording.single_rows >= 2 and recording.jacobian is None:
            ((_, recording.jacobian),) = self._simulator.jacobians([job])
        return recording.jacobian


def _zeros(tape: ParsedTape) -> Results:
    return [np.zeros((tape.job.inputs.batch_size, *shape_of(m))) for m in tape.job.measurements]
