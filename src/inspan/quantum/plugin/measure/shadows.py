"""`classical_shadow` and `shadow_expval`: their random bases, and estimates from the snapshots."""

from collections.abc import Callable
from functools import partial
from math import inf
from numbers import Integral
from typing import TypeAlias

import numpy as np
from pennylane.exceptions import DeviceError
from pennylane.measurements import ClassicalShadowMP, ShadowExpvalMP, Shots
from pennylane.operation import Operator

from inspan.quantum.ir.measurements import Expectation, Wires
from inspan.quantum.plugin.convert.algebra import has_only_words, has_traced_numbers
from inspan.quantum.plugin.convert.observables import read_observable
from inspan.quantum.plugin.measure.bases import Bases
from inspan.quantum.plugin.measure.shot_values import Observer, drawn_bits
from inspan.quantum.statevector.shots import Samples

ShadowMeasurement: TypeAlias = ClassicalShadowMP | ShadowExpvalMP

_CHUNK_ENTRIES = 1 << 18  # of shots × words


def snapshots_of(measurement: ShadowMeasurement, shots: Shots, bases: Bases) -> Observer:
    """Gives [batch, shot, 2, wire]: the bits, and then the recipes."""
    wires: Wires = tuple(bases.positions[label] for label in measurement.wires)
    # As on default.qubit, each part of a shot vector starts again from the measurement's seed.
    recipes = [
        np.random.RandomState(measurement.seed).randint(0, 3, (count, len(wires))).astype(np.int8)
        for count in shots
    ]
    first = sum(len(shadow.wires) for shadow in bases.shadows)
    bits = drawn_bits(bases.for_shadow(wires, np.concatenate(recipes)), list(wires))

    def observe(drawn: Samples) -> np.ndarray:
        # These come back from the engine, since ranks all use those of rank 0.
        used = drawn.recipes[..., first : first + len(wires)]
        return np.stack([bits(drawn).view(np.int8), used], axis=2)

    return observe


def shadow_statistic(measurement: ShadowMeasurement) -> Callable[[np.ndarray], np.ndarray]:
    """The function from the snapshots [shot, 2, wire] to the measurement's result."""
    if isinstance(measurement, ClassicalShadowMP):
        return lambda snapshots: np.ascontiguousarray(snapshots.swapaxes(0, 1))
    if not isinstance(measurement.k, Integral) or measurement.k < 1:
        raise ValueError(
            f"Expected k of shadow_expval to be at least 1, but got {measurement.k!r}."
        )
    positions = {label: index for index, label in enumerate(measurement.wires)}
    observables = [measurement.H] if isinstance(measurement.H, Operator) else measurement.H
    sums = [_pauli_sum(observable, positions) for observable in observables]
    return partial(_estimates, sums, int(measurement.k))


def _pauli_sum(observable: Operator, positions: dict[object, int]) -> Expectation:
    if has_traced_numbers(observable):
        raise DeviceError(
            "shadow_expval cannot differentiate or trace the coefficients of an observable. Pass "
            "it a list of the terms, and weigh the results outside the QNode."
        )
    reading = read_observable(observable, positions, inf if has_only_words(observable) else 2**20)
    if not reading.only_words:
        raise ValueError(
            f"shadow_expval expects sums of Pauli words, but got {observable.name}. Expand it with "
            "qml.pauli_decompose."
        )
    return reading


def _estimates(sums: list[Expectation], parts: int, snapshots: np.ndarray) -> np.ndarray:
    """With no shot left, they are NaN."""
    if not len(snapshots):
        return np.full(len(sums), np.nan).squeeze()
    bits, recipes = snapshots.swapaxes(0, 1)
    masks = np.stack([bits, recipes < 2, recipes > 0]) @ (1 << np.arange(bits.shape[1]))
    return np.squeeze([_medians_of_means(each, parts, masks) @ each.coefficients for each in sums])


def _medians_of_means(observable: Expectation, parts: int, masks: np.ndarray) -> np.ndarray:
    """A shot counts ±3^weight for each word whose letters are its bases, and 0 for the others.

    `masks` is [3, shot]: each shot's outcomes, and the x and z bits of its bases.
    """
    (outcomes, shot_x, shot_z), shots = masks, masks.shape[1]
    starts = np.arange(0, shots, -(-shots // parts))
    medians, step = np.empty(len(observable.words)), max(_CHUNK_ENTRIES // shots, 1)
    for first in range(0, len(medians), step):
        some = slice(first, first + step)
        x, z = observable.words.x[some, None], observable.words.z[some, None]
        matches = ((shot_x ^ x) | (shot_z ^ z)) & (x | z) == 0
        signs = np.where(np.bitwise_count(outcomes & (x | z)) & 1, -1, 1)
        means = np.add.reduceat(signs * matches, starts, axis=1) / np.diff(starts, append=shots)
        medians[some] = np.median(means * 3.0 ** np.bitwise_count(x | z).astype(int), axis=1)
    return medians
