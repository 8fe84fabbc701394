"""The noise that real bootstraps receive, against the figure that the planner allows for.

The tests' parameters have the default's key switch, which makes 85% of a result's variance, and so
they give large samples quickly. Keys and inputs are seeded, so a run repeats.
"""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from inspan import fhe
from inspan.fhe.circuits import execution
from inspan.fhe.keys import new_cloud_key
from inspan.fhe.scheme import noise
from inspan.fhe.scheme.lwe_list import LweList
from inspan.fhe.scheme.zeros import Zeros
from tests.fhe import oracle
from tests.fhe.circuits.audit import audit
from tests.fhe.circuits.netlists import bristol_text
from tests.fhe.pairs import SECURE, TUNED, seeded_entropy, seeded_pair

SIGNIFICANCE = 1e-6


class Probe:
    """An evaluator on one device, which keeps each plan and the errors of its sums."""

    def __init__(self, parameters, device, monkeypatch):
        self.parameters, (self.secret, cloud) = parameters, seeded_pair(parameters)
        self.vm, self._entropy = fhe.Evaluator(cloud, device), seeded_entropy(5)
        key = torch.tensor(oracle.secret_keys(self.secret)[0], dtype=torch.int32, device=device)
        sums, load = execution.Wires.level, execution.Wires.load

        def level(wires, step):
            batch = sums(wires, step)
            if batch.bootstrapped:
                words = batch.sums(slice(0, batch.gates), torch.device(device))[0]
                # Large samples would take far longer to copy to the host than to bootstrap.
                phases = (words[:, -1] - (words[:, :-1] * key).sum(1)).cpu().numpy()
                self._phases.append(phases.reshape(len(step.targets), -1) / oracle.TORUS)
            return batch

        def start(wires, plan, inputs):
            self._plan, self._phases = plan, []
            load(wires, plan, inputs)

        monkeypatch.setattr(execution.Wires, "level", level)
        monkeypatch.setattr(execution.Wires, "load", start)

    def noisiest(self, *shape):
        """Results of a mux, which all are true."""
        return self.vm.mux(*self.secret._encrypt(np.ones((3, *shape), bool), self._entropy))

    def measured(self):
        """For each bootstrap of the last circuit: its audit, and the errors of all elements."""
        sums = [each for level in audit(self._plan) for each in level]
        return sums, (np.vstack(self._phases) + 1 / 16) % (1 / 8) - 1 / 16


def assert_as_planned(probe, inputs_are_one, errors=None):
    """No sum is noisier than planned. Nor is any quieter than what is certain to be in it.

    Returns the widest majority in results' variances, and the precision of the comparison.
    """
    (sums, own), parameters = probe.measured(), probe.parameters
    errors = own if errors is None else errors
    count, squares = errors.shape[1], np.mean(errors**2, axis=1)
    low, high = stats.chi2.ppf([SIGNIFICANCE, 1 - SIGNIFICANCE], count) / count
    planned = np.array([noise.sum_variance(parameters, s.coherent, s.independent) for s in sums])
    certain = np.array(
        [
            noise.sum_variance(parameters, [s.on_inputs * inputs_are_one], s.independent)
            for s in sums
        ]
    )
    assert (squares < high * planned).all(), "noisier than planned"
    # A gate whose operands cancel has one error in all elements, which a narrow sum would show.
    is_wide = np.array([len(s.independent) > 3 for s in sums])
    assert (squares > low * certain)[is_wide].all(), "quieter than planned"
    # Where the worst case is the actual one, the plan's figure is exact. Sums share their wires, so
    # an element's mean over them is one observation.
    is_exact = (certain == planned) & is_wide
    has_inputs, tolerances = np.array([bool(s.coherent) for s in sums]), []
    for group in filter(np.any, [is_exact & has_inputs, is_exact & ~has_inputs]):
        ratios = np.mean(errors[group] ** 2 / planned[group, None], axis=0)
        tolerances.append(5 * stats.sem(ratios))
        assert ratios.mean() == pytest.approx(1, abs=tolerances[-1])
    widest = planned[[each.margin == 1 / 8 for each in sums]].max()
    return widest / noise.output_variance(parameters), min(tolerances)


def full_adder(gates, inputs, a, b, c):
    """Appends one to the gates of a file with so many input bits. Returns its sum and carry."""
    half = inputs + len(gates)
    gates += [("XOR", a, b), ("XOR", half, c), ("AND", a, b), ("AND", half, c)]
    gates.append(("XOR", half + 2, half + 3))
    return half + 1, half + 4


def circuit_of(inputs, gates, *outputs):
    copies = [("EQW", wire) for wire in outputs]
    return fhe.Circuit.load(bristol_text([inputs], [len(outputs)], gates + copies).encode())


def counter(count):
    """Counts the ANDs of the first input with each other one, by a chain of adders for each bit."""
    inputs = count + 1
    gates = [("AND", 0, 1 + each) for each in range(count)] + [("EQ", 0)]
    column, outputs = list(range(inputs, inputs + count)), []
    while column:
        (total, *rest), column = column, []
        for a, b in zip(rest[::2], [*rest[1::2], inputs + count], strict=False):
            total, carry = full_adder(gates, inputs, a, b, total)
            column.append(carry)
        outputs.append(total)
    return circuit_of(inputs, gates, *outputs)


def two_chains(ands):
    """Chains of adders on four inputs and three ANDs, and on all the ANDs, which 11 would fill."""
    inputs, outputs = ands + 1, []
    gates, products = [("AND", 0, 1 + each) for each in range(ands)], range(inputs, inputs + ands)
    for column in [0, 1, 2, 3, *products[:3]], products:
        for _ in range(2):  # a carry that left the circuit would not count as independent
            (total, *rest), column = column, []
            for a, b in zip(rest[::2], rest[1::2], strict=True):
                total, carry = full_adder(gates, inputs, a, b, total)
                column.append(carry)
        outputs += column
    return circuit_of(inputs, gates, *outputs)


@pytest.fixture(params=TUNED)
def probe(request, monkeypatch):
    return Probe(fhe.INSECURE_FOR_TESTS, request.param, monkeypatch)


CASES = {
    "a product of one ciphertext": lambda x: x(np.uint16) * x(np.uint16),
    "a multiple": lambda x: x(np.uint32) * 0x49249,
    "a sum of a broadcast": lambda x: x(np.uint8)[:, None][:, [0] * 24].sum(1, np.uint16),
}


@pytest.mark.parametrize("name", CASES)
def test_inputs_that_are_all_one_ciphertext(name, probe):
    bits = probe.noisiest(240, 1)
    with probe.vm:
        CASES[name](lambda dtype: bits[:, [0] * np.iinfo(dtype).bits].to_integers(dtype))
    widest, tolerance = assert_as_planned(probe, inputs_are_one=True)
    assert widest > 20
    assert tolerance < 0.25


def test_a_product_of_sign_extensions(probe):
    """The top nine bits of the one factor are one ciphertext, and the other factor is its copy."""
    x = probe.noisiest(160, 8).to_integers(np.int8)
    with probe.vm:
        x.astype(np.int16) * x.astype(np.int16)
    assert assert_as_planned(probe, inputs_are_one=False)[1] < 0.25


def test_inputs_that_differ(probe):
    probe.vm.run(counter(31), probe.noisiest(300, 32))
    assert assert_as_planned(probe, inputs_are_one=False)[1] < 0.25


def test_inputs_with_no_noise_and_no_mask(monkeypatch):
    """The errors then depend on the cloud key alone, so each key is one observation."""
    probe, circuit, errors = Probe(fhe.INSECURE_FOR_TESTS, "cpu", monkeypatch), counter(31), []
    for seed in range(80):
        vm = fhe.Evaluator(new_cloud_key(probe.secret, seeded_entropy(seed)), "cpu")
        vm.run(circuit, vm.constant(np.ones(32, bool)))
        errors.append(probe.measured()[1])
    assert assert_as_planned(probe, inputs_are_one=False, errors=np.hstack(errors))[1] < 0.5


def test_an_output_that_comes_back_is_not_taken_for_independent(probe):
    """The last input is the first output of an earlier run, and so equal to a gate of this one."""
    gates = [("AND", 0, 1), ("AND", 0, 2), ("AND", 1, 2), ("AND", 0, 3)]
    total, carry = full_adder(gates, 5, 5, 6, 7)
    gates.append(("AND", carry, full_adder(gates, 5, total, 8, 4)[1]))
    circuit = circuit_of(5, gates, 8, 4 + len(gates))
    inputs = probe.noisiest(1500, 1)[:, [0] * 5]
    inputs[:, 4] = probe.vm.run(circuit, inputs)[0][:, 0]
    probe.vm.run(circuit, inputs)
    sums, errors = probe.measured()
    assert (sums[-2].coherent, sorted(sums[-2].independent)) == ([1, 1], [1, 1, 1, 2])
    planned = noise.sum_variance(probe.parameters, sums[-2].coherent, sums[-2].independent)
    assert np.mean(errors[-2] ** 2) == pytest.approx(planned, rel=5 * math.sqrt(2 / 1500))


@pytest.mark.parametrize(
    ("parameters", "device", "ands"),
    [
        pytest.param(fhe.INSECURE_FOR_TESTS, "cpu", 11, id="cpu"),
        pytest.param(fhe.DEFAULT, "cuda:0", 11, id="default-cuda", marks=pytest.mark.gpu),
        pytest.param(fhe.LOW_FAILURE, "cuda:0", 7, id="low-failure-cuda", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.slow
def test_wide_sums_are_within_the_headroom(parameters, device, ands, monkeypatch):
    """All inputs are one ciphertext. The confidence interval must fit, so few samples fail."""
    probe, circuit, found = Probe(parameters, device, monkeypatch), two_chains(ands), []
    for seed in range(3):
        if device == "cpu":  # these keys are quick to make, and the model is an average over keys
            probe.vm = fhe.Evaluator(new_cloud_key(probe.secret, seeded_entropy(seed)), device)
        probe.vm.run(circuit, probe.noisiest(8192, 1)[:, [0] * (ands + 1)])
        sums, errors = probe.measured()
        found.append(errors)
    errors = np.hstack(found)
    shapes = [(abs(each.on_inputs), len(each.independent), each.margin) for each in sums]
    low, high = stats.chi2.ppf([SIGNIFICANCE, 1 - SIGNIFICANCE], errors.shape[1])
    for place in shapes.index((4, 5, 1 / 8)), shapes.index((0, ands + ands // 2 - 1, 1 / 8)):
        planned = noise.sum_variance(parameters, sums[place].coherent, sums[place].independent)
        squares = np.sum(errors[place] ** 2) / planned
        assert 1 / noise.HEADROOM < squares / high < squares / low < noise.HEADROOM


def test_without_the_zeros_equal_gates_would_break_the_plan(probe, monkeypatch):
    first = Zeros.first

    def trivial(self, count):
        zeros = first(self, count)
        return LweList(zeros.identity, [torch.zeros_like(each) for each in zeros.shards])

    monkeypatch.setattr(Zeros, "first", trivial)
    probe.vm.run(counter(11), probe.noisiest(100, 1)[:, [0] * 12])
    with pytest.raises(AssertionError, match="noisier"):
        assert_as_planned(probe, inputs_are_one=True)


@pytest.mark.parametrize("device", TUNED)
@pytest.mark.parametrize("parameters", SECURE)
@pytest.mark.slow
class TestAtFullSecurity:
    def test_equal_gates_on_one_ciphertext(self, parameters, device, monkeypatch):
        probe = Probe(parameters, device, monkeypatch)
        bits = probe.noisiest(48 if device == "cpu" else 4000, 1)[:, [0] * 14]
        (count,) = probe.vm.run(counter(13), bits)
        assert (probe.secret.decrypt(count) == [True, False, True, True]).all()
        assert assert_as_planned(probe, inputs_are_one=True)[0] > 25

    def test_zeros_part_one_ciphertext_into_independent_results(self, parameters, device):
        (secret, cloud), count = seeded_pair(parameters), 600 if device == "cpu" else 60_000
        s, zeros = oracle.secret_keys(secret)[0], Zeros(cloud._evaluation_keys).first(count)
        bits = secret._encrypt(np.ones(1, bool), seeded_entropy(6))[[0] * count]
        bits._lwe_list.shards[0] += zeros.shards[0]
        results = fhe.Evaluator(cloud, device).and_(bits, bits)
        errors = oracle.errors(s, oracle.samples(results), oracle.TORUS // 8)
        deviation = math.sqrt(noise.output_variance(parameters))
        assert errors.std() == pytest.approx(deviation, rel=0.02 + 5 / math.sqrt(2 * count))
        assert abs(errors.mean()) < 5 * deviation / math.sqrt(count)
        assert abs(np.corrcoef(errors[1:], errors[:-1])[0, 1]) < 5 / math.sqrt(count)


@pytest.mark.parametrize("parameters", SECURE)
def test_zeros_are_zero_and_all_differ(parameters):
    secret, cloud = seeded_pair(parameters)
    zeros, count = Zeros(cloud._evaluation_keys), parameters.extracted_dimension * 2
    few, words = zeros.first(3).shards[0], zeros.first(count).shards[0].numpy()
    np.testing.assert_array_equal(few, words[:3])
    assert len(np.unique(words[:, :8] >> 22, axis=0)) == count  # even after a modulus switch
    errors = oracle.errors(oracle.secret_keys(secret)[0], words.astype(np.int64), 0)
    assert 0.4 < np.mean(errors**2) / noise.zero_variance(parameters) < 4
