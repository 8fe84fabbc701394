"""Results and gradients of mixed jobs, on every back end."""

from itertools import product

import numpy as np
import pytest
import torch

from inspan.core.errors import OutOfMemoryError
from inspan.quantum.compiler.lowering import program_of
from inspan.quantum.ir.circuit import (
    KRAUS,
    MATRIX,
    MEASURE,
    POSTSELECT,
    PREPARE,
    PREPARE_DENSITY,
    Gate,
)
from inspan.quantum.ir.measurements import (
    Density,
    Expectation,
    Factor,
    PauliWords,
    Probabilities,
    Square,
    Term,
)
from tests.quantum.oracle import assert_close
from tests.quantum.statevector.mixed.jobs import (
    Builder,
    assert_right,
    cotangents_of,
    expected_of,
    simulator,
)


def everything(builder):
    matrix = builder.complexes(4, 4)
    term = Term(0.3, (Factor(tuple(builder.wires(2)), matrix + matrix.conj().T),))
    return (
        builder.words(6),
        Probabilities(tuple(builder.wires(3))),
        builder.words(2)._replace(terms=(term,)),
        Density(tuple(builder.wires(2))),
        Square(builder.words(3)),
        builder.words(1),
    )


def with_arrays(builder):
    batch_size = builder.batch_size
    for name, wires, array in [
        (KRAUS, 1, builder.kraus(1, 3, batch_size)),
        (MATRIX, 2, builder.kraus(2, 1)[:, 0]),
        (PREPARE_DENSITY, 2, builder.density(2, batch_size)),
        (KRAUS, 3, builder.kraus(3, 2)),
    ]:
        builder.random(4)
        *own, control = builder.wires(wires + 1)
        controls = ((control, 1),) * (wires == 1)
        builder.add_array(name, own, array, trainable=True, controls=controls)
    builder.add(POSTSELECT, (), controls=((1, 0),))
    builder.random(4)


@pytest.mark.parametrize("seed", range(6))
def test_random_circuits(backend, seed):
    builder = Builder(4 + seed % 2, seed, batch_size=1 + seed % 3)
    builder.rotations()
    builder.random(40)
    measurements = everything(builder) if seed % 2 else [builder.words(8), builder.words(2)]
    assert_right(simulator(**backend), builder.job(*measurements))


def test_single_precision(backend):
    builder = Builder(5, batch_size=2)
    builder.random(40)
    job = builder.job(*everything(builder))
    assert_right(simulator(**backend, dtype=torch.complex64), job, 3e-5)


@pytest.mark.parametrize("first", [PREPARE, PREPARE_DENSITY])
@pytest.mark.parametrize("wires", [(3, 1), (2, 0, 3, 1)])
def test_arrays_and_postselection(backend, first, wires):
    builder = Builder(4, batch_size=2)
    density = builder.density(len(wires))
    builder.add_array(first, wires, density[:, 0] if first == PREPARE else density, trainable=True)
    with_arrays(builder)
    assert_right(simulator(**backend), builder.job(builder.words(5), Density((0, 1, 2, 3))))


def test_one_wire(backend):
    builder = Builder(1)
    builder.rotations()
    builder.add("AmplitudeDamping", [0], 0.3, trainable=True)
    words = Expectation(PauliWords(np.array([1, 1, 0]), np.array([0, 1, 1])), np.ones(3))
    assert_right(simulator(**backend), builder.job(words, Density((0,))))


def test_every_pauli_error_on_two_wires(backend):
    """Some have the words of Ising rotations, which fuse where they follow each other."""
    builder = Builder(3)
    builder.rotations()
    for letters in product("IXYZ", repeat=2):
        builder.add("IsingXX", [0, 2], 0.4, trainable=True)
        builder.add("PauliError", [0, 2], 0.05, word="".join(letters), trainable=True)
    assert_right(simulator(**backend), builder.job(Density((0, 1, 2))))


def test_jacobians(backend):
    builder = Builder(4, batch_size=2)
    builder.rotations()
    builder.random(30)
    job = builder.job(*(m for m in everything(builder) if isinstance(m, Expectation)))
    ((values, gradients),) = simulator(**backend).jacobians([job])
    for row, unit in enumerate(np.eye(len(values))):
        results, (rows, expected), _ = expected_of(job, unit[:, None])
        assert_close(values[row], results[row])
        assert_close(gradients.angles[rows, row], expected)


@pytest.mark.parametrize(
    ("name", "strengths"),
    [
        *(("DepolarizingChannel", [p]) for p in (0, 0.75, 1)),
        *(("BitFlip", [p]) for p in (0.5, 1)),
        ("AmplitudeDamping", [0]),
        ("GeneralizedAmplitudeDamping", [0, 1]),
        ("ResetError", [1, 0]),
    ],
)
def test_extreme_strengths(backend, name, strengths):
    builder = Builder(3)
    for wire in range(2):
        builder.rotations()
        builder.cnot(wire, 2)
        builder.add(name, [wire], *strengths, trainable=True)
    builder.rotations()
    assert_right(simulator(**backend), builder.job(Density((0, 1, 2))))


@pytest.mark.parametrize("strongest", [0.3, 0.97])
def test_trainable_channels_that_fuse_or_share_a_step(backend, strongest):
    builder = Builder(3, batch_size=2)
    builder.rotations()
    builder.ring("DepolarizingChannel", [0.1, 0.2], trainable=True)
    for controls in (), ((2, 1),):
        builder.add("GeneralizedAmplitudeDamping", [0], 0.2, 0.4, trainable=True, controls=controls)
        builder.add("BitFlip", [0], 0.1, controls=controls)
        builder.add("PhaseDamping", [0], [0.1, strongest], trainable=True, controls=controls)
    builder.ring("AmplitudeDamping", 0.1, trainable=True)
    job = builder.job(Density((0, 1, 2)))
    runs = [run for step in program_of(job).steps for run in step.runs]
    assert len(program_of(job).steps) < len(runs) < len(builder.gates) - 9
    assert_right(simulator(**backend), job)


def test_full_damping_has_a_derivative_unless_coherences_are_measured(backend):
    builder = Builder(1)
    builder.add("RY", [0], 0.7, trainable=True)
    builder.add("AmplitudeDamping", [0], 1, trainable=True)
    z, x = (Expectation(PauliWords(*np.array([[k], [1 - k]])), np.ones(1)) for k in (0, 1))
    ((_, gradients),) = simulator(**backend).jacobians([builder.job(z, x)])
    assert_close(gradients.angles[..., 0], [[0, 0], [1 - np.cos(0.7), -np.inf]])


@pytest.mark.parametrize("scale", [1e-20, 1e8])
def test_that_derivative_is_infinite_or_not_at_any_scale(backend, scale):
    builder = Builder(2)
    for angle in 0.7, 1.1, -1.8:  # The first wire's coherences cancel only up to rounding.
        builder.add("RY", [0], angle)
    builder.add("RY", [1], 0.7)
    for wire in range(2):
        builder.add("AmplitudeDamping", [wire], 1, trainable=True)
    job = builder.job(
        Expectation(PauliWords(np.array([1, 2]), np.zeros(2, int)), np.full(2, scale))
    )
    ((_, gradients),) = simulator(**backend).jacobians([job])
    assert_close(gradients.angles[4:, 0, 0] / scale, [0, -np.inf])


def test_200_channels_deep(backend):
    builder = Builder(2)
    for layer in range(25):
        builder.rotations()
        builder.ring("AmplitudeDamping", 0.02 if layer != 12 else 0.9)
        builder.ring("DepolarizingChannel", 0.004, trainable=layer % 8 == 0)
        builder.add("ResetError", [0], float(layer == 3), 0)
    assert_right(simulator(**backend), builder.job(Density((0, 1))))


@pytest.mark.parametrize("prepared", [(), (5, 7), (3, 4)])
def test_halves(backend, halves_from_8_wires, prepared):
    builder = Builder(8, batch_size=1 + bool(prepared))
    if prepared:
        builder.add_array(PREPARE_DENSITY, prepared, builder.density(2), trainable=True)
    builder.rotations()
    builder.add("AmplitudeDamping", [6], 0.2, trainable=True)
    builder.add("PauliX", [6])
    builder.ring("BitFlip", 0.1)
    builder.rotations()
    job = builder.job(builder.words(6))
    assert len(program_of(job).halves) == (0 if prepared == (3, 4) else 2)
    assert_right(simulator(**backend), job)


def test_halves_before_a_measurement_in_mid_circuit(backend, halves_from_8_wires):
    builder = Builder(8)
    builder.rotations()
    builder.ring("AmplitudeDamping", 0.1)
    builder.add("PhaseFlip", [2], 0.5)  # That is what an outcome does if nothing reads it.
    builder.add("RX", [2], 0.4)
    dephased = builder.job(Density((2, 5)))
    builder.gates[-2] = Gate(MEASURE, (2,))
    job, engine = builder.job(Density((2, 5))), simulator(**backend)
    assert program_of(job).halves
    assert_close(engine.evaluate([job])[0][0], expected_of(dephased, cotangents_of(job))[0][0])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.complex128, torch.complex64], ids=str)
def test_a_matrix_that_fills_a_gpu(dtype):
    """It takes the larger tiles, with four channels in a stage. The CPU is the oracle here."""
    builder = Builder(10)
    builder.rotations()
    builder.ring("DepolarizingChannel", 0.02)
    builder.rotations()
    for wire in range(10):
        builder.add("AmplitudeDamping", [wire], 0.03 * wire)
    builder.random(8)
    job = builder.job(builder.words(8), Probabilities((9, 0)))
    results, (gradients,) = (
        simulator().evaluate([job]),
        simulator().vjps([job], [cotangents_of(job)]),
    )
    expected = results[0], (slice(None), gradients.angles[:, 0]), {}
    tolerance = 1e-10 if dtype == torch.complex128 else 1e-4
    assert_right(simulator("cuda:0", dtype=dtype), job, tolerance, expected)


@pytest.mark.gpu
def test_a_gradient_of_15_qubits_takes_little_more_than_two_matrices():
    matrix_bytes = 16 << 30
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 3 * matrix_bytes:
        pytest.skip("needs 48 GiB of GPU memory")
    builder = Builder(15)
    for _ in range(2):
        builder.rotations()
        builder.ring("DepolarizingChannel", 0.01)
    job, engine = builder.job(builder.words(40)), simulator("cuda:0")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ((_, gradients),) = engine.jacobians([job])
    assert torch.cuda.max_memory_allocated() - before < 2.2 * matrix_bytes
    steepest = np.abs(gradients.angles).argmax()
    shifts = np.pi / 2 * np.outer(np.arange(len(job.inputs.angles)) == steepest, [1, -1])
    shifted = job._replace(inputs=job.inputs._replace(angles=job.inputs.angles + shifts))
    (((plus, minus),),) = engine.evaluate([shifted])
    assert abs(plus - minus) > 1e-4, "a trivial test"
    assert_close(gradients.angles[steepest, 0, 0], (plus - minus) / 2)
    torch.cuda.empty_cache()  # Other test processes may need the room.


def test_a_matrix_that_is_too_large_is_refused():
    builder = Builder(24)
    builder.rotations()
    builder.ring("BitFlip", 0.1)
    job = builder.job(builder.words(2))
    with pytest.raises(OutOfMemoryError, match=r"density matrix of 24 qubits .* 4\^n entries"):
        simulator().evaluate([job])
    with pytest.raises(OutOfMemoryError, match="gradient through a density matrix of 24 qubits"):
        simulator().vjps([job], [cotangents_of(job)])


def test_forward_mode_is_refused():
    builder = Builder(2)
    builder.rotations()
    job, engine = builder.job(builder.words(2)), simulator()
    for call in (
        lambda: engine.jvps([job], [job.inputs]),
        lambda: engine.hvps([job], [cotangents_of(job)], [job.inputs]),
        lambda: engine.metric(job, job.inputs),
    ):
        with pytest.raises(NotImplementedError, match="only first derivatives in reverse mode"):
            call()
