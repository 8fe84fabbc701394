"""From a preprocessed tape with shots to a job, and from the job's draws to statistics."""

from collections.abc import Callable, Sequence, Set
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pennylane as qml
from pennylane.devices import ExecutionConfig
from pennylane.exceptions import DeviceError
from pennylane.math import Interface
from pennylane.measurements import (
    CountsMP,
    ExpectationMP,
    MeasurementProcess,
    ProbabilityMP,
    SampleMeasurement,
    SampleMP,
    VarianceMP,
)
from pennylane.ops import MeasurementValue
from pennylane.tape import QuantumScript
from pennylane.wires import Wires

from inspan.quantum.ir.gf2 import packed
from inspan.quantum.ir.measurements import Draws
from inspan.quantum.plugin.convert.operations import OperationReader
from inspan.quantum.plugin.convert.parameters import to_array
from inspan.quantum.plugin.convert.tapes import bare_if_single
from inspan.quantum.plugin.convert.wires import positions_of
from inspan.quantum.plugin.measure.bases import Bases
from inspan.quantum.plugin.measure.shadows import ShadowMeasurement, shadow_statistic, snapshots_of
from inspan.quantum.plugin.measure.shot_values import Observer, observer_of, spectrum_of
from inspan.quantum.scheduling.memory import check_results
from inspan.quantum.statevector.shots import Samples

_DISCARDED = np.iinfo(np.int32).min  # PennyLane's mark, where JAX needs samples of a fixed length
_COUNT_BYTES = 200  # of an entry in a dictionary
_SNAPSHOT_BYTES = 32  # of one wire in one shot of a shadow, with its random numbers


class _Reading(NamedTuple):
    measurement: MeasurementProcess
    observe: Observer
    statistic: Callable[[np.ndarray], Any]  # of what one batch element's shots have observed


class SampledTape:
    def __init__(
        self,
        tape: QuantumScript,
        device_wires: Wires | None,
        seed: int,
        config: ExecutionConfig,
        varying: Set[int] = frozenset(),
        read_value: Callable[[Any], np.ndarray] = to_array,
    ) -> None:
        """The parameters in `varying` get slots, through which they can be replaced."""
        postselect_mode = config.mcm_config.postselect_mode
        self._tape = tape
        self._under_jit = config.interface is Interface.JAX_JIT
        self._pads = postselect_mode == "pad-invalid-samples"
        positions = positions_of(tape, device_wires)
        reader, bases = OperationReader(positions, varying, read_value), Bases(positions)
        for op in tape.operations:
            reader.read(op)
        self.slots = reader.slots
        self.batched = reader.batch_size is not None
        _check_measurements(tape, len(positions), reader.batch_size or 1)

        # Wires that are measured as they are must all come from the same shots.
        plain = [
            m
            for m in tape.measurements
            if m.obs is None
            and (m.mv is None or not reader.outcomes)
            and not isinstance(m, ShadowMeasurement)
        ]
        if plain:
            bases.for_wires(label for m in plain for label in m.wires or positions)
        with qml.QueuingManager.stop_recording():
            self._readings = [
                _Reading(m, snapshots_of(m, tape.shots, bases), shadow_statistic(m))
                if isinstance(m, ShadowMeasurement)
                else _Reading(m, observer_of(m, bases, reader.outcomes), partial(_statistic, m))
                for m in tape.measurements
            ]
            bases.add_draws(reader)
        fills, shadows = postselect_mode == "fill-shots", tuple(bases.shadows)
        draws = Draws(tape.shots.total_shots, seed, fills, shadows)
        self.job = reader.finish()._replace(draws=draws)

    def results(self, results: Sequence[np.ndarray]) -> Any:
        drawn = Samples(*results)
        parts = [slice(*ends) for ends in self._tape.shots.bins()]
        by_measurement = []
        for reading in self._readings:
            seen = reading.observe(drawn)
            by_measurement.append(
                [self._result(reading, seen[:, part], drawn.kept[:, part]) for part in parts]
            )
        by_part = [bare_if_single([each[k] for each in by_measurement]) for k in range(len(parts))]
        return bare_if_single(by_part)

    def _result(self, reading: _Reading, seen: np.ndarray, kept: np.ndarray) -> Any:
        measurement, _, statistic = reading
        if self._under_jit and type(measurement) is SampleMP:  # the shape that PennyLane promised
            seen = seen.reshape(len(seen), *measurement.shape(kept.shape[1], seen.shape[-1]))
        if self._pads and type(measurement) is SampleMP:
            seen = np.where(kept.T, statistic(seen).T, _DISCARDED).T
            return seen if self.batched else seen[0]
        results = [
            statistic(own if valid.all() else own[valid])
            for own, valid in zip(seen, kept, strict=True)
        ]
        if self._under_jit and isinstance(measurement, ShadowMeasurement):
            shape, dtype = measurement.shape(kept.shape[1]), measurement.numeric_type
            results = [result.reshape(shape).astype(dtype) for result in results]
        if not self.batched:
            return results[0]
        if type(measurement) is CountsMP:
            return results
        if len({np.shape(result) for result in results}) > 1:
            raise DeviceError(
                "Postselection left a different number of shots for each batch element, so "
                "its samples have no common shape. Use qml.counts, or run one element at a time."
            )
        return np.stack(results)


def _check_measurements(tape: QuantumScript, wire_count: int, batch_size: int) -> None:
    needed = 0
    for measurement in tape.measurements:
        if not isinstance(measurement, SampleMeasurement | ShadowMeasurement):
            raise DeviceError(
                f"{type(measurement).__name__} is not accepted with finite shots. The device then "
                "measures sample, counts, probs, expval, var, classical_shadow and shadow_expval."
            )
        width = len(measurement.wires) or wire_count
        if isinstance(measurement, ShadowMeasurement):
            needed += tape.shots.total_shots * _SNAPSHOT_BYTES * width
            continue
        has_bits = measurement.obs is None and not isinstance(measurement.mv, MeasurementValue)
        needed += tape.shots.total_shots * (9 * width if has_bits else 24)
        if type(measurement) is ProbabilityMP:
            needed += tape.shots.num_copies * 16 << width
        elif type(measurement) is CountsMP and measurement.all_outcomes and has_bits:
            needed += tape.shots.num_copies * _COUNT_BYTES << width
    check_results(batch_size * needed)


def _statistic(measurement: MeasurementProcess, seen: np.ndarray) -> Any:
    """The result from values [shot] or bits [shot, wire]. With no shot, a mean is NaN."""
    kind = type(measurement)
    if kind is SampleMP:
        return seen.astype(_sample_type(measurement, seen))
    if kind is CountsMP:
        return _counts(measurement, seen)
    if kind is ProbabilityMP:
        counts = np.bincount(packed(seen), minlength=1 << seen.shape[-1])
        return counts / (len(seen) or np.nan)
    if kind in (ExpectationMP, VarianceMP):
        moment = np.mean if kind is ExpectationMP else np.var
        return moment(seen) if len(seen) else np.float64(np.nan)
    return measurement.process_samples(seen.astype(np.int64), measurement.wires)


def _sample_type(measurement: SampleMP, seen: np.ndarray) -> Any:
    return measurement._dtype or (np.int64 if seen.dtype == np.uint8 else seen.dtype)


def _counts(measurement: CountsMP, seen: np.ndarray) -> dict[Any, Any]:
    possible: list[Any] = []
    if seen.ndim == 2:
        width = seen.shape[1]
        digits = np.ascontiguousarray(seen + ord("0"))
        strings = digits.view(f"S{width}") if width else np.full(len(seen), b"")
        outcomes, counts = np.unique(strings, return_counts=True)
        keys = outcomes.astype(str).tolist()
        if measurement.all_outcomes:
            possible = [f"{outcome:0{width}b}"[:width] for outcome in range(1 << width)]
    else:
        outcomes, counts = np.unique(_rounded(seen), return_counts=True)
        keys = list(outcomes)
        if measurement.all_outcomes:
            possible = list(np.unique(_rounded(spectrum_of(measurement))))
    return dict.fromkeys(possible, np.int64(0)) | dict(zip(keys, counts, strict=True))


def _rounded(values: np.ndarray) -> np.ndarray:
    """Rounds to 12 digits of the largest, so that an eigenvalue is one key however summed."""
    largest = np.abs(values + 0.0).max(initial=0)
    if values.dtype.kind != "f" or not 0 < largest < np.inf:
        return values
    return np.asarray(values.round(12 - int(np.floor(np.log10(largest)))) + 0.0)
