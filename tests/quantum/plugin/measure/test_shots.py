import copy

import numpy as np
import pennylane as qml
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pennylane.exceptions import DeviceError

import inspan
from inspan.quantum.compiler.frame import MovingFrame
from inspan.quantum.statevector import sampling
from inspan.quantum.statevector.worker import Worker
from tests.quantum.circuits import (
    entangle,
    hermitian,
    random_angles,
    random_gates,
    random_hamiltonian,
)
from tests.quantum.oracle import assert_close
from tests.quantum.statistics import (
    SIGNIFICANCE,
    assert_drawn_from,
    assert_mean_within_noise,
    p_value,
)


def run(prepare, measure, shots, name="inspan.qubit", seed=0, **options):
    def circuit():
        prepare()
        return measure()

    return qml.QNode(circuit, qml.device(name, seed=seed, **options), shots=shots)()


def exact(prepare, measure, **options):
    return run(prepare, measure, None, "default.qubit", **options)


def scramble(width=4):
    random_gates(random_angles(2 * width + 4), width, gates=20, seed=width)


def bell():
    qml.Hadamard(0)
    qml.CNOT([0, 1])


@pytest.mark.parametrize(
    ("width", "shots", "c_dtype"),
    [(1, 1000, np.complex128), (5, 20_000, np.complex64), (10, 100_000, np.complex128)],
)
def test_samples_follow_the_state(width, shots, c_dtype, backend):
    wires = np.random.default_rng(0).permutation(width).tolist()
    bits = run(
        lambda: scramble(width), lambda: qml.sample(wires=wires), shots, c_dtype=c_dtype, **backend
    )
    assert_drawn_from(bits, exact(lambda: scramble(width), lambda: qml.probs(wires)))


@pytest.mark.parametrize("block_bits", [1, 3, 7])
def test_samples_are_right_for_any_size_of_block(block_bits, backend, monkeypatch):
    monkeypatch.setattr(sampling, "_bucket_bits", lambda bits, shots: block_bits)
    monkeypatch.setattr(sampling, "_CHUNK_AMPLITUDES", 1 << 14)
    bits = run(lambda: scramble(7), qml.sample, 30_000, wires=7, **backend)
    assert_drawn_from(bits, exact(lambda: scramble(7), qml.probs, wires=7))


def test_the_chi_squared_test_notices_a_small_bias():
    counts = np.random.default_rng(0).multinomial(100_000, [0.26, 0.24, 0.25, 0.25])
    assert p_value(counts, np.full(4, 0.25)) < SIGNIFICANCE


def test_shots_are_independent_of_their_neighbours():
    bits = run(lambda: scramble(2), qml.sample, 40_000, wires=2)
    probabilities = exact(lambda: scramble(2), qml.probs, wires=2)
    assert_drawn_from(bits.reshape(-1, 4), np.kron(probabilities, probabilities))


@given(
    st.lists(
        st.lists(st.sampled_from([0, 0, 1e-30, 0.3, 1]), min_size=8, max_size=8).filter(
            lambda row: max(row) > 0.1
        ),
        min_size=1,
        max_size=5,
    )
)
def test_the_extreme_random_numbers_never_draw_an_empty_amplitude(rows):
    state = torch.tensor(rows, dtype=torch.complex64)
    owners = np.repeat(np.arange(len(rows)), 2)
    uniforms = np.tile([[0.0, 0.0], [1 - 2**-53] * 2], (len(rows), 1))
    for shots in (0, 100):  # with blocks, and without
        frame = MovingFrame([0, 1, 2])
        blocks = sampling.buckets_of(Worker(None), state, frame, shots)
        drawn = sampling.Sampler(blocks, frame).draw(owners, uniforms)
        assert (np.array(rows)[owners, drawn] > 0.1).all()


MEASUREMENTS = {
    "sample": lambda: qml.sample(),
    "one wire": lambda: qml.sample(wires=1),
    "small integers": lambda: qml.sample(wires=[2, 0], dtype="int8"),
    "word": lambda: qml.sample(qml.Z(0) @ qml.X(2)),
    "counts": lambda: qml.counts(),
    "all counts": lambda: qml.counts(wires=[1, 0], all_outcomes=True),
    "counts of a word": lambda: qml.counts(2 * qml.Z(0), all_outcomes=True),
    "counts of a projector": lambda: qml.counts(qml.Projector([1, 0], [0, 1]), all_outcomes=True),
    "probs": lambda: qml.probs([1, 0]),
    "rotated probs": lambda: qml.probs(op=qml.X(2) @ qml.Z(0)),
    "expval": lambda: qml.expval(qml.X(2) + 2 * qml.Z(0) @ qml.Z(1) + qml.Identity(0)),
    "var": lambda: qml.var(qml.Z(0)),
}


def assert_same_structure(ours, theirs):
    if isinstance(theirs, tuple | list):
        assert (type(ours), len(ours)) == (type(theirs), len(theirs))
        for pair in zip(ours, theirs, strict=True):
            assert_same_structure(*pair)
    elif isinstance(theirs, dict):
        assert ours == theirs
    else:
        assert np.asarray(ours).dtype == np.asarray(theirs).dtype
        assert_close(ours, theirs)


@pytest.mark.parametrize("angle", [np.pi, np.array([np.pi, 0])], ids=["single", "batch"])
@pytest.mark.parametrize("shots", [1, 7, (3, (2, 2))])
@pytest.mark.slow
def test_results_have_the_form_of_default_qubits(shots, angle, backend):
    def prepare():  # so that every outcome is certain, but for the last wire's
        qml.RX(angle, 0)
        qml.CNOT([0, 1])

    def prepare_for(name):
        return lambda: (
            prepare(),
            qml.Hadamard(2) if name in ("word", "rotated probs", "expval") else None,
        )

    for name, measure in MEASUREMENTS.items():
        for measurements in (measure, lambda measure=measure: (measure(), qml.expval(qml.Z(1)))):
            ours = run(prepare_for(name), measurements, shots, wires=3, **backend)
            theirs = run(prepare_for(name), measurements, shots, "default.qubit", wires=3)
            assert_same_structure(ours, theirs)


OBSERVABLES = {
    "X": lambda: qml.X(1),
    "word": lambda: -2 * qml.Y(3) @ qml.X(0) @ qml.Z(1),
    "Hadamard": lambda: qml.Hadamard(2) @ qml.Y(0),
    "Hermitian": lambda: hermitian(3, 1),
    "Projector": lambda: qml.Projector([1, 0], [3, 0]),
    "vector Projector": lambda: qml.Projector(np.array([0.6, 0.8j]), 2),
    "commuting sum": lambda: qml.X(0) @ qml.Y(1) + 0.3 * qml.Y(1) @ qml.Z(2) + 0.1 * qml.X(0),
    "other sum": lambda: qml.X(0) @ qml.Z(1) + 0.5 * qml.Z(0),
    "a commutator": lambda: 1j * (qml.Hadamard(0) @ qml.X(0) - qml.X(0) @ qml.Hadamard(0)),
    "an imaginary factor": lambda: 1j * qml.X(0) @ qml.Z(0) @ qml.Hadamard(1),
    "a square": lambda: (hermitian(0) + qml.X(0)) @ (hermitian(0) + qml.X(0)),
    "sum with a matrix": lambda: 0.5 * hermitian(2) @ qml.X(0) - qml.Y(3),
}


def test_every_observable_from_one_state(backend):
    """Each turns the state to a basis of its own, and must leave it fit for the next."""
    shots, makers = 20_000, list(OBSERVABLES.values())
    samples = run(scramble, lambda: [qml.sample(make()) for make in makers], shots, **backend)
    state = exact(scramble, qml.state, wires=4)
    for make, values in zip(makers, samples, strict=True):
        spectrum, basis = np.linalg.eigh(qml.matrix(make(), range(4)))
        levels, level_of = np.unique(spectrum.round(9), return_inverse=True)
        counts = np.isclose(values[:, None], levels).sum(axis=0)
        assert counts.sum() == shots
        assert (
            p_value(counts, np.bincount(level_of, np.abs(basis.conj().T @ state) ** 2))
            > SIGNIFICANCE
        )


@pytest.mark.parametrize("name", OBSERVABLES)
def test_the_mean_of_every_observable(name):
    state, matrix = exact(scramble, qml.state, wires=4), qml.matrix(OBSERVABLES[name](), range(4))
    mean = run(scramble, lambda: qml.expval(OBSERVABLES[name]()), 100_000)
    assert_mean_within_noise(
        mean, (state.conj() @ matrix @ state).real, 4 * np.linalg.norm(matrix, 2) ** 2, 100_000
    )


def test_amplitudes_typed_to_four_digits():
    assert 400 < run(lambda: qml.StatePrep([0.7071, 0.7071], 0), qml.sample, 1000).sum() < 600


@pytest.mark.parametrize("terms", [3, 150])
@pytest.mark.slow
def test_the_mean_of_a_hamiltonian(terms, backend):
    words = random_hamiltonian(list(range(4)), terms, np.random.default_rng(0))
    diagonal = qml.sum(
        *(qml.prod(*(qml.Z(w) for w in range(5) if k >> w & 1)) for k in range(1, 32))
    )
    for energy, bound in (
        (words, np.abs(words.coeffs).sum()),
        (diagonal + hermitian(1), 33),
        (diagonal, 31),
    ):
        mean = run(lambda: scramble(5), lambda e=energy: qml.expval(e), 200_000, **backend)
        # Terms from one draw may move together, but those of different draws do not.
        variance = bound**2 if terms == 3 or energy is not words else 4 * (words.coeffs**2).sum()
        assert_mean_within_noise(
            mean, exact(lambda: scramble(5), lambda e=energy: qml.expval(e)), variance, 200_000
        )


def test_what_can_be_measured_together_comes_from_the_same_shots():
    def measure():
        words = qml.X(1), qml.X(0), qml.Z(1), qml.Y(0), qml.Y(1)
        return *map(qml.sample, words), qml.sample(wires=0), qml.sample(wires=1), qml.counts()

    x1, x0, z1, y0, y1, first, second, counts = run(bell, measure, 500)
    assert 200 < first.sum() == counts["11"] < 300
    assert [x0.tolist(), y0.tolist(), first.tolist()] == [
        x1.tolist(),
        (-y1).tolist(),
        second.tolist(),
    ]
    assert z1.tolist() == (1 - 2 * second[:, 0]).tolist()


def test_the_parts_of_a_shot_vector_are_parts_of_one_run():
    parts = run(scramble, qml.sample, (10, 30, 10))
    assert np.concatenate(parts).tolist() == run(scramble, qml.sample, 50).tolist()


def test_one_eigenvalue_is_one_key():
    weights = qml.dot([0.1, 0.2, 0.3], [qml.Z(0), qml.Z(1), qml.Z(2)])
    counts = run(
        lambda: [qml.H(w) for w in range(3)], lambda: qml.counts(weights, all_outcomes=True), 200
    )
    assert list(counts) == [-0.6, -0.4, -0.2, 0, 0.2, 0.4, 0.6]


class TestSeeds:
    @staticmethod
    def calls(device, count=2):
        tape = qml.tape.make_qscript(lambda: (scramble(), qml.sample())[1], shots=40)()
        return [qml.execute([tape], device)[0].tolist() for _ in range(count)]

    @pytest.mark.parametrize("make", [int, np.random.default_rng, np.random.SeedSequence])
    def test_a_seed_repeats_and_each_call_is_new(self, make):
        first, again, other = (
            self.calls(qml.device("inspan.qubit", seed=make(s))) for s in (1, 1, 2)
        )
        assert first == again != other
        assert first[0] != first[1]

    def test_the_default_follows_numpy_and_none_does_not(self):
        def draw(**options):
            np.random.seed(3)  # noqa: NPY002
            return self.calls(qml.device("inspan.qubit", **options))

        assert draw() == draw()
        assert draw(seed=None) != draw(seed=None)

    def test_a_copy_goes_on_as_its_original(self):
        device = qml.device("inspan.qubit")
        assert self.calls(copy.deepcopy(device)) == self.calls(device)

    @pytest.mark.usefixtures("partition_small_jobs")
    def test_samples_do_not_depend_on_the_devices(self, devices):
        def prepare():
            qml.RX(np.full(5, 0.9), 0)
            entangle(random_angles(24), range(12))
            qml.cond(qml.measure(3), qml.RY)(0.4, 1)

        ours, alone = (run(prepare, qml.sample, 60, devices=each) for each in (devices, "cpu"))
        assert ours.tolist() == alone.tolist()
        assert len({sample.tobytes() for sample in ours}) == 5


@pytest.mark.parametrize(
    ("prepare", "measure", "error", "message"),
    [
        (lambda: qml.RX(np.nan, 0), qml.sample, ValueError, "holds NaN"),
        (lambda: qml.RX(np.array([0, np.inf]), 0), qml.counts, ValueError, "holds NaN"),
        (lambda: qml.StatePrep([1.0, 1.0], 0), qml.probs, ValueError, "do not sum to 1.* 2"),
        (lambda: qml.StatePrep([0.0, 0.0], 0), qml.probs, ValueError, "do not sum to 1.* 0"),
        (bell, qml.state, DeviceError, "StateMP is not accepted with finite shots"),
        (lambda: qml.RX(np.nan, 0), lambda: qml.classical_shadow([0]), ValueError, "holds NaN"),
        (
            bell,
            lambda: qml.expval(qml.SparseHamiltonian(qml.X(0).sparse_matrix(), 0)),
            DeviceError,
            "SparseHamiltonian is not supported.*with shots",
        ),
    ],
)
def test_what_cannot_be_sampled(prepare, measure, error, message):
    with pytest.raises(error, match=message):
        run(prepare, measure, 10)


@pytest.mark.parametrize(
    ("measure", "shots", "wires"),
    [(qml.sample, 10**13, 2), (lambda: qml.counts(all_outcomes=True), 1, 45), (qml.probs, 1, 45)],
)
def test_results_that_cannot_fit_are_refused(measure, shots, wires):
    with pytest.raises(inspan.OutOfMemoryError, match="results would need"):
        run(bell, measure, shots, wires=wires)


def test_with_shots_gradients_come_from_the_parameter_shift_rule():
    def circuit(x):
        qml.RY(x, 0)
        return qml.expval(qml.Z(0))

    device = qml.device("inspan.qubit", seed=0)
    slope = qml.grad(qml.QNode(circuit, device, shots=10_000))(qml.numpy.array(0.4))
    assert slope != pytest.approx(-np.sin(0.4), abs=1e-9)
    assert_mean_within_noise(slope, -np.sin(0.4), 0.5, 10_000)
    with pytest.raises(qml.exceptions.QuantumFunctionError, match="does not support adjoint"):
        qml.QNode(circuit, device, shots=10, diff_method="adjoint")(0.4)
