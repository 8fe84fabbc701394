"""Exact results from states, and the adjoint states from which their gradients start."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from inspan.quantum.backends import Backend
from inspan.quantum.evolution import norms_of
from inspan.quantum.frame import Frame
from inspan.quantum.indexing import Subsystem, like, to_host
from inspan.quantum.measurements import (
    Amplitudes,
    Density,
    Expectation,
    Measurement,
    Probabilities,
    Square,
)
from inspan.quantum.paulis import WHOLE, Share, pauli_sum
from inspan.quantum.terms import expect_term


class Readout:
    def __init__(self, backend: Backend, frame: Frame, state: torch.Tensor) -> None:
        self._backend = backend
        self._frame = frame
        self._state = state

    def measure(self, measurements: Sequence[Measurement], share: Share) -> list[np.ndarray]:
        """A result [sample, ...] for each measurement."""
        results = [self._measure(m, share.rotated(row)) for row, m in enumerate(measurements)]
        return [to_host(r) if isinstance(r, torch.Tensor) else r for r in results]

    def expect(
        self,
        observables: Sequence[Expectation],
        weights: Sequence[np.ndarray] | None,
        share: Share,
        image: torch.Tensor | None,
    ) -> torch.Tensor:
        """<ψ|H|ψ> for a share of H = Σ weight[sample] × observable. Writes Hψ to `image`."""
        pairs = list(zip(observables, weights or [np.ones(1)] * len(observables), strict=True))
        words = tuple(observable.words for observable in observables)
        if words and len(terms := pauli_sum(words, self._frame, share)):
            coefficients = np.hstack([np.outer(weight, o.coefficients) for o, weight in pairs])
            value = self._backend.observe(terms, terms.arrange(coefficients), self._state, image)
        else:
            value = self._state.real.new_zeros(len(self._state))
            if image is not None:
                image.zero_()
        for observable, weight in pairs:
            for term in observable.terms if share.part == 0 else ():
                value = value + expect_term(term, weight, self._frame, self._state, image)
        return value

    def write_adjoint(
        self,
        measurements: Sequence[Measurement],
        cotangents: Sequence[np.ndarray],
        share: Share,
        adjoint: torch.Tensor,
    ) -> None:
        """The λ for which Re Σ cotangent × result changes by 2 Re <λ|dψ>."""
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
                    hermitian = like(self._state, (cotangent + cotangent.conj().mT) / 2)
                    action = partial(torch.matmul, other=hermitian)
                    Subsystem(self._frame, wires).expect(self._state, action, adjoint)
                case Square(observable):
                    image = Readout(self._backend, self._frame, self._image(observable, None))
                    adjoint += image._image(observable, [cotangent])

    def _measure(self, measurement: Measurement, share: Share) -> torch.Tensor | np.ndarray:
        match measurement:
            case Probabilities(wires):
                return Subsystem(self._frame, wires).probabilities(self._state)
            case Amplitudes(wires):
                return Subsystem(self._frame, wires).amplitudes(self._state)
            case Density(wires):
                overlap = Subsystem(self._frame, wires).overlap(self._state[None], self._state)
                return np.asarray(overlap[0].conj())
            case Square(observable):
                squares = norms_of(self._image(observable, None)) ** 2
                return torch.from_numpy(squares).to(self._state.dtype.to_real())
        assert isinstance(measurement, Expectation)
        return self.expect([measurement], None, share, None)

    def _image(self, observable: Expectation, weights: Sequence[np.ndarray] | None) -> torch.Tensor:
        image = self._backend.empty(tuple(self._state.shape))
        self.expect([observable], weights, WHOLE, image)
        return image
