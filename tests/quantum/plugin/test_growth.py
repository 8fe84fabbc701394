"""Work stays in proportion to the job. Most sizes here could never be multiplied out."""

import numpy as np
import pennylane as qml
import pytest
import scipy.sparse
import torch

import inspan
from inspan.quantum.plugin.convert import exponentials
from inspan.quantum.plugin.measure import traced_observables
from tests.quantum.circuits import entangle, hermitian, random_angles, random_hamiltonian
from tests.quantum.oracle import assert_close, assert_matches_oracle, assert_same_derivatives

WIRES = range(6)


def ours(**options):
    return qml.device("inspan.qubit", **{"devices": "cpu", **options})


def as_matrix(observable):
    """Its Hermitian part."""
    matrix = qml.matrix(observable)
    return qml.Hermitian((matrix + matrix.conj().T) / 2, observable.wires)


def long_sum(seed):
    return random_hamiltonian(list(WIRES), 20, np.random.default_rng(seed)) * 0.2


PRODUCTS = {
    "words": lambda: qml.prod(long_sum(0), long_sum(1), long_sum(0)),
    "not hermitian": lambda: qml.prod(long_sum(0), 1j * long_sum(1) + qml.X(0), long_sum(2)),
    "matrices": lambda: qml.prod(hermitian(0, 1, 2, 3) + qml.Y(0), hermitian(5, 3, 2, 4), qml.X(2)),
    "projector": lambda: qml.prod(qml.Projector([0, 1, 1, 0], range(4)), qml.X(3) + qml.Y(4)),
    "nested": lambda: qml.prod(PRODUCTS["matrices"]() + qml.Z(1), qml.X(1) + qml.Y(4)) + qml.Z(0),
}


@pytest.mark.parametrize("measure", [qml.expval, qml.var])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_of_sums(name, measure, backend):
    def circuit(angles, observable):
        entangle(angles, WIRES)
        qml.RX(angles[:2], 0)
        return measure(observable)

    observable = PRODUCTS[name]()
    assert_matches_oracle(
        lambda angles: circuit(angles, observable),
        random_angles(12),
        oracle=lambda angles, matrix=as_matrix(observable): circuit(angles, matrix),  # noqa: B008
        **backend,
    )


@pytest.mark.parametrize("name", ["not hermitian", "projector"])
@pytest.mark.slow
def test_a_product_of_sums_on_shards(name, backend):
    def circuit(angles, observable):
        entangle(angles, WIRES)
        return qml.expval(observable), qml.var(observable)

    observable = PRODUCTS[name]()
    assert_matches_oracle(
        lambda angles: circuit(angles, observable),
        random_angles(12),
        oracle=lambda angles, matrix=as_matrix(observable): circuit(angles, matrix),  # noqa: B008
        **{**backend, "devices": [backend["devices"]] * 4, "shard": True},
    )


def repeated_factors(weights, wires=4):
    """Multiplied out, it has a term for each subset of the weights."""
    return qml.prod(
        *(
            qml.Projector([0], [k % wires]) + qml.s_prod(weight, qml.Projector([1], [k % wires]))
            for k, weight in enumerate(weights)
        )
    )


@pytest.mark.parametrize("measure", [qml.expval, qml.var])
@pytest.mark.parametrize("idle", [0, 6], ids=["from the state", "from a density matrix"])
def test_a_product_of_forty_traced_sums(idle, measure, interface):
    def circuit(angles, weights):
        for wire in range(4 + idle):
            qml.RY(angles[wire % 4], wire)
        return measure(repeated_factors(weights))

    def exact(angles, weights):
        ones, values = qml.math.sin(angles / 2) ** 2, qml.math.prod(weights.reshape(-1, 4), axis=0)
        mean, square = (qml.math.prod(1 - ones + ones * values**power) for power in (1, 2))
        return mean if measure is qml.expval else square - mean**2

    arguments = random_angles(4), 1 + random_angles(40) / 20
    assert_same_derivatives(qml.QNode(circuit, ours()), exact, arguments, interface)
    assert_close(qml.QNode(circuit, ours())(*arguments), exact(*arguments))


@pytest.mark.parametrize("measure", [qml.expval, qml.var, qml.sample])
def test_shots_of_a_product_of_many_sums(measure):
    @qml.set_shots(10)
    @qml.qnode(ours())
    def circuit():
        qml.BasisState(np.ones(18), range(18))
        return measure(repeated_factors([0.5] * 36, wires=18))

    expected = {qml.expval: 1, qml.var: 0, qml.sample: np.ones(10)}[measure]
    assert_close(circuit() * 2.0**36, expected)


def test_shots_of_commuting_sums_need_no_eigenbasis():
    chain = qml.sum(*(qml.X(wire) @ qml.X(wire + 1) for wire in range(15)))

    @qml.set_shots(10)
    @qml.qnode(ours())
    def circuit():
        qml.AngleEmbedding([np.pi / 2] * 16, range(16), "Y")
        return qml.sample(chain @ chain)

    assert_close(circuit(), [15**2] * 10)


def variance_circuit(words):
    def circuit(angles, weights):
        entangle(angles, WIRES)
        qml.RX(angles[:2], 1)
        return qml.var(qml.dot(list(weights), words)), qml.expval(qml.Z(0))

    return circuit


def variance_oracle(words):
    matrices = np.array([qml.matrix(word, WIRES) for word in words])

    def oracle(angles, weights):
        def circuit():
            entangle(angles, WIRES)
            qml.RX(angles[:2], 1)
            return qml.state(), qml.expval(qml.Z(0))

        states, other = qml.QNode(circuit, qml.device("default.qubit", wires=WIRES))()
        matrix = qml.math.tensordot(weights + 0j, qml.math.convert_like(matrices, states), 1)
        images = states @ matrix.T
        mean = qml.math.real(qml.math.sum(qml.math.conj(states) * images, axis=1))
        return qml.math.real(qml.math.sum(qml.math.conj(images) * images, axis=1)) - mean**2, other

    return oracle


@pytest.mark.parametrize("small_bytes", [1 << 30, 0], ids=["in the framework", "by rotations"])
def test_the_variance_of_many_traced_words(small_bytes, interface, backend, monkeypatch):
    monkeypatch.setattr(traced_observables, "_SMALL_BYTES", small_bytes)
    words = [*random_hamiltonian(list(WIRES), 30, np.random.default_rng(0)).ops, qml.Identity(0)]
    device, arguments = ours(**backend), (random_angles(12), random_angles(31) / 3)
    circuit = qml.QNode(variance_circuit(words), device)
    assert_same_derivatives(circuit, variance_oracle(words), arguments, interface)
    traced = [torch.tensor(argument, requires_grad=True) for argument in arguments]
    tapes, _ = qml.workflow.construct_batch(circuit, level="device")(*traced)
    assert sum(len(tape.measurements) for tape in tapes) <= 3


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_variance_by_rotations_in_single_precision(scale, backend, monkeypatch):
    monkeypatch.setattr(traced_observables, "_SMALL_BYTES", 0)
    words = random_hamiltonian(list(WIRES), 30, np.random.default_rng(0)).ops
    circuit = qml.QNode(variance_circuit(words), ours(c_dtype=np.complex64, **backend))
    assert_same_derivatives(
        lambda angles, weights: circuit(angles, scale * weights)[0] / scale**2,
        lambda angles, weights: variance_oracle(words)(angles, weights)[0],
        (random_angles(12), random_angles(30) / 9),
        "torch",
        tolerance=2e-5,
    )


@pytest.mark.parametrize("small_bytes", [1 << 30, 0], ids=["in the framework", "by rotations"])
@pytest.mark.slow
def test_the_variance_of_many_traced_words_under_jit(small_bytes, jax, monkeypatch):
    monkeypatch.setattr(traced_observables, "_SMALL_BYTES", small_bytes)
    words = random_hamiltonian(list(WIRES), 24, np.random.default_rng(0)).ops
    circuit, arguments = (
        qml.QNode(variance_circuit(words), ours()),
        (random_angles(12), np.ones(24)),
    )
    gradients = jax.jit(jax.grad(lambda *a: circuit(*a)[0].sum(), (0, 1)))(*arguments)
    tensors = [torch.tensor(argument, requires_grad=True) for argument in arguments]
    expected = torch.autograd.grad(variance_oracle(words)(*tensors)[0].sum(), tensors)
    for pair in zip(gradients, expected, strict=True):
        assert_close(*pair, 1e-9)


def test_a_variance_on_a_later_tape_of_the_jacobian_route(interface):
    words = random_hamiltonian(list(WIRES), 12, np.random.default_rng(0)).ops

    def variance(angles, weights):
        def gates():
            entangle(angles, WIRES)
            qml.RX(angles[0], 1)

        observable, operations = qml.dot(list(weights), words), qml.tape.make_qscript(gates)()
        tapes = [operations.copy(measurements=[m(observable)]) for m in (qml.expval, qml.var)]
        return qml.execute(tapes, ours(), diff_method="adjoint")[1]

    arguments = random_angles(12), random_angles(12, seed=1) / 3
    assert_same_derivatives(
        variance, lambda *a: variance_oracle(words)(*a)[0][0], arguments, interface
    )


def test_coefficients_keep_their_hessian_in_a_large_state(monkeypatch):
    monkeypatch.setattr(traced_observables, "_SMALL_BYTES", 0)
    words = random_hamiltonian(list(WIRES), 24, np.random.default_rng(0)).ops
    angles, weights = torch.tensor(random_angles(12)), torch.tensor(random_angles(24))
    products = [
        torch.autograd.functional.hvp(lambda w, f=f: f(angles, w)[0].sum(), weights, weights)[1]
        for f in (qml.QNode(variance_circuit(words), ours()), variance_oracle(words))
    ]
    assert_close(*products, 1e-9)


@pytest.mark.parametrize("measure", [qml.expval, qml.var])
@pytest.mark.parametrize("diff_method", ["adjoint", "parameter-shift"])
def test_few_coefficients_beside_matrices(diff_method, measure, interface):
    terms = [qml.Projector([1], [0]), qml.X(0) @ qml.Y(1), hermitian(1, 2), qml.X(1) @ qml.Z(1)]

    def circuit(angles, weights):
        entangle(angles, WIRES)
        qml.RX(angles[:2], 1) if diff_method == "adjoint" else qml.RX(angles[0], 1)
        return measure(qml.dot(list(weights), terms))

    matrices = np.array([qml.matrix(as_matrix(term), WIRES) for term in terms])

    def exact(angles, weights):
        def prepare():
            entangle(angles, WIRES)
            qml.RX(angles[:2], 1) if diff_method == "adjoint" else qml.RX(angles[0], 1)
            return qml.state()

        state = qml.QNode(prepare, qml.device("default.qubit", wires=WIRES))()
        image = (
            state @ qml.math.tensordot(weights + 0j, qml.math.convert_like(matrices, state), 1).T
        )
        mean, square = (
            qml.math.real(qml.math.sum(qml.math.conj(bra) * image, axis=-1))
            for bra in (state, image)
        )
        return mean if measure is qml.expval else square - mean**2

    circuit = qml.QNode(circuit, ours(), diff_method=diff_method)
    assert_same_derivatives(circuit, exact, (random_angles(12), random_angles(4)), interface)


@pytest.mark.parametrize("seed", range(20))
def test_commutation_is_decided_by_a_basis(seed):
    rng = np.random.default_rng(seed)
    generators = [qml.pauli.PauliWord(dict(enumerate(w))) for w in ("XXXX", "ZZII", "IZZI", "IIZZ")]
    words = [next(iter(a @ b)) for a in generators for b in generators]
    words.append(
        qml.pauli.PauliWord(dict(enumerate(rng.choice(list("IXYZ"), 4)))) if seed else words[0]
    )
    expected = all(a.commutes_with(b) for a in words for b in words)
    assert exponentials._all_commute(words) == expected


def test_a_high_power_is_found_by_squaring():
    @qml.qnode(ours())
    def circuit(angle):
        qml.pow(qml.prod(qml.RY(angle, 0), qml.Identity([1, 2, 3])), 10**9)
        return qml.expval(qml.Z(0))

    angle = torch.tensor(1e-9, dtype=torch.float64, requires_grad=True)
    value = circuit(angle)
    value.backward()
    assert_close([value.item(), angle.grad / 1e9], [np.cos(1), -np.sin(1)], 1e-6)


TOO_LONG = {
    "steps": lambda t: qml.TrotterProduct(qml.X(0) + qml.Z(0), t, n=10**13),
    "order": lambda t: qml.TrotterProduct(qml.X(0) + qml.Z(0), t, order=40),
    "evolution": lambda t: qml.ApproxTimeEvolution(qml.X(0) + qml.Z(0), t, 10**13),
    "power": lambda t: qml.pow(qml.prod(qml.RX(t, 0), qml.QFT(range(13))), 10**13),
    "sequence": lambda t: qml.ControlledSequence(qml.prod(qml.RX(t, 0), qml.H(0)), range(1, 45)),
    "sparse": lambda t: qml.QubitUnitary(scipy.sparse.identity(2**20, format="csr"), range(20)),
}


@pytest.mark.parametrize("diff_method", ["adjoint", "parameter-shift"])
@pytest.mark.parametrize("name", TOO_LONG)
def test_what_cannot_be_written_out_is_refused(name, diff_method):
    @qml.qnode(ours(), diff_method=diff_method)
    def circuit(time):
        TOO_LONG[name](time)
        return qml.expval(qml.Z(0))

    with pytest.raises(
        inspan.OutOfMemoryError, match=r"would need .* on the host|state of 45 qubits"
    ):
        circuit(qml.numpy.array(0.3))


@pytest.mark.parametrize("diff_method", ["adjoint", "parameter-shift"])
@pytest.mark.parametrize("wires", [44, 70])
def test_a_wide_circuit_is_refused_before_it_is_decomposed(wires, diff_method, monkeypatch):
    monkeypatch.setattr(qml.StatePrep, "decomposition", lambda _: pytest.fail("It was decomposed."))

    @qml.qnode(ours(), diff_method=diff_method)
    def circuit(amplitudes):
        qml.Identity(range(wires))
        qml.StatePrep(amplitudes, range(15))
        return qml.expval(qml.Z(0))

    with pytest.raises(inspan.OutOfMemoryError, match=f"state of {wires} qubits"):
        circuit(qml.numpy.ones(2**15) / 2**7.5)


def test_a_decomposition_that_proves_long_is_cut_short():
    registers = range(20), range(20, 40), range(40, 80)
    circuit = qml.QNode(lambda: (qml.OutMultiplier(*registers), qml.probs([0]))[1], ours())
    with pytest.raises(inspan.OutOfMemoryError, match="state of 80 qubits"):
        circuit()


def test_a_short_wide_circuit_can_still_be_inspected():
    circuit = qml.QNode(lambda: (qml.Permute(range(79, -1, -1), range(80)), qml.state())[1], ours())
    (tape,), _ = qml.workflow.construct_batch(circuit, level="device")()
    assert [op.name for op in tape.operations] == ["SWAP"] * 40


def test_jit_refuses_before_it_allocates_the_results(jax):
    circuit = qml.QNode(lambda x: (qml.RX(x, 0), qml.state())[1], ours(wires=44))
    with pytest.raises(inspan.OutOfMemoryError, match="44 qubits"):
        jax.jit(circuit)(0.3)


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
@pytest.mark.parametrize(
    "place", ["statevector.states.empty_states", "plugin.convert.native.matrix_of"]
)
def test_a_failed_allocation_is_inspans_error(place, error, monkeypatch):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(f"inspan.quantum.{place}", fail)
    circuit = qml.QNode(lambda: (qml.evolve(qml.X(0) + qml.Z(0)), qml.state())[1], ours())
    with pytest.raises(inspan.OutOfMemoryError):
        circuit()
