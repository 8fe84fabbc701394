import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_array_equal

from inspan import fhe
from inspan.fhe.backends.cpu import CpuBackend
from inspan.fhe.scheme import gates
from tests.fhe import oracle
from tests.fhe.pairs import BACKENDS, SECURE, TUNED, pair


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def slow_on_the_reference(case):
    is_slow = case.values[0].get("backend") == "reference"
    return pytest.param(
        *case.values, id=case.id, marks=[*case.marks, *[pytest.mark.slow] * is_slow]
    )


@pytest.mark.parametrize("parameters", SECURE)
@pytest.mark.parametrize("where", [slow_on_the_reference(each) for each in BACKENDS])
def test_every_truth_table(where, parameters, threads):
    if where.get("backend") == "reference":
        threads(1)  # waking a second one takes longer than its tiny transforms
    secret, cloud = pair(parameters)
    vm = fhe.Evaluator(cloud, **where)
    for gate in oracle.TRUTH:
        cases = oracle.all_cases(gate)
        result = getattr(vm, gate)(*map(secret.encrypt, cases))
        assert_array_equal(secret.decrypt(result), oracle.answer(gate, *cases), gate)
    nand = vm.nand(*secret.encrypt(np.array([[1, 1, 0, 1], [1, 0, 1, 1]], bool)))
    assert secret.decrypt(nand).tolist() == [False, True, True, False]


@pytest.mark.parametrize("gate", oracle.TRUTH)
@pytest.mark.parametrize("where", BACKENDS)
def test_any_operand_may_be_plain(where, gate, secret, cloud):
    vm, cases = fhe.Evaluator(cloud, **where), oracle.all_cases(gate)
    for hidden in itertools.product((False, True), repeat=len(cases)):
        operands = [secret.encrypt(x) if h else x for x, h in zip(cases, hidden, strict=True)]
        result = getattr(vm, gate)(*operands)
        assert_array_equal(secret.decrypt(result), oracle.answer(gate, *cases))
        assert_array_equal(secret.decrypt(vm.xor(result, result[::-1])), _mirrored(gate, cases))


def _mirrored(gate, cases):
    return oracle.answer(gate, *cases) ^ oracle.answer(gate, *cases)[::-1]


@pytest.mark.parametrize("gate", oracle.TRUTH)
def test_a_bootstrap_is_spent_only_where_the_logic_needs_it(gate, secret, vm, monkeypatch):
    rotations, bootstrap = [], CpuBackend.bootstrap
    monkeypatch.setattr(
        CpuBackend, "bootstrap", lambda self, x: rotations.append(len(x)) or bootstrap(self, x)
    )
    for hidden in itertools.product((False, True), repeat=oracle.arity(gate)):
        rotations.clear()
        getattr(vm, gate)(*(secret.encrypt(True) if each else True for each in hidden))
        expected = hidden[0] * sum(hidden[1:]) if gate == "mux" else sum(hidden) >= 2
        assert sum(rotations) == expected


def test_and_with_true_gives_the_very_same_ciphertexts(secret, vm):
    bits = secret.encrypt([True, False, False, True])
    assert_array_equal(oracle.samples(vm.and_(bits, [True] * 4)), oracle.samples(bits))


@pytest.mark.parametrize("gate", oracle.TRUTH)
def test_one_array_as_every_operand(gate, secret, vm):
    plain = np.array([False, True])
    result = getattr(vm, gate)(*[secret.encrypt(plain)] * oracle.arity(gate))
    assert_array_equal(secret.decrypt(result), oracle.answer(gate, *[plain] * oracle.arity(gate)))


@pytest.mark.parametrize("device", TUNED)
@settings(max_examples=60)
@given(data=st.data(), gate=st.sampled_from(sorted(oracle.TRUTH)))
def test_operands_broadcast(device, data, gate):
    secret, cloud = pair()
    shapes = arrays.mutually_broadcastable_shapes(
        num_shapes=oracle.arity(gate), min_side=0, max_side=3
    )
    plain = [data.draw(arrays.arrays(bool, shape)) for shape in data.draw(shapes).input_shapes]
    operands = [secret.encrypt(x.T).T if data.draw(st.booleans()) else x for x in plain]
    result = getattr(fhe.Evaluator(cloud, device), gate)(*operands)
    assert_array_equal(secret.decrypt(result), oracle.answer(gate, *plain), strict=True)


@pytest.mark.parametrize("plain", [[1, 0], (True, False), torch.tensor([1, 0]), np.uint8([1, 0])])
def test_forms_of_plain_bits(plain, secret, vm):
    for bits in vm.constant(plain, bool), vm.copy(plain):
        assert_array_equal(secret.decrypt(bits), np.array([True, False]), strict=True)


@pytest.mark.parametrize(
    "bad",
    [2, [0, -1], 0.5, [1.0], "1", b"1", None, [None], {1}, 2**70, np.ma.array([True], mask=True)],
)
def test_nothing_else_is_taken_for_a_bit(bad, secret, vm):
    with pytest.raises((TypeError, ValueError), match="Expected bits"):
        vm.and_(secret.encrypt(True), bad)


def test_clear_errors(secret, cloud, vm):
    bits = secret.encrypt([True] * 3)
    with pytest.raises(ValueError, match=r"nand do not broadcast: \(3,\) and \(2,\)"):
        vm.nand(bits, bits[:2])
    with pytest.raises(TypeError, match=r"fhe\.stack"):
        vm.nand(bits, list(bits))
    with pytest.raises(TypeError, match=r"Expected a cloud key.*SecretKey"):
        fhe.Evaluator(secret)
    with pytest.raises(ValueError, match="'fast'"):
        fhe.Evaluator(cloud, backend="fast")


def test_bits_of_another_key_are_refused_everywhere(secret, vm):
    other, _ = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
    ours, theirs = secret.encrypt([True]), other.encrypt([True])
    for misuse in (
        lambda: vm.nand(ours, theirs),
        lambda: vm.not_(theirs),
        lambda: secret.decrypt(theirs),
        lambda: fhe.concatenate([ours, theirs]),
        lambda: fhe.stack([ours, ours, theirs]),
        lambda: ours.__setitem__(0, theirs[0]),
    ):
        with pytest.raises(fhe.KeyMismatchError, match=f"{other.key_id}.*{secret.key_id}"):
            misuse()


class TestOperators:
    def test_they_are_gates(self, secret, vm):
        p, q = oracle.all_cases("xor")
        a, b = secret.encrypt([p, q])
        with vm:
            found = [a & b, a | b, a ^ b, ~a, a == b, a != b, p & b, p | b, list(p) ^ b, p == b]
        expected = [p & q, p | q, p ^ q, ~p, p == q, p != q, p & q, p | q, p ^ q, p == q]
        assert_array_equal(secret.decrypt(fhe.stack(found)), expected)

    def test_in_place_they_write_through_views(self, secret, vm):
        bits = secret.encrypt([True, True, False])
        view = bits[1:]
        with vm:
            view ^= True
            view &= secret.encrypt([True, True])
            view |= [False, False]
        assert secret.decrypt(bits).tolist() == [True, False, True]

    def test_they_need_a_block_of_their_own_thread(self, secret, vm):
        bits = secret.encrypt(True)
        with vm, ThreadPoolExecutor(1) as threads:
            with vm:
                pass
            assert not secret.decrypt(~bits)
            assert "needs an evaluator" in str(threads.submit(bits.__invert__).exception())
        with pytest.raises(RuntimeError, match="== on encrypted values needs an evaluator"):
            _ = bits == bits

    def test_a_generator_leaves_only_its_own_block(self, secret, vm):
        def suspended():
            with fhe.Evaluator(pair(fhe.DEFAULT)[1], "cpu"):
                yield

        next(generator := suspended())
        with vm:
            generator.close()
            assert secret.decrypt(~secret.encrypt(False))

    def test_tasks_do_not_see_each_other(self):
        async def invert(secret, cloud):
            with fhe.Evaluator(cloud, "cpu"):
                await asyncio.sleep(0)
                return secret.decrypt(~secret.encrypt(False))

        async def both():
            return await asyncio.gather(invert(*pair()), invert(*pair(fhe.DEFAULT)))

        assert asyncio.run(both()) == [True, True]


@pytest.mark.parametrize(("parameters", "bound"), [(fhe.DEFAULT, -225), (fhe.LOW_FAILURE, -505)])
def test_predicted_failure_of_the_worst_gate(parameters, bound):
    failures = []
    for gate in oracle.TRUTH:
        for hidden in itertools.product((False, True), repeat=oracle.arity(gate)):
            weights, eighths, _ = gates.formula_table(gate.rstrip("_"), hidden, parameters)
            for place in np.ndindex(eighths.shape):
                failures.append(
                    gates.LinearCombination(tuple(weights[place]), eighths[place]).failure_log2(
                        parameters
                    )
                )
    assert bound - 1 < max(failures) < bound


def test_the_noise_model_refuses_what_would_fail():
    noisy = replace(fhe.DEFAULT, lwe_deviation=1.6e-5)
    majority = tuple(oracle.answer("majority", *oracle.all_cases("majority")))
    assert majority in gates.formulas(3, fhe.DEFAULT)
    assert majority not in gates.formulas(3, noisy)
    assert (False, False, False, True) in gates.formulas(2, noisy)


@pytest.mark.gpu
class TestAtScale:
    def test_a_million_random_gates(self):
        secret, cloud = pair(fhe.DEFAULT)
        vm, generator, count = fhe.Evaluator(cloud, "cuda:0"), np.random.default_rng(0), 20_000
        names = [gate for gate in oracle.TRUTH if oracle.arity(gate) > 1]
        plain = generator.random(3 * count) < 0.5
        wires = vm.copy(secret.encrypt(plain))
        for turn in range(1_000_000 // count):
            gate, targets = names[turn % len(names)], slice(turn % 3, None, 3)
            sources = generator.integers(0, len(plain), (oracle.arity(gate), count))
            wires[targets] = result = getattr(vm, gate)(*wires[sources])
            plain[targets] = oracle.answer(gate, *plain[sources])
            assert_array_equal(secret.decrypt(result), plain[targets])

    def test_a_chain_a_thousand_deep(self, coins):
        secret, cloud = pair(fhe.DEFAULT)
        vm, plain = fhe.Evaluator(cloud, "cuda:0"), coins(1001, 16)
        inputs = secret.encrypt(plain)
        state = inputs[0]
        for bits in inputs[1:]:  # under XOR, one wrong bit would stay wrong
            state = vm.xor(state, bits)
        assert_array_equal(secret.decrypt(state), plain.sum(0) % 2)
