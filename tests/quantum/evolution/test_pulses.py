"""Pulses, against SciPy's DOP853 between the jumps of their coefficients, and `default.qubit`.

JAX's threads would break other tests' captures on a GPU, so `test_integrator.py` covers GPUs.
"""

from itertools import pairwise

import numpy as np
import pennylane as qml
import pytest
from pennylane.exceptions import DeviceError
from scipy.integrate import solve_ivp

from inspan.quantum import jit
from tests.quantum.circuits import entangle, random_angles
from tests.quantum.evolution.nodes import ours, random_state
from tests.quantum.oracle import assert_close
from tests.quantum.statistics import assert_drawn_from

jnp = pytest.importorskip("jax.numpy")

TIGHT = {"atol": 1e-12, "rtol": 1e-12}
DRIFT = qml.Z(0) @ qml.Z(1) + 0.6 * qml.X(1) @ qml.Y(2) + 0.4 * qml.Identity(0)
DRIVEN = [qml.X(0) + 0.5 * qml.Y(1), qml.Z(2)]

# Two coefficients as functions of (NumPy or JAX, parameters, time), parameters, and their jumps.
SHAPES = {
    "smooth": (lambda m, p, t: (p[0] * m.sin(p[1] * t), p[2] * t**2), [1.5, 9.0, 0.4], []),
    "fast": (lambda m, p, t: (p[0] * m.cos(p[1] * t), p[2] + 0 * t), [2.0, 150.0, 1.0], []),
    "off": (lambda m, p, t: (p[0] * m.sin(90 * t), p[1] * p[2] * t), [0.0, 0.0, 0.0], []),
    "equal bins": (
        lambda m, p, t: (m.where(t < 0.7, p[0], p[1]), m.where(t < 1.3, p[2], 0.5)),
        [0.5, 0.5, 0.5],
        [0.7, 1.3],
    ),
    "kink": (lambda m, p, t: (p[0] * m.abs(t - 0.9), p[1] + p[2] * t), [2.0, 0.3, 1.0], [0.9]),
    "narrow": (
        lambda m, p, t: (p[0] * m.exp(-(((t - p[1]) / 0.004) ** 2)), p[2] + 0 * t),
        [60.0, 1.111, 0.0],
        [1.08, 1.11, 1.14],
    ),
}


@pytest.fixture(autouse=True)
def quick_compilation(jax):
    """These tests spend most of their time in XLA's optimiser, for programs that run once."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def hamiltonian_of(shape, drift=DRIFT, driven=DRIVEN):
    functions = [lambda p, t, k=k: SHAPES[shape][0](jnp, p, t)[k] for k in range(2)]
    return drift + qml.dot(functions, driven)


def solved(shape, parameters, window, start, drift=DRIFT, driven=DRIVEN):
    coefficients, _, jumps = SHAPES[shape]
    wires = range(len(start).bit_length() - 1)
    fixed, *matrices = (op.sparse_matrix(wires) for op in (drift, *driven))
    times = [window[0], *(jump for jump in jumps if window[0] < jump < window[1]), window[1]]
    for first, last in pairwise(times):

        def slope(time, state, bounds=sorted((first, last))):  # noqa: B008
            values = coefficients(
                np, parameters, np.clip(time, bounds[0] + 1e-15, bounds[1] - 1e-15)
            )
            return -1j * sum(
                (v * (m @ state) for v, m in zip(values, matrices, strict=True)), fixed @ state
            )

        start = solve_ivp(slope, (first, last), start, "DOP853", rtol=3e-14, atol=1e-16).y[:, -1]
    return start


def state_circuit(shape, width=3, **options):
    start = random_state(width, 2)

    def circuit(parameters, window):
        qml.StatePrep(start, range(width))
        qml.evolve(hamiltonian_of(shape))([parameters] * 2, window, **options)
        return qml.state()

    return circuit, start


def slope_of(function, step=1e-5):
    """A central difference of the fourth order."""
    near, far = (function(k * step) - function(-k * step) for k in (1, 2))
    return (8 * near - far) / (12 * step)


def assert_solves(jax, shape, node, start, tolerance=2.8e-8):
    """The state, and a gradient by the parameters and both times, along one direction."""
    parameters, window = np.array(SHAPES[shape][1]), np.array([0.1, 2.0])
    weights, direction = (
        random_state(len(start).bit_length() - 1, 3),
        random_angles(5) / 4,
    )

    def loss(parameters, window):
        state = node(parameters, window)
        return (state @ weights).real, state

    gradients, state = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(parameters, window)
    assert np.linalg.norm(state - solved(shape, parameters, window, start)) < tolerance
    slope = slope_of(
        lambda h: solved(shape, parameters + h * direction[:3], window + h * direction[3:], start)
    )
    assert_close(np.concatenate(gradients) @ direction, (slope @ weights).real, 4 * tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_states_and_gradients(jax, shape, on_states):
    circuit, start = state_circuit(shape)
    assert_solves(jax, shape, ours(circuit), start)


@pytest.mark.slow
def test_single_precision(jax, on_states):
    circuit, start = state_circuit("smooth")
    assert_solves(jax, "smooth", ours(circuit, c_dtype=np.complex64), start, 1e-4)
    jax.config.update("jax_enable_x64", False)
    for shape in ("fast", "equal bins"):
        circuit, start = state_circuit(shape)
        assert_solves(jax, shape, ours(circuit), start, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["cpu", "cpu,cpu"])
def test_a_narrow_pulse_in_a_wide_state_becomes_a_matrix(jax, pool, in_engine):
    circuit, start = state_circuit("smooth", width=8)
    assert_solves(jax, "smooth", ours(circuit, pool, shard=pool != "cpu"), start)


@pytest.mark.slow
def test_shards(jax, on_states):
    circuit, start = state_circuit("equal bins")
    assert_solves(jax, "equal bins", ours(circuit, "cpu,cpu", shard=True), start)


@pytest.mark.slow
def test_the_tolerance_bounds_the_error_at_any_width():
    wires, parameters = range(13), np.array([1.5, 9.0, 0.4])
    drift = qml.sum(*(qml.Z(w) @ qml.Z(w + 1) for w in wires[:-1]))
    driven = [qml.sum(*map(P, wires)) for P in (qml.X, qml.Y)]

    def circuit(tolerance):
        evolution = qml.evolve(hamiltonian_of("smooth", drift, driven), atol=tolerance, rtol=0)
        evolution([parameters] * 2, 0.25)
        return qml.state()

    expected = solved("smooth", parameters, (0, 0.25), np.eye(1, 1 << 13)[0] + 0j, drift, driven)
    for tolerance in (1e-3, 1e-7, 1e-11):
        assert np.linalg.norm(ours(circuit)(tolerance) - expected) < tolerance


@pytest.mark.parametrize("window", [(1.0, 0.2), (0.5, 0.5)], ids=str)
def test_a_window_may_be_backward_or_empty(jax, window, on_states):
    (circuit, start), parameters = state_circuit("smooth"), np.array([1.5, 9.0, 0.4])
    node = ours(circuit)
    state, slope = jax.jvp(lambda end: node(parameters, [window[0], end]), (window[1],), (1.0,))
    assert_close(state, solved("smooth", parameters, window, start), 2.8e-8)
    generator = qml.matrix(hamiltonian_of("smooth")([parameters] * 2, window[1]), range(3))
    assert_close(slope, -1j * generator @ state, 1e-7)


def assert_as_default_qubit(jax, circuit, *arguments, derivative=None, reference=None):
    def run(node):
        def loss(*given):
            results = jnp.ravel(node(*given))
            return (results @ random_angles(len(results)) / len(results)).real, results

        gradient = jax.grad(loss, range(len(arguments)), has_aux=True)
        return jax.tree.leaves(jax.jit((derivative or (lambda f: f))(gradient))(*arguments))

    expected = run(qml.QNode(reference or circuit, qml.device("default.qubit")))
    assert all(np.abs(each).max() > 1e-4 for each in expected), "a trivial test"
    for actual, wanted in zip(run(ours(circuit)), expected, strict=True):
        assert_close(actual, wanted, 2e-8)


def rydberg():
    register = [[0, 0], [0, 9], [9, 0]]
    drive = qml.pulse.rydberg_drive(qml.pulse.pwc(1.0), jnp.polyval, qml.pulse.constant, range(3))
    parameters = [np.array([0.3, 0.3, 0.7]), np.array([0.5, 0.2]), np.array(0.4)]
    return qml.pulse.rydberg_interaction(register) + drive, parameters


def transmon():
    coupled = qml.pulse.transmon_interaction([1.0, 1.2, 0.9], [(0, 1), (1, 2)], 0.1, range(3))
    envelope = qml.pulse.rect(qml.pulse.constant, [(0.2, 0.7)])
    drive = qml.pulse.transmon_drive(envelope, 0.3, qml.pulse.constant, [1])
    return coupled + drive, [np.array(0.4), np.array(1.1)]


@pytest.mark.slow
@pytest.mark.parametrize("hardware", [rydberg, transmon])
def test_hardware_hamiltonians_between_gates(jax, hardware, on_states):
    hamiltonian, parameters = hardware()

    def circuit(angles, parameters):
        entangle(angles[0], range(3))
        qml.evolve(hamiltonian)(parameters, 1.0, **TIGHT)
        entangle(angles[1], range(3))
        return qml.probs(range(3))

    assert_as_default_qubit(jax, circuit, random_angles((2, 6)), parameters)


@pytest.mark.slow
@pytest.mark.parametrize("complementary", [False, True])
@pytest.mark.parametrize("is_batch", [False, True])
def test_intermediate_times(jax, complementary, is_batch, on_states):
    def circuit(angle, parameters, times):
        entangle(random_angles(6), range(3))
        qml.RX(angle, 1)
        pulse = qml.evolve(hamiltonian_of("smooth"), return_intermediate=True, **TIGHT)
        pulse([parameters] * 2, times, complementary=complementary)
        return qml.probs(range(3))

    angle, times = random_angles(4 if is_batch else ()), np.array([0.1, 0.3, 0.9, 1.0])
    assert_as_default_qubit(jax, circuit, angle, np.array([1.5, 9.0, 0.4]), times)


@pytest.mark.slow
def test_adjoint_control_and_numbers_that_are_no_parameters(jax, on_states):
    def circuit(amplitude, weight, as_matrix=False):
        entangle(random_angles(8), range(4))
        functions = [weight, lambda p, t: amplitude * jnp.where(t < 0.4, p, jnp.sin(5 * t))]
        with qml.QueuingManager.stop_recording():
            if as_matrix:  # default.qubit cannot trace a fixed coefficient.
                pulse = qml.evolve(qml.dot([qml.pulse.constant, functions[1]], DRIVEN) + DRIFT)
                pulse = qml.QubitUnitary(
                    pulse([weight, 1.0], 1.0, **TIGHT).matrix([0, 1, 2]), [0, 1, 2]
                )
            else:
                pulse = qml.evolve(qml.dot(functions, DRIVEN) + DRIFT)([1.0], 1.0, **TIGHT)
        qml.ctrl(qml.adjoint(pulse), 3)
        qml.Hadamard(3)
        return qml.probs(range(4))

    assert_as_default_qubit(jax, circuit, 0.0, 0.6, reference=lambda *x: circuit(*x, True))


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["smooth", "off"])
@pytest.mark.parametrize("width", [3, 9])
def test_second_derivatives(jax, shape, width, in_engine):
    (circuit, start), parameters = state_circuit(shape, width), np.array(SHAPES[shape][1])
    node, direction = ours(circuit), np.array([0.5, -0.8, 0.7])

    def along(h):
        return node(parameters + h * direction, 1.0)[1].real

    values = [solved(shape, parameters + k * 0.01 * direction, (0, 1), start) for k in range(-2, 3)]
    expected = (np.array([-1, 16, -30, 16, -1]) @ values)[1].real / (12 * 0.01**2)
    for inner in (jax.grad, jax.jacfwd):
        assert_close(jax.jit(jax.jacfwd(inner(along)))(0.0), expected, 1e-7)


def test_one_compiled_function_serves_any_parameters_and_window(jax, on_states):
    circuit, start = state_circuit("fast")
    node, batch = jit(ours(circuit)), np.array([[2.0, 150.0, 1.0], [0.0, 0.0, 0.3]])
    for window in ([0.0, 0.1], [0.3, 1.5]):
        states = jax.vmap(node, (0, None))(jnp.array(batch), jnp.array(window))
        for state, parameters in zip(states, batch, strict=True):
            assert_close(state, solved("fast", parameters, window, start), 2.8e-8)


@pytest.mark.filterwarnings("ignore:.*jit")
def test_jit_with_numpy_arguments(on_states):
    (circuit, start), parameters = state_circuit("smooth"), np.array([1.5, 9.0, 0.4])
    node = jit(ours(lambda window: circuit(parameters, window)))
    for end in (0.2, 0.9):
        assert_close(node(np.array([0, end])), solved("smooth", parameters, (0, end), start), 1e-7)


def test_a_density_matrix(on_states):
    (circuit, start), parameters = state_circuit("smooth"), np.array([1.5, 9.0, 0.4])
    state = solved("smooth", parameters, (0, 1), start)
    node = qml.QNode(circuit, qml.device("inspan.mixed", wires=3, devices="cpu"))
    assert_close(node(parameters, 1.0), np.outer(state, state.conj()), 2.8e-8)


def test_shots(on_states):
    (_, start), parameters = state_circuit("smooth"), np.array([1.5, 9.0, 0.4])

    def circuit():
        qml.StatePrep(start, range(3))
        qml.evolve(hamiltonian_of("smooth"))([parameters] * 2, 1.0)
        return qml.sample()

    samples = qml.set_shots(ours(circuit, seed=0), 20_000)()
    assert_drawn_from(np.array(samples), abs(solved("smooth", parameters, (0, 1), start)) ** 2)


def flip_probability(coefficient, parameter, **options):
    def circuit():
        qml.evolve(coefficient * qml.X(0))([parameter], 1.0, **options)
        return qml.probs(0)

    return ours(circuit)()[1]


@pytest.mark.slow
def test_a_compiled_pulse_has_as_many_panels_as_mxstep(jax, on_states):
    def probability(value, **options):
        return flip_probability(lambda p, t: p * jnp.floor(600 * t) / 600, value, **options)

    with pytest.raises(Exception, match="more than 512 panels"):
        jax.jit(probability)(2.0).block_until_ready()
    expected = np.sin(599 / 600) ** 2
    assert_close(jax.jit(lambda value: probability(value, mxstep=700))(2.0), expected)
    assert_close(jax.value_and_grad(probability)(2.0)[0], expected)


@pytest.mark.slow
def test_a_compiled_pulse_has_room_for_its_bins_and_for_hmax(jax, on_states):
    values = random_angles(600)
    of_bins = jax.jit(lambda values: flip_probability(qml.pulse.pwc(1.0), values))
    assert_close(of_bins(values), np.sin(values.mean()) ** 2)
    of_hmax = jax.jit(lambda value: flip_probability(qml.pulse.constant, value, hmax=1 / 600))
    assert_close(of_hmax(0.4), np.sin(0.4) ** 2)


@pytest.mark.slow
def test_a_compiled_pulse_has_room_for_a_resonant_drive(jax, on_states):
    """A circular drive gives Rabi's oscillation exactly, here over 800 periods of the qubit."""
    rate, duration = 2 * np.pi * 5, 160.0
    drives = [lambda p, t, wave=wave: p * wave(rate * t) for wave in (jnp.cos, jnp.sin)]

    def circuit(amplitude):
        hamiltonian = rate / 2 * qml.Z(0) + qml.dot(drives, [qml.X(0), qml.Y(0)])
        qml.evolve(hamiltonian)([amplitude] * 2, duration)
        return qml.probs(0)

    assert_close(jax.jit(ours(circuit))(0.01)[1], np.sin(0.01 * duration) ** 2, 2.8e-8)


@pytest.mark.parametrize("calls_back", [False, True])
def test_a_coefficient_with_a_custom_gradient(jax, calls_back, on_states):
    """The bins are equal, so only the derivatives show the jump between them."""

    def slope(x):
        return jax.pure_callback(np.cos, x, x, vmap_method="expand_dims")

    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(
        lambda x: (jnp.sin(x), x), lambda x, g: (g * (slope if calls_back else jnp.cos)(x),)
    )

    def probability(values):
        return flip_probability(lambda p, t: sine(jnp.where(t < 0.3, p[0], p[1])), values)

    expected = np.sin(2 * np.sin(0.5)) * np.cos(0.5) * np.array([0.3, 0.7])
    assert_close(jax.jit(jax.grad(probability))(np.full(2, 0.5)), expected)


def test_a_number_without_a_derivative_leaves_the_others_theirs(jax, on_states):
    def probability(values, angle):
        def coefficient(p, t):
            sine = jax.pure_callback(np.sin, angle, angle, vmap_method="expand_dims")
            return sine * jnp.where(t < 0.3, p[0], p[1])

        return flip_probability(coefficient, values)

    expected = np.sin(np.sin(0.8)) * np.sin(0.8) * np.array([0.3, 0.7])
    assert_close(jax.jit(jax.grad(probability))(np.full(2, 0.5), 0.8), expected)


ALL_X = qml.sum(*map(qml.X, range(13)))


@pytest.mark.parametrize(
    ("pulse", "error", "cause"),
    [
        (lambda e: e(lambda p, t: p * t)([1e9], 1.0), ValueError, "the limit is 1e"),
        (lambda e: e(lambda p, t: p * 1j)([1.0], 1.0), DeviceError, "complex type"),
        (lambda e: e(lambda p, t: p)([[1.0, 2.0]], 1.0), ValueError, "must be scalars"),
        (lambda e: e(lambda p, t: p)([1.0], 1.0, atol=0, rtol=0), ValueError, "not both 0"),
        (lambda e: e(lambda p, t: p)([1.0], 1.0, tol=1e-3), TypeError, r"got \['tol'\]"),
        (lambda e: e(lambda p, t: p)([1.0], [1.0]), ValueError, "two or more times"),
        (lambda e: e(lambda p, t: p), ValueError, "needs its parameters and times"),
    ],
)
def test_refusals_name_the_cause(pulse, error, cause):
    with pytest.raises(error, match=cause):
        ours(lambda: (pulse(lambda f: qml.evolve(f * ALL_X)), qml.expval(qml.Z(0)))[1])()
