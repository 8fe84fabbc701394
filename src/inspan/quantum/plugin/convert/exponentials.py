"""`qml.exp`, `qml.evolve` and `qml.TrotterProduct`, as rotations about Pauli words if they can be.

PennyLane decomposes only a single Pauli word, and not under torch.
"""

import sys
from collections.abc import Iterator, Sequence
from itertools import accumulate, combinations
from numbers import Integral
from typing import Any

import pennylane as qml
from autograd.tracer import isbox
from pennylane.exceptions import DeviceError
from pennylane.operation import Operator
from pennylane.ops import Controlled, Evolution, Exp, Pow
from pennylane.pauli import PauliWord

from inspan.quantum.ir.gf2 import Span, parity
from inspan.quantum.plugin.convert.algebra import count_multiplied_out, linear_terms, weighted_words
from inspan.quantum.plugin.convert.evolutions import NotPauliError, exponential_evolution
from inspan.quantum.plugin.convert.operator_matrices import MAX_MATRIX_WIRES
from inspan.quantum.plugin.convert.parameters import (
    is_real,
    is_traced,
    is_trainable,
    numbers_of,
    stacked,
    to_array,
)
from inspan.quantum.plugin.convert.templates import PauliRotations
from inspan.quantum.plugin.tracing.trace import active_trace

_MAX_WORDS_OF_PRODUCTS = 4096  # Beyond, a matrix is cheaper if the wires are few enough for one.
# Up to this width, the user's framework finds the matrix as quickly as the engine would evolve.
_MAX_NARROW_WIRES = 6
# A compiled function finds a constant matrix only once, and up to this width it is quick to apply.
_MAX_COMPILED_WIRES = 9


def evolution_gates(op: Operator) -> list[Operator] | None:
    """Native gates for an exponential or a pulse. It is None if its matrix should be used."""
    if isinstance(op, Exp):
        if (rotations := commuting_rotations(op)) is not None:
            return rotations
    elif op.t is None:
        raise ValueError(f"{op.name} needs its parameters and times: call it with (params, t).")
    has_matrix = op.has_matrix and 0 < len(op.wires) <= MAX_MATRIX_WIRES
    if has_matrix and _prefers_matrix(op):
        return None
    try:
        if isinstance(op, Exp):
            return [exponential_evolution(op)]
        from inspan.quantum.plugin.convert.pulses import pulse_evolution  # Only pulses need JAX.

        return [pulse_evolution(op)]
    except NotPauliError as error:
        if has_matrix:
            return None
        raise DeviceError(
            f"{op.name} on {len(op.wires)} wires is not supported, since {error}. Only a unitary "
            f"evolution under Pauli words may have more than {MAX_MATRIX_WIRES} wires."
        ) from None


def controlled_powers(op: Operator) -> list[Operator] | None:
    """Moves a power inside the controls of an exponential, where PennyLane fails to take it."""
    if type(op) is qml.ControlledSequence and isinstance(op.base, Exp):
        powers = reversed([qml.pow(op.base, 1 << k) for k in range(len(op.control))])
        return [qml.ctrl(power, [wire]) for power, wire in zip(powers, op.control, strict=True)]
    if isinstance(op, Pow) and isinstance(op.z, Integral) and isinstance(op.base, Controlled):
        gate = op.base
        if isinstance(gate.base, Exp):
            return [qml.ctrl(qml.pow(gate.base, op.z), gate.control_wires, gate.control_values)]
    return None


def commuting_rotations(op: Exp) -> list[Operator] | None:
    """A rotation for each term, if they are commuting Pauli words and the result is unitary."""
    # Only an Evolution's form says that the exponent stays imaginary as the coefficient moves.
    if isinstance(op, Evolution):
        if not is_real(op.param):
            return None
    elif is_trainable(op.coeff) or to_array(op.coeff).real.any():
        return None
    if (terms := _commuting_terms(op.base)) is None:
        return None
    rotations = []
    for coefficient, word in terms:
        angle, letters = -2 * coefficient * qml.math.imag(op.coeff), "".join(word.values())
        rotations.append(
            qml.PauliRot(angle, letters, [*word]) if word else qml.GlobalPhase(angle / 2)
        )
    return rotations


def trotter_rotations(op: qml.TrotterProduct) -> PauliRotations | None:
    """All its rotations as one operation, if each operand is a sum of commuting Pauli words."""
    time, options = op.data[-1], op.hyperparameters
    operands = [_commuting_terms(operand) for operand in options["base"].operands]
    groups = [terms for terms in operands if terms is not None]
    if len(groups) < len(operands) or not is_real(time) or not any(groups):
        return None
    coefficients, words = zip(*(term for terms in groups for term in terms), strict=True)
    starts = [0, *accumulate(map(len, groups))]
    stages = list(_suzuki(options["order"], len(groups)))
    fractions = sorted({fraction for _, fraction in stages})
    order = tuple(
        fractions.index(fraction) * len(words) + term
        for operand, fraction in stages
        for term in range(starts[operand], starts[operand + 1])
    )
    # Like PennyLane's, this approximates exp(+iHt).
    step = qml.math.expand_dims(qml.math.real(time), -1) * (-2 / options["n"])
    weights = stacked(coefficients)
    step, weights = qml.math.coerce(
        [step, weights + 0.0], like=qml.math.get_interface(step, weights)
    )
    angles = qml.math.concatenate([fraction * step * weights for fraction in fractions], axis=-1)
    return PauliRotations(angles, op.wires, words, order * options["n"])


def _prefers_matrix(op: Operator) -> bool:
    if not isinstance(op, Exp):
        return len(op.wires) <= _MAX_NARROW_WIRES
    if any(map(isbox, numbers_of(op.base))):  # Autograd has no matrix exponential.
        return False
    is_constant = _is_compiled() and not any(map(is_traced, numbers_of(op)))
    return len(op.wires) <= (_MAX_COMPILED_WIRES if is_constant else _MAX_NARROW_WIRES)


def _is_compiled() -> bool:
    """JAX has no public way to tell, but for running an operation, which would claim the GPU."""
    is_eager = getattr(sys.modules.get("jax._src.core"), "trace_state_clean", lambda: True)
    return bool(active_trace() or not is_eager())


def _suzuki(order: int, operands: int) -> Iterator[tuple[int, float]]:
    """One step of the product formula: which operand acts, for what fraction of the time."""
    if order == 1:
        yield from ((operand, 1.0) for operand in reversed(range(operands)))
    elif order == 2:
        yield from ((operand, 0.5) for operand in (*range(operands), *reversed(range(operands))))
    else:
        outer = 1 / (4 - 4 ** (1 / (order - 1)))
        for part in (outer, outer, 1 - 4 * outer, outer, outer):
            yield from ((operand, part * inner) for operand, inner in _suzuki(order - 2, operands))


def _commuting_terms(generator: Operator) -> list[tuple[Any, PauliWord]] | None:
    """The generator's real coefficients and words. None unless all the words commute."""
    terms = linear_terms(generator)
    is_long = count_multiplied_out(terms) > max(_MAX_WORDS_OF_PRODUCTS, len(terms))
    if is_long and len(generator.wires) <= MAX_MATRIX_WIRES:
        return None
    words = weighted_words(terms)
    if words is None or not all(is_real(coefficient) for coefficient, _ in words):
        return None
    if not _all_commute([word for _, word in words]):
        return None
    return [(qml.math.real(coefficient) * 1.0, word) for coefficient, word in words]


def _all_commute(words: Sequence[PauliWord]) -> bool:
    """Commutation is bilinear over GF(2), so a basis of at most 2n words decides it."""
    wires = {wire for word in words for wire in word}
    position, n = {wire: index for index, wire in enumerate(wires)}, len(wires)
    bits = {"X": 1, "Z": 1 << n, "Y": 1 | 1 << n}
    span = Span(sum(bits[letter] << position[w] for w, letter in word.items()) for word in words)
    return not any(parity(a & b >> n) ^ parity(b & a >> n) for a, b in combinations(span.basis, 2))
