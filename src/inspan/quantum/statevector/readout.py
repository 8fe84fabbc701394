"""Exact results from states, and the adjoint states from which their gradients start."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from math import prod
from typing import NamedTuple, cast

import numpy as np
import torch

from inspan.quantum.backends.indexing import Subsystem, real_overlaps, tensor_like, to_host
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.paulis import WHOLE, PauliSum, Share
from inspan.quantum.compiler.remapping import is_measured_in_a_copy, remapping_for
from inspan.quantum.compiler.steps import ExchangeStep, UnitaryStep
from inspan.quantum.ir.circuit import Inputs
from inspan.quantum.ir.measurements import (
    Amplitudes,
    Density,
    Expectation,
    Measurement,
    PauliWords,
    Probabilities,
    Product,
    Square,
    is_complex,
    shape_of,
)
from inspan.quantum.statevector import host_readout
from inspan.quantum.statevector.host_readout import Access
from inspan.quantum.statevector.inputs import HostInputs
from inspan.quantum.statevector.matrix_terms import expect_term
from inspan.quantum.statevector.passes import ForwardPass
from inspan.quantum.statevector.pauli_readout import WordTable, is_light, term_sums, word_tables
from inspan.quantum.statevector.pipeline import exchange_between, slabs_of
from inspan.quantum.statevector.steps import forward
from inspan.quantum.statevector.worker import Worker

_NO_INPUTS = HostInputs(Inputs(np.zeros((0, 1)), ()))
_IDENTITY = Expectation(PauliWords(np.zeros(1, np.int64), np.zeros(1, np.int64)), np.ones(1))


class _Weights(NamedTuple):
    table: torch.Tensor  # [row, batch]
    rows: tuple[int, ...]  # of each observable


def result_starts(measurements: Sequence[Measurement]) -> list[int]:
    """Where each result begins among a batch element's reals, and then where the last ends."""
    return list(accumulate((prod(shape_of(m)) << is_complex(m) for m in measurements), initial=0))


class Readout:
    """Measures a batch of states. It may remap a sharded state, but always restores it.

    Flat results and cotangents are on the device: the measurements' one after another, each
    [batch, ...], with a complex number as two reals. A pure state has no flat density matrix.
    """

    def __init__(self, worker: Worker, frame: Frame, state: torch.Tensor) -> None:
        self._worker, self._backend = worker, worker.backend
        self._frame = frame
        self._state = state

    def measure(self, measurements: Sequence[Measurement], share: Share) -> list[np.ndarray]:
        """A result [batch, ...] for each measurement."""
        scalars = list(filter(_is_scalar, measurements))
        table = self._backend.reals((len(scalars), len(self._state)))
        self._measure_scalars(dict(enumerate(scalars)), share, table)
        values = iter(self._worker.total(to_host(table)))
        return [
            next(values) if _is_scalar(m) else self._worker.total(self._measure_array(m))
            for m in measurements
        ]

    def measure_flat(self, measurements: Sequence[Measurement], results: torch.Tensor) -> None:
        scalars, table, arrays = self._parts(measurements, results)
        self._measure_scalars(scalars, WHOLE, table)
        for measurement, result in arrays:
            grid, read, _ = cast(Access, self._access(measurement))
            read(grid, result)

    def write_adjoint(
        self,
        measurements: Sequence[Measurement],
        cotangents: Sequence[np.ndarray],
        share: Share,
        adjoint: torch.Tensor,
    ) -> None:
        """Writes the λ for which Re Σ cotangent × result changes by 2 Re <λ|dψ>."""
        pairs = list(zip(measurements, cotangents, strict=True))
        scalars = [(m, c) for m, c in pairs if _is_scalar(m)]
        weights = np.empty((len(scalars), len(self._state)))
        for row, (_, cotangent) in enumerate(scalars):
            weights[row] = cotangent
        by_row = {row: measurement for row, (measurement, _) in enumerate(scalars)}
        self._write_scalars_adjoint(by_row, tensor_like(self._state, weights), share, adjoint)
        for measurement, cotangent in pairs:
            if not _is_scalar(measurement) and (access := self._access(measurement)):
                host_readout.add_adjoint(self._frame, measurement, access, cotangent, adjoint)
            elif isinstance(measurement, Density):
                hermitian = tensor_like(self._state, (cotangent + cotangent.conj().mT) / 2)
                action = partial(torch.matmul, other=hermitian)
                with self._made_local(measurement.wires, adjoint) as frame:
                    Subsystem(frame, measurement.wires).expect(self._state, action, adjoint)

    def write_flat_adjoint(
        self, measurements: Sequence[Measurement], cotangents: torch.Tensor, adjoint: torch.Tensor
    ) -> None:
        scalars, table, arrays = self._parts(measurements, cotangents)
        self._write_scalars_adjoint(scalars, table, WHOLE, adjoint)
        for measurement, cotangent in arrays:
            grid, _, add_adjoint = cast(Access, self._access(measurement))
            add_adjoint(grid, cotangent, adjoint)

    def write_row(
        self, observable: Expectation, share: Share, value: torch.Tensor, adjoint: torch.Tensor
    ) -> None:
        """Writes a share of an expectation, and the λ of its Jacobian row."""
        self.expect([observable], share, value, adjoint)

    def expect(
        self,
        observables: Sequence[Expectation],
        share: Share = WHOLE,
        value: torch.Tensor | None = None,
        image: torch.Tensor | None = None,
        weights: _Weights | None = None,
        adds: bool = False,
    ) -> None:
        """For a share of H = Σ weight[batch] × observable, writes <ψ|H|ψ> and Hψ where wanted.

        With `adds`, Hψ is added to `image`. On a shard, the value is that shard's partial sum.
        """
        rows = weights.rows if weights else None
        make = partial(word_tables, observables, rows, self._frame, share, self._state)
        if tables := self._worker.constant((*map(id, observables), rows), make):
            self._observe(tables, weights, value, image, adds)
        else:
            if value is not None:
                value.zero_()
            if image is not None and not adds:
                self._backend.clear(image)
        for at, observable in enumerate(observables) if share.part == 0 else ():
            if not observable.only_words:
                own = weights.table[weights.rows[at]] if weights else self._state.real.new_ones(1)
                rest = self._expect_matrices(observable, own, image)
                if value is not None:
                    value += rest

    def _parts(
        self, measurements: Sequence[Measurement], flat: torch.Tensor
    ) -> tuple[dict[int, Measurement], torch.Tensor, list[tuple[Measurement, torch.Tensor]]]:
        """The scalars by their rows of `flat` as a table, that table, and the others' parts."""
        table, starts = flat.view(-1, len(self._state)), result_starts(measurements)
        scalars, arrays = {}, []
        for measurement, first, end in zip(measurements, starts, starts[1:], strict=False):
            if _is_scalar(measurement):
                scalars[first] = measurement
            else:
                arrays.append((measurement, table[first:end].view(len(self._state), -1)))
        return scalars, table, arrays

    def _access(self, measurement: Measurement) -> Access | None:
        """It is None for a result that the back end's primitives cannot give."""
        if not isinstance(measurement, Probabilities | Amplitudes):
            return None
        return host_readout.pure_access(self._backend, self._frame, measurement, self._state)

    def _measure_scalars(
        self, by_row: dict[int, Measurement], share: Share, table: torch.Tensor
    ) -> None:
        done = self._measure_light(by_row, table) if share.parts == 1 and len(by_row) > 1 else {}
        for row, measurement in by_row.items():
            if isinstance(measurement, Square):
                self._under(measurement.observable).expect([_IDENTITY], value=table[row])
            elif row not in done:
                self.expect([cast(Expectation, measurement)], share.rotated(row), table[row])

    def _measure_light(
        self, by_row: dict[int, Measurement], table: torch.Tensor
    ) -> dict[int, Expectation]:
        """Measures the observables of few words together, and returns those."""
        light = {row: cast(Expectation, m) for row, m in by_row.items() if is_light(m)}
        make = partial(term_sums, list(light.values()), list(light), self._frame, self._state)
        if len(light) < 2 or not (found := self._worker.constant("light", make)):
            return {}
        values = self._backend.observe_terms(found.terms, found.coefficients, self._state)
        self._backend.combine(found.sums, values, table)
        return light

    def _measure_array(self, measurement: Measurement) -> np.ndarray:
        if access := self._access(measurement):
            return host_readout.read_result(
                self._backend, self._frame, measurement, self._state, access
            )
        assert isinstance(measurement, Density)
        with self._made_local(measurement.wires, None) as frame:
            overlap = Subsystem(frame, measurement.wires).overlap(self._state[None], self._state)
        return np.asarray(overlap[0].conj())

    def _write_scalars_adjoint(
        self,
        by_row: dict[int, Measurement],
        table: torch.Tensor,
        share: Share,
        adjoint: torch.Tensor,
    ) -> None:
        sums = {row: m for row, m in by_row.items() if isinstance(m, Expectation)}
        self.expect(list(sums.values()), share, None, adjoint, _Weights(table, tuple(sums)))
        for row, square in by_row.items():
            if isinstance(square, Square):
                weights = _Weights(table, (row,))
                self._under(square.observable).expect(
                    [square.observable], image=adjoint, weights=weights, adds=True
                )

    def _image(self, observable: Expectation) -> torch.Tensor:
        image = self._backend.empty(tuple(self._state.shape))
        self.expect([observable], image=image)
        return image

    def _under(self, observable: Expectation) -> "Readout":
        """The readout of Hψ."""
        return Readout(self._worker, self._frame, self._image(observable))

    def _expect_matrices(
        self, observable: Expectation, weights: torch.Tensor, image: torch.Tensor | None
    ) -> torch.Tensor:
        """The value of the parts of an observable other than its words. Adds to `image`."""
        values = [self._expect_product(product, weights, image) for product in observable.products]
        for term in observable.terms:
            wires = {wire for factor in term.factors for wire in factor.wires}
            with self._made_local(wires, image) as frame:
                values.append(expect_term(term, weights, frame, self._state, image))
        return sum(values[1:], values[0])

    def _expect_product(
        self, product: Product, weights: torch.Tensor, image: torch.Tensor | None
    ) -> torch.Tensor:
        """Re <ψ|A|ψ> for A = weight[batch] × product. Adds (A + A†)ψ / 2 to `image`."""
        scales = weights[:, None] * complex(product.scale)
        result = self._after(product.factors[::-1], daggers=False).mul_(scales)
        value = real_overlaps(self._state, result)
        if image is not None:
            image.add_(result, alpha=0.5)
            del result  # The memory plan has no room for it beside the next two states.
            image.add_(self._after(product.factors, daggers=True).mul_(scales.conj()), alpha=0.5)
        return value

    def _after(self, factors: Sequence[Expectation], daggers: bool) -> torch.Tensor:
        """Applies each factor H + iK in turn, or its dagger H - iK, with H and K Hermitian."""
        state = self._state
        for factor in factors:
            readout = Readout(self._worker, self._frame, state)
            state = readout._image(factor.hermitian_part())
            if not factor.has_real_words:
                skew = factor.hermitian_part(-1j)
                state.add_(readout._image(skew), alpha=-1j if daggers else 1j)
        return state

    def _observe(
        self,
        tables: Sequence[WordTable],
        weights: _Weights | None,
        value: torch.Tensor | None,
        image: torch.Tensor | None,
        adds: bool,
    ) -> None:
        """Measures while undoing the remappings, so that a new Hψ is exchanged one way only."""

        def weighted(table: WordTable) -> torch.Tensor:
            if weights and table.rows is not None:
                return self._backend.weigh(table.coefficients, table.rows, weights.table)
            return table.coefficients[None]

        last, state = tables[-1], self._state
        in_a_copy = image is not None and not adds and is_measured_in_a_copy(*last[:2])
        tables = tables[: len(tables) - in_a_copy]
        steps: Sequence[UnitaryStep] = [s for table in tables for s in table.remapping.forward]
        both = [state] if image is None else [state, image]
        moving, is_first = both if adds else [state], True
        if image is not None and in_a_copy:
            self._move(steps, state)
            self._observe_a_copy(last, weighted(last), image, value)
            steps, moving, is_first = last.remapping.reverse, [image], False
        for table in reversed(tables):
            follows_exchange = bool(steps) and isinstance(steps[-1], ExchangeStep)
            terms, has_image = table.terms, adds or not is_first
            overlaps = bool(terms and terms.slabs) and follows_exchange and len(state) == 1
            self._move(steps[: len(steps) - overlaps], *moving)
            if len(terms):
                part = value if is_first or value is None else torch.empty_like(value)
                observe: Callable[..., None] = self._backend.observe
                if overlaps:
                    observe = partial(self._observe_arriving, moving)
                observe(terms, weighted(table), state, image, has_image, part)
                if value is not None and part is not None and not is_first:
                    value += part
                is_first = False
            steps, moving = table.remapping.reverse, both if adds or not is_first else [state]

    def _observe_arriving(
        self,
        arriving: Sequence[torch.Tensor],
        terms: PauliSum,
        coefficients: torch.Tensor,
        state: torch.Tensor,
        image: torch.Tensor | None,
        adds: bool,
        value: torch.Tensor | None,
        source: torch.Tensor | None = None,
    ) -> None:
        """An exchange, and the back end's `observe` on each slab while the next one moves."""
        count = len(terms.slabs)
        slabs = slabs_of(state, count).unbind()
        images = [None] * count if image is None else slabs_of(image, count)
        parts = self._backend.reals((count, 1))
        works = [
            partial(self._backend.observe, own, coefficients, slab, its_image, adds, part)
            for own, slab, its_image, part in zip(
                terms.slabs, slabs, slabs if image is state else images, parts, strict=True
            )
        ]
        exchange_between(self._worker, arriving, [], works, source)
        if value is not None:
            torch.sum(parts, 0, out=value)

    @contextmanager
    def _made_local(self, wires: Iterable[int], image: torch.Tensor | None) -> Iterator[Frame]:
        """Remaps the state and `image` so that `wires` are local, and yields their frame."""
        remapping = remapping_for(self._frame, tuple(sorted(wires)))
        self._move(remapping.forward, self._state, image)
        yield remapping.frame
        self._move(remapping.reverse, self._state, image)

    def _observe_a_copy(
        self,
        table: WordTable,
        coefficients: torch.Tensor,
        copy: torch.Tensor,
        value: torch.Tensor | None,
    ) -> None:
        """Remaps a copy of the state, and turns that into its image."""
        first, *others = steps = table.remapping.forward
        arguments = table.terms, coefficients, copy, copy, False, value
        if not isinstance(first, ExchangeStep):
            self._move(steps, copy.copy_(self._state))
        elif table.terms.slabs and len(copy) == 1 and not others:
            return self._observe_arriving([copy], *arguments, self._state)
        else:
            self._worker.exchange(copy, first.local_bits, first.slab_bits, self._state)
            self._move(others, copy)
        return self._backend.observe(*arguments)

    def _move(self, steps: Sequence[UnitaryStep], *states: torch.Tensor | None) -> None:
        for step in steps:
            for state in states:
                if state is not None:
                    forward(step, ForwardPass(self._worker, _NO_INPUTS, state))


def _is_scalar(measurement: Measurement) -> bool:
    return isinstance(measurement, Expectation | Square)
