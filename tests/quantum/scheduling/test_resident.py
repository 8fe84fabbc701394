"""Jobs that stay on one member, as functions of a vector of values."""

import os
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pennylane as qml
import pytest
import torch

from inspan import OutOfMemoryError, Pool
from inspan.quantum.ir.gather import AngleGather
from inspan.quantum.ir.measurements import Square
from inspan.quantum.plugin.convert.tapes import ParsedTape
from inspan.quantum.scheduling import replays, resident
from inspan.quantum.simulator import Simulator
from tests.quantum.circuits import random_amplitudes, random_angles, random_hamiltonian
from tests.quantum.oracle import assert_close

VALUES = 9
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


class Case:
    """A circuit whose angles are drawn from a few values, with `default.qubit` as its oracle."""

    def __init__(self, width, measure, batch_size=1, prepared=0, seed=0, squared=()):
        rng = np.random.default_rng(seed)
        self.width, self.measure, self.squared = width, measure, squared
        self.amplitudes = random_amplitudes(prepared, rng) if prepared else None
        shape = 4 * width + 2, batch_size
        tables = rng.integers(VALUES + 1, size=shape), *rng.normal(size=(2, *shape))
        for table in tables:  # Only the first layer has a batch.
            table[width:] = table[width:, :1]
        self.gather = AngleGather(VALUES, *tables)
        tape = self.tape(np.zeros(shape))
        job = ParsedTape(tape, None, set(range(bool(prepared), shape[0] + bool(prepared)))).job
        measurements = [Square(m) if i in squared else m for i, m in enumerate(job.measurements)]
        self.job = job._replace(measurements=tuple(measurements))

    def tape(self, angles):
        angles, wires = iter(angles if angles.shape[1] > 1 else angles[:, 0]), range(self.width)
        gates = [qml.RY(next(angles), wire) for wire in wires]
        if self.amplitudes is not None:
            gates.insert(0, qml.StatePrep(self.amplitudes, wires[: len(self.amplitudes) // 2]))
        for rotation in (qml.RX, qml.RZ, qml.RY):
            gates += [rotation(next(angles), wire) for wire in wires]
            gates += [qml.CNOT([wire, wire + 1]) for wire in wires[:-1]] + [qml.X(0), qml.S(0)]
        last = [0, self.width - 1][: self.width]
        gates += [qml.MultiRZ(next(angles), last), qml.PhaseShift(next(angles), 0)]
        return qml.tape.QuantumScript(gates, self.measure(list(wires)))

    def resident(self, devices="cpu", backend=None, dtype=torch.complex128):
        return Simulator(Pool(devices), dtype, True, backend).resident(self.job, self.gather)

    def expected(self, values):
        """The flat results, some cotangents, and the gradient that those give."""
        values = torch.tensor(values, requires_grad=True)
        sources, scales, offsets = map(torch.tensor, list(vars(self.gather).values())[1:])
        tape = self.tape(torch.cat([values, values.new_zeros(1)])[sources] * scales + offsets)
        measured = [
            qml.expval(m.obs @ m.obs) if index in self.squared else m
            for index, m in enumerate(tape.measurements)
        ]
        tapes = [tape.copy(measurements=[measurement]) for measurement in measured]
        results = qml.execute(tapes, qml.device("default.qubit"), "backprop", interface="torch")
        results = [r if m.obs is None else r.real for m, r in zip(measured, results, strict=True)]
        flat = [(torch.view_as_real(r) if r.is_complex() else r).flatten() for r in results]
        cotangents = [random_angles(len(part), 1) / len(part) ** 0.5 for part in flat]
        loss = sum(
            (torch.tensor(c.view(complex)) * r.flatten()).real.sum()
            if r.is_complex()
            else torch.tensor(c) @ r.flatten()
            for c, r in zip(cotangents, results, strict=True)
        )
        (gradient,) = torch.autograd.grad(loss, values)
        assert gradient.abs().max() > 1e-4, "a trivial test"
        return torch.cat(flat).numpy(force=True), np.concatenate(cotangents), gradient.numpy()


def energy(wires):
    return [qml.expval(random_hamiltonian(wires, 6, np.random.default_rng(0)) + qml.Z(0))]


def words(wires):
    pair = 0.5 * qml.X(0) - 2 * qml.Y(wires[-1])
    return [*(qml.expval(qml.Z(wire)) for wire in wires), qml.expval(pair)]


def everything(wires):
    probabilities = qml.probs(wires[::-2])
    return [*energy(wires), probabilities, *words(wires)[-2:], qml.state(), *words(wires)[-1:]]


def marginals(wires):
    return [qml.probs(wires[-1:]), qml.probs(wires)]


def assert_right(case, job, seed=0, tolerance=1e-10, convert=np.asarray):
    values = random_angles(VALUES, seed)
    expected, cotangents, gradient = case.expected(values)
    values, cotangents = convert(values), convert(cotangents)
    results, token = job.results(values, True)
    found = [job.vjp(values, cotangents, each) for each in (token, token, None)]
    alone, _ = job.results(values, False)
    for array, wanted in [(results, expected), (alone, expected), *((g, gradient) for g in found)]:
        assert type(array) is type(values)
        assert_close(torch.as_tensor(array).cpu().numpy(), wanted, tolerance)


@pytest.fixture(params=["replayed", "direct"])
def route(request, monkeypatch):
    if request.param == "direct":
        monkeypatch.setattr(resident, "MAX_REPLAYED_BYTES", 0)
    return request.param


CASES = {
    "one wire": (1, words),
    "energy": (4, energy),
    "batch of energies": (3, energy, 5),
    "words": (9, words, 2),
    "everything": (4, everything, 3, 0, 0, [5]),
    "prepared wire": (5, everything, 2, 1),
    "mostly prepared": (3, marginals, 1, 2),
    "several tiles": (14, marginals),
}


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name, backend, route):
    case = Case(*CASES[name])
    job = case.resident(**backend)
    if backend == {"devices": "cuda:0", "backend": "reference"}:
        assert job is None
    else:
        assert job.is_replayed == (route == "replayed" and "backend" not in backend)
        assert_right(case, job)


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_in_single_precision(device, route):
    case = Case(*CASES["everything"])
    job = case.resident(device, dtype=torch.complex64)
    for seed in range(2):
        assert_right(case, job, seed, 2e-5, lambda array: torch.tensor(array, device=device))
    assert job.results(np.zeros(VALUES), False)[0].dtype == np.float32


@pytest.mark.parametrize("device", DEVICES)
def test_a_scalar_and_its_gradient_at_once(device, route):
    case = Case(4, energy)
    job = case.resident(device)
    outputs = [job.results_and_gradient(random_angles(VALUES, seed)) for seed in range(2)]
    for seed, (result, gradient) in enumerate(outputs):
        expected, cotangent, weighted = case.expected(random_angles(VALUES, seed))
        assert_close(result, expected)
        assert_close(gradient * cotangent, weighted)
    batched = Case(4, energy, 2).resident(device)
    assert (job.has_scalar_result, batched.has_scalar_result) == (True, False)
    with pytest.raises(ValueError, match="one expectation and no batch"):
        batched.results_and_gradient(np.zeros(VALUES))
    with pytest.raises(ValueError, match="Expected 9 flat values"):
        job.results(np.zeros(8), False)
    with pytest.raises(ValueError, match="Expected 1 flat cotangents"):
        job.vjp(np.zeros(VALUES), np.ones(2), None)


@pytest.mark.parametrize("given", [torch.float64, torch.float32])
@pytest.mark.parametrize("dtype", [torch.complex128, torch.complex64])
@pytest.mark.parametrize("device", DEVICES)
def test_a_scalar_and_its_gradient_in_the_callers_memory(device, dtype, given, route):
    case = Case(4, energy)
    job, rows = case.resident(device, dtype=dtype), torch.zeros(2, 1 + VALUES, dtype=given)
    values, rows = torch.tensor(random_angles((2, VALUES))).to(device, given), rows.to(device)
    for own, row in zip(values, rows, strict=True):
        job.write_results_and_gradient(own, row[:1], row[1:])
    tolerance = 1e-10 if (dtype, given) == (torch.complex128, torch.float64) else 2e-5
    for own, row in zip(values.double().cpu().numpy(), rows.cpu().numpy(), strict=True):
        expected, cotangent, weighted = case.expected(own)
        assert_close(row[:1], expected, tolerance)
        assert_close(row[1:] * cotangent, weighted, tolerance)
    with pytest.raises(ValueError, match="Expected 9 flat derivatives"):
        job.write_results_and_gradient(values[0], values[1, :1], values[1, 1:])


@pytest.mark.parametrize("device", DEVICES)
def test_backward_passes_in_any_order(device, route):
    case = Case(3, words)
    job, values = case.resident(device), [random_angles(VALUES, seed) for seed in range(3)]
    tokens = [job.results(each, True)[1] for each in values]
    for index in (2, 0, 1, 2):
        _, cotangents, gradient = case.expected(values[index])
        assert_close(job.vjp(values[index], cotangents, tokens[index]), gradient)


@pytest.mark.parametrize("device", DEVICES)
def test_a_step_runs_the_engine_once_or_not_at_all(device, route, forward_passes):
    job, values = Case(3, energy).resident(device), np.ones(VALUES)
    for _ in range(3):
        job.vjp(values, np.ones(1), job.results(values, True)[1])
    assert len(forward_passes) == (1 if route == "replayed" else 3)


@pytest.mark.parametrize("device", DEVICES)
def test_threads_share_a_job(device, route):
    case = Case(3, words)
    job = case.resident(device)
    expected = [case.expected(random_angles(VALUES, seed)) for seed in range(4)]

    def train(seed):
        values, (results, cotangents, gradient) = random_angles(VALUES, seed), expected[seed]
        with torch.cuda.stream(None if device == "cpu" else torch.cuda.Stream()):
            if seed % 2:
                values, cotangents = (torch.tensor(a, device=device) for a in (values, cotangents))
            steps = []
            for _ in range(30):
                found, token = job.results(values, True)
                steps.append((found, job.vjp(values, cotangents, token)))
            for found, slope in steps:
                assert_close(torch.as_tensor(found).cpu().numpy(), results)
                assert_close(torch.as_tensor(slope).cpu().numpy(), gradient)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(train, range(4)))


@pytest.mark.parametrize("device", DEVICES)
def test_nan_stays_in_its_batch_element(device):
    case = Case(3, words, 2)
    case.gather.sources[case.gather.sources == 0] = 1
    case.gather.sources[0, 1] = 0
    values = np.array([np.nan, *range(1, VALUES)])
    results, _ = case.resident(device).results(values, False)
    assert np.isnan(results.reshape(-1, 2)).all(axis=0).tolist() == [False, True]
    assert np.isfinite(results[::2]).all()


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_shares_the_parameters_that_do_not_vary(device, monkeypatch):
    job, rows = Case(3, energy, 5).resident(device), []
    apply = type(job._backend).apply

    def spy(backend, sweep, parameters, state):
        rows.append((len(parameters), len(state)))
        apply(backend, sweep, parameters, state)

    monkeypatch.setattr(type(job._backend), "apply", spy)
    job.results(np.ones(VALUES), False)
    assert rows == [(1, 5)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_step_repeats_exactly(device, route):
    job, values = Case(13, words, 2).resident(device), random_angles(VALUES)
    steps = set()
    for _ in range(5):
        results, token = job.results(values, True)
        steps.add((results.tobytes(), job.vjp(values, results, token).tobytes()))
    assert len(steps) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_buffers_from_inference_mode_serve_later_calls(device):
    case = Case(2, words)
    job = case.resident(device)
    with torch.inference_mode():
        job.results(torch.zeros(VALUES, device=device), True)
    assert_right(case, job, convert=lambda array: torch.tensor(array, device=device))


@pytest.mark.parametrize("limit", ["MAX_CACHED_REPLAYS", "MAX_CACHED_BYTES"])
def test_the_cache_is_bounded(limit, monkeypatch):
    case, values, made = Case(3, energy), np.ones(VALUES), weakref.WeakSet()
    jobs, tokens = [case.resident() for _ in range(6)], []
    for job in jobs:
        tokens.append(job.results(values, True)[1])
        made.update(job._replays.values())
        monkeypatch.setattr(replays, limit, 2 * next(iter(made)).nbytes if "BYTES" in limit else 2)
    assert len(made) == 2
    assert [len(job._replays) for job in jobs] == [0, 0, 0, 0, 1, 1]
    _, cotangents, gradient = case.expected(values)
    assert_close(jobs[0].vjp(values, cotangents, tokens[0]), gradient)
    del jobs, job
    assert not made


def test_replays_are_dropped_when_memory_runs_out(monkeypatch):
    case, values = Case(3, energy), np.ones(VALUES)
    first, second = case.resident(), case.resident()
    first.results(values, False)
    kind = type(first._backend)
    empty = kind.empty

    def scarce(self, shape):
        return empty(self, (1 << 44,) if first._replays else shape)

    monkeypatch.setattr(kind, "empty", scarce)
    assert_close(second.results(values, False)[0], case.expected(values)[0])
    monkeypatch.setattr(kind, "empty", lambda self, shape: empty(self, (1 << 44,)))
    with pytest.raises(OutOfMemoryError):
        first.results(values, False)


def test_only_the_latest_token_holds_large_states(monkeypatch):
    monkeypatch.setattr(resident, "MAX_REPLAYED_BYTES", 0)
    job = Case(3, energy).resident()
    tokens = [job.results(np.ones(VALUES), True)[1] for _ in range(3)]
    assert [len(token.states) for token in tokens] == [0, 0, 1]
    job.vjp(np.ones(VALUES), np.ones(1), tokens[-1])
    assert not tokens[-1].states


def test_what_is_not_resident(limit_memory, request):
    case = Case(6, energy, 4)
    assert case.resident("cpu,cpu").device == torch.device("cpu")
    sharding = Simulator(Pool("cpu,cpu"), torch.complex128, True, None, shard=True)
    assert sharding.resident(case.job, case.gather) is None
    assert Case(3, lambda wires: [qml.density_matrix(wires)]).resident() is None
    request.getfixturevalue("partition_small_jobs")
    assert case.resident("cpu,cpu") is None
    assert case.resident() is not None
    for room in (20_000, 100):  # for a part of the batch, and for nothing
        limit_memory(room)
        assert case.resident() is None


def test_a_device_that_has_replayed_can_be_pickled():
    simulator, case = Simulator(Pool("cpu"), torch.complex128, True, None), Case(2, energy)
    job = simulator.resident(case.job, case.gather)
    job.results(np.ones(VALUES), True)
    assert_right(case, pickle.loads(pickle.dumps(simulator)).resident(case.job, case.gather))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    job, values = Case(2, energy).resident(), np.ones(VALUES)
    expected, _ = job.results(values, False)
    (replay,) = job._replays.values()
    with replay.lock:
        if not (child := os.fork()):
            try:
                os._exit(int(not np.array_equal(job.results(values, False)[0], expected)))
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["energy", "everything", "prepared wire"])
def test_cuda_tensors_never_wait(name, route):
    case = Case(*CASES[name])
    job, values = case.resident("cuda:0"), random_angles(VALUES)
    expected, cotangents, gradient = case.expected(values)
    values, cotangents = (torch.tensor(array, device="cuda:0") for array in (values, cotangents))
    job.vjp(values + 1, cotangents, None)
    torch.cuda._sleep(1 << 29)
    asleep = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results, token = job.results(values, True)
        found = job.vjp(values, cotangents, token)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not asleep.query()  # Torch's mode does not see waits that go straight to the driver.
    assert_close(results.cpu().numpy(), expected)
    assert_close(found.cpu().numpy(), gradient)


@pytest.mark.gpu
def test_a_step_inside_the_callers_graph():
    case = Case(*CASES["everything"])
    job = case.resident("cuda:0")
    expected, cotangents, gradient = case.expected(random_angles(VALUES))
    values = torch.zeros(VALUES, dtype=torch.float64, device="cuda:0")
    cotangents = torch.tensor(cotangents, device="cuda:0")
    job.vjp(values, cotangents, None)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results, token = job.results(values, True)
        found = job.vjp(values, cotangents, token)
    replays.drop_replays()
    values.copy_(torch.tensor(random_angles(VALUES)))
    graph.replay()
    assert_close(results.cpu().numpy(), expected)
    assert_close(found.cpu().numpy(), gradient)


@pytest.mark.gpu
def test_a_large_gradient_replays_in_memory_that_it_gives_back(monkeypatch, forward_passes):
    monkeypatch.setattr(resident, "MAX_REPLAYED_BYTES", 0)
    case, state_bytes, others = Case(17, energy), 16 << 17, []
    job, values = case.resident("cuda:0"), random_angles(VALUES)
    expected, cotangent, weighted = case.expected(values)
    for step in range(8):
        if step == 4:  # This may take the place of the states.
            others = [torch.ones(state_bytes // 4, device="cuda:0") for _ in range(4)]
        job.results_and_gradient(values + step)
        before, passes = torch.cuda.memory_allocated(), len(forward_passes)
        result, gradient = job.results_and_gradient(values)
        assert_close(result, expected)
        assert_close(gradient * cotangent, weighted)
    assert len(forward_passes) == passes
    assert torch.cuda.memory_allocated() <= before
    assert all(bool((other == 1).all()) for other in others)
    (replay,) = job._replays.values()
    assert [storage.nbytes() for storage, _, _ in replay._states] == [0, 0]
