"""Every channel of `default.mixed`, and comparisons with that device."""

import numpy as np
import pennylane as qml
from pennylane import math

from tests.quantum.circuits import Kind, random_amplitudes, random_unitary
from tests.quantum.oracle import assert_close, value_and_gradients


def share(angle):
    """A strength strictly between 0 and 1."""
    return 0.26 + 0.24 * math.sin(angle)


def random_kraus(width, rng, count=4):
    size = 2**width
    return list(random_unitary(width + 2, rng)[:, :size].reshape(count, size, size))


def random_density(width, rng):
    vectors = np.array([random_amplitudes(width, rng) for _ in range(3)])
    return np.einsum("k,ka,kb->ab", [0.5, 0.3, 0.2], vectors, vectors.conj())


def constant(array, like):
    return math.convert_like(np.asarray(array, complex), like)


class Leak(qml.operation.Channel):
    """A user's own channel, with complex Kraus matrices that depend on its parameter."""

    num_params = num_wires = 1

    @staticmethod
    def compute_kraus_matrices(angle):
        kept, lost = math.cos(angle), math.sin(angle)
        first = constant([[1, 0], [0, 0]], angle) + kept * constant([[0, 0], [0, 1j]], angle)
        return [first, lost * constant([[0, 0.6], [0, 0.8j]], angle)]


def _by_strengths(name, count):
    channel = getattr(qml, name)
    return Kind(name, 1, count, lambda a, w, rng: channel(*map(share, a), wires=w))


def _pauli_error(a, w, rng):
    strength = share(a[0]) if len(w) < 3 else 0.3  # The oracle cannot train a wider one.
    return qml.PauliError("".join(rng.choice(list("IXYZ"), len(w))), strength, w)


def _thermal(ratio):
    def make(a, w, rng):
        t1 = 1 + share(a[1])
        return qml.ThermalRelaxationError(
            share(a[0]), t1, t1 * (ratio + share(a[2])), share(a[3]), w
        )

    return Kind("ThermalRelaxationError", 1, 4, make)


def _density(a, w, rng):
    first, second = (constant(random_density(len(w), rng), a[0]) for _ in range(2))
    return qml.QubitDensityMatrix(share(a[0]) * first + (1 - share(a[0])) * second, w)


ONE_STRENGTH = "BitFlip", "PhaseFlip", "DepolarizingChannel", "AmplitudeDamping", "PhaseDamping"
CHANNELS = [
    *(_by_strengths(name, 1) for name in ONE_STRENGTH),
    *(_by_strengths(name, 2) for name in ("GeneralizedAmplitudeDamping", "ResetError")),
    *(Kind("PauliError", width, 1, _pauli_error) for width in (1, 2, 3)),
    *map(_thermal, (0.3, 1.3)),  # PennyLane has other Kraus matrices above t2 = t1.
    *(
        Kind(
            "QubitChannel",
            width,
            0,
            lambda a, w, rng: qml.QubitChannel(random_kraus(len(w), rng), w),
        )
        for width in (1, 2, 3)
    ),
    *(Kind("QubitDensityMatrix", width, 1, _density) for width in (1, 2)),
]


def mixed(wires=None, **options):
    return qml.device("inspan.mixed", wires=wires, **{"devices": "cpu", **options})


def default(circuit, wires=None):
    return qml.QNode(circuit, qml.device("default.mixed", wires=wires))


def _twice(node):
    """The mix of results gives the first a tiny weight, which would loosen a lone one's test."""

    def repeated(*arguments):
        results = node(*arguments)
        return 2 * (tuple(results) if isinstance(results, tuple | list) else (results,))

    return repeated


def assert_agree(ours, oracle, arguments, interface="torch", tolerance=1e-10):
    """The oracle runs under autograd, since under torch it cannot train all channels."""
    expected, slopes = value_and_gradients(_twice(oracle), arguments, "autograd")
    values, gradients = value_and_gradients(_twice(ours), arguments, interface)
    assert max(np.abs(slope).max() for slope in slopes) > 1e-5, "a trivial test"
    for actual, wanted in zip((values, *gradients), (expected, *slopes), strict=True):
        assert_close(actual, wanted, tolerance)


def assert_matches_default(circuit, *arguments, wires=None, interface="torch", **options):
    ours = qml.QNode(circuit, mixed(wires, **options))
    assert_agree(ours, default(circuit, wires), arguments, interface)
