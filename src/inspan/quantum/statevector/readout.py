"""Exact results from states, and the adjoint states from which their gradients start."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

from inspan.quantum.backends.indexing import Subsystem, real_overlaps, tensor_like, to_host
from inspan.quantum.compiler.frame import Frame
from inspan.quantum.compiler.paulis import WHOLE, Share
from inspan.quantum.compiler.remapping import ReadoutPlan, readout_plan, remapping_for
from inspan.quantum.compiler.steps import UnitaryStep
from inspan.quantum.ir.circuit import Inputs
from inspan.quantum.ir.measurements import (
    Amplitudes,
    Density,
    Expectation,
    Measurement,
    Probabilities,
    Product,
    Square,
)
from inspan.quantum.statevector.matrix_terms import expect_term
from inspan.quantum.statevector.states import norms_of
from inspan.quantum.statevector.steps import ForwardPass, forward
from inspan.quantum.statevector.worker import Worker

_NO_INPUTS = Inputs(np.zeros((0, 1)), ())


class Readout:
    """Measures a batch of states. It may remap a sharded state, but always restores it."""

    def __init__(self, worker: Worker, frame: Frame, state: torch.Tensor) -> None:
        self._worker = worker
        self._frame = frame
        self._state = state

    def measure(self, measurements: Sequence[Measurement], share: Share) -> list[np.ndarray]:
        """A result [batch, ...] for each measurement."""
        results = [self._measure(m, share.rotated(row)) for row, m in enumerate(measurements)]
        return [
            self._worker.total(to_host(r) if isinstance(r, torch.Tensor) else r) for r in results
        ]

    def expect(
        self,
        observables: Sequence[Expectation],
        weights: Sequence[np.ndarray] | None,
        share: Share,
        image: torch.Tensor | None,
    ) -> torch.Tensor:
        """<ψ|H|ψ> for a share of H = Σ weight[batch] × observable. Writes Hψ to `image`.

        On a shard, the value is that shard's partial sum.
        """
        pairs = list(zip(observables, weights or [np.ones(1)] * len(observables), strict=True))
        words = tuple(observable.words for observable in observables)
        if any(words) and len(plan := readout_plan(words, self._frame, share)):
            coefficients = np.hstack([np.outer(weight, o.coefficients) for o, weight in pairs])
            value = self._observe(plan, coefficients, image)
        else:
            value = self._state.real.new_zeros(len(self._state))
            if image is not None:
                image.zero_()
        for observable, weight in pairs if share.part == 0 else ():
            for product in observable.products:
                value = value + self._expect_product(product, weight, image)
            for term in observable.terms:
                wires = {wire for factor in term.factors for wire in factor.wires}
                with self._made_local(wires, image) as frame:
                    value = value + expect_term(term, weight, frame, self._state, image)
        return value

    def write_adjoint(
        self,
        measurements: Sequence[Measurement],
        cotangents: Sequence[np.ndarray],
        share: Share,
        adjoint: torch.Tensor,
    ) -> None:
        """Writes the λ for which Re Σ cotangent × result changes by 2 Re <λ|dψ>."""
        pairs = list(zip(measurements, cotangents, strict=True))
        weighted = [(m, c) for m, c in pairs if isinstance(m, Expectation)]
        self.expect([m for m, _ in weighted], [c for _, c in weighted], share, adjoint)
        for measurement, cotangent in pairs:
            match measurement:
                case Probabilities(wires):
                    subsystem = Subsystem(self._frame, wires)
                    subsystem.add_probabilities_adjoint(self._state, cotangent, adjoint)
                case Amplitudes(wires):
                    Subsystem(self._frame, wires).add_amplitudes_adjoint(cotangent, adjoint)
                case Density(wires):
                    hermitian = tensor_like(self._state, (cotangent + cotangent.conj().mT) / 2)
                    action = partial(torch.matmul, other=hermitian)
                    with self._made_local(wires, adjoint) as frame:
                        Subsystem(frame, wires).expect(self._state, action, adjoint)
                case Square(observable):
                    image = Readout(self._worker, self._frame, self._image(observable, None))
                    adjoint += image._image(observable, [cotangent])

    def _measure(self, measurement: Measurement, share: Share) -> torch.Tensor | np.ndarray:
        match measurement:
            case Probabilities(wires):
                return Subsystem(self._frame, wires).probabilities(self._state)
            case Amplitudes(wires):
                return Subsystem(self._frame, wires).amplitudes(self._state)
            case Density(wires):
                with self._made_local(wires, None) as frame:
                    overlap = Subsystem(frame, wires).overlap(self._state[None], self._state)
                return np.asarray(overlap[0].conj())
            case Square(observable):
                squares = norms_of(self._image(observable, None)) ** 2
                return torch.from_numpy(squares).to(self._state.dtype.to_real())
        assert isinstance(measurement, Expectation)
        return self.expect([measurement], None, share, None)

    def _image(self, observable: Expectation, weights: Sequence[np.ndarray] | None) -> torch.Tensor:
        image = self._worker.backend.empty(tuple(self._state.shape))
        self.expect([observable], weights, WHOLE, image)
        return image

    def _expect_product(
        self, product: Product, weights: np.ndarray, image: torch.Tensor | None
    ) -> torch.Tensor:
        """Re <ψ|A|ψ> for A = weight[batch] × product. Adds (A + A†)ψ / 2 to `image`."""
        scales = tensor_like(self._state, weights * complex(product.scale))[:, None]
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
            state = readout._image(factor.hermitian_part(), None)
            if not factor.has_real_words:
                skew = factor.hermitian_part(-1j)
                state.add_(readout._image(skew, None), alpha=-1j if daggers else 1j)
        return state

    def _observe(
        self, plan: ReadoutPlan, coefficients: np.ndarray, image: torch.Tensor | None
    ) -> torch.Tensor:
        """Measures while undoing the remappings, so that Hψ is exchanged in one direction only."""
        observe, values = self._worker.backend.observe, list[torch.Tensor]()
        for remapping, _ in plan.stages:
            self._move(remapping.forward, self._state)
        for remapping, terms in reversed(plan.stages):
            if len(terms):
                adds = bool(values)
                values.append(observe(terms, terms.arrange(coefficients), self._state, image, adds))
            self._move(remapping.reverse, self._state, image)
        return sum(values[1:], values[0])

    @contextmanager
    def _made_local(self, wires: Iterable[int], image: torch.Tensor | None) -> Iterator[Frame]:
        """Remaps the state and `image` so that `wires` are local, and yields their frame."""
        remapping = remapping_for(self._frame, tuple(sorted(wires)))
        self._move(remapping.forward, self._state, image)
        yield remapping.frame
        self._move(remapping.reverse, self._state, image)

    def _move(self, steps: Sequence[UnitaryStep], *states: torch.Tensor | None) -> None:
        for step in steps:
            for state in states:
                if state is not None:
                    forward(step, ForwardPass(self._worker, _NO_INPUTS, state))
