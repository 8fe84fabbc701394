"""Circuits from files, under encryption."""

import os
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from inspan import OutOfMemoryError, fhe
from inspan.core.memory import Memory
from inspan.fhe.circuits import execution
from inspan.fhe.runtime import workers
from inspan.fhe.scheme.plaintext import bits_of
from tests.fhe import oracle
from tests.fhe.circuits.netlists import adder, bristol_text, plain_wires, random_gates
from tests.fhe.clear import clear_evaluator
from tests.fhe.pairs import BACKENDS, SECURE, TUNED, pair

# Not part of the project, since they are other people's.
PUBLISHED = Path(
    os.environ.get("BRISTOL_CIRCUITS") or Path(__file__).parents[4] / "shared/data/bristol"
)
FIPS_197 = 0x000102030405060708090A0B0C0D0E0F, 0x00112233445566778899AABBCCDDEEFF
FIPS_197_ANSWER = 0x69C4E0D86A7B0430D8CDB78070B4C55A
GATES = random_gates(np.random.default_rng(5), 24, 150)
RANDOM = fhe.Circuit.load(bristol_text([8, 11, 5], [16, 70, 1], GATES).encode())


def published(name):
    if not (path := PUBLISHED / f"{name}.txt").exists():
        pytest.skip(f"needs {name}.txt of SCALE-MAMBA, in the folder $BRISTOL_CIRCUITS")
    return fhe.Circuit.load(path)


def wide(value):
    return bits_of(np.array(value, object), 128)


def assert_runs_the_random_circuit(vm, secret, coins, encrypted=(True, True, True)):
    values = np.uint8([[200], [7]]), coins(3, 11), coins(5)
    given = [secret.encrypt(v) if e else v for v, e in zip(values, encrypted, strict=True)]
    outputs = vm.run(RANDOM, *given)
    parts = [np.broadcast_to(p, (2, 3, p.shape[-1])) for p in (bits_of(values[0], 8), *values[1:])]
    expected = np.moveaxis(plain_wires(GATES, np.moveaxis(np.dstack(parts), -1, 0))[-87:], 0, -1)
    number, bits, last = map(secret.decrypt, outputs)
    assert (number.dtype, number.shape) == (np.uint16, (2, 3))
    assert_array_equal(np.dstack([bits_of(number, 16), bits, last]), expected)
    for found, plain in zip((number, bits, last), RANDOM.evaluate(*values), strict=True):
        assert_array_equal(found, plain, strict=True)
    return outputs[1]


@pytest.mark.parametrize("where", BACKENDS)
@pytest.mark.parametrize("encrypted", [(True, True, True), (False, True, False), (False,) * 3])
def test_any_input_may_be_plain(where, encrypted, secret, cloud, coins):
    assert_runs_the_random_circuit(fhe.Evaluator(cloud, **where), secret, coins, encrypted)


@pytest.mark.parametrize("where", BACKENDS[1:])
def test_back_ends_add_the_same_zeros(where, secret, cloud, vm, coins):
    assert RANDOM._plan(secret.parameters).zeros  # the tests of teams rely on this too
    values = [secret.encrypt(coins(2, width)) for width in RANDOM.input_widths]
    found = fhe.Evaluator(cloud, **where).run(RANDOM, *values)
    assert list(map(oracle.dumps, found)) == list(map(oracle.dumps, vm.run(RANDOM, *values)))


@pytest.mark.parametrize(("room", "chunks"), [(1, 6), (5, 3), (8, 2), (12, 1)])
def test_a_batch_is_cut_to_fit(room, chunks, secret, coins, monkeypatch):
    vm, backend = clear_evaluator()
    plan = RANDOM._plan(secret.parameters)
    each = (plan.wires + 87) * 4 * secret.parameters.lwe_size
    monkeypatch.setattr(execution, "SMALL_BYTES", 0)
    each, results = each + 24 * 24, 6 * 87 * 4 * secret.parameters.lwe_size
    monkeypatch.setattr(workers, "memory_of", lambda _: Memory(results + room * each, 0))
    assert_runs_the_random_circuit(vm, secret, coins)
    assert backend.batches == [width * 6 // chunks for width in plan.batch_sizes] * chunks


def test_what_cannot_fit_is_refused(secret, vm):
    circuit, many = fhe.Circuit.load(adder(8).encode()), np.broadcast_to(np.uint8(1), 1 << 40)
    for operand in (many, many[: 1 << 30]):
        with pytest.raises(OutOfMemoryError):
            vm.run(circuit, secret.encrypt(np.uint8(1)), operand)


def test_outputs_that_fit_only_one_at_a_time_are_refused(secret, vm, monkeypatch):
    x = secret.encrypt(np.zeros(100, np.uint8))
    free = 3 * x._lwe_list.shards[0].nbytes // 2
    monkeypatch.setattr("inspan.core.out_of_memory.SMALL_BYTES", 0)
    monkeypatch.setattr("inspan.core.memory.memory_of", lambda device: Memory(free, free))
    with vm, pytest.raises(OutOfMemoryError, match="1,600 encrypted bits"):
        divmod(x, 4)


def test_an_empty_batch(secret, vm):
    circuit, empty = fhe.Circuit.load(adder(8).encode()), np.zeros((0, 2), np.uint8)
    assert secret.decrypt(vm.run(circuit, secret.encrypt(empty), 1)[0]).shape == (0, 2)
    assert circuit.evaluate(empty, 1)[0].shape == (0, 2)


def test_plain_integers_of_any_size():
    circuit = fhe.Circuit.load(adder(128).encode())
    assert_array_equal(
        circuit.evaluate([2**127, -1, 2**63], 2**127 + 5)[0],
        wide([5, 2**127 + 4, 2**127 + 2**63 + 5]),
    )
    assert_array_equal(circuit.evaluate([-1, 2**63], np.int8(-2))[0], wide([-3, 2**63 - 2]))


def test_wrong_inputs(secret, vm):
    circuit, byte = fhe.Circuit.load(adder(8).encode()), secret.encrypt(np.uint8([1, 2]))
    stranger = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)[0].encrypt(np.uint8(1))
    for values, error, message in [
        ((byte,), TypeError, r"takes 2 inputs, of \[8, 8\] bits, but got 1"),
        ((byte, 256), OverflowError, "Input 2 has 8 bits, but got a value too wide"),
        (([3, -129], byte), OverflowError, "Input 1 has 8 bits"),
        (
            (byte, byte.astype(np.uint16)),
            ValueError,
            "Input 2 has 8 bits, but got encrypted uint16",
        ),
        ((byte, secret.encrypt([True] * 9)), ValueError, r"last axis.*\(9,\)"),
        ((byte, 1.0), TypeError, "booleans or integers"),
        ((byte, [1, 2, 3]), ValueError, r"do not broadcast: \(2,\) and \(3,\)"),
        ((byte, stranger), fhe.KeyMismatchError, "another key"),
    ]:
        with pytest.raises(error, match=message):
            vm.run(circuit, *values)
    with pytest.raises(TypeError, match=r"Evaluator\.run"):
        circuit.evaluate(byte, 1)


@pytest.mark.parametrize("device", TUNED)
@pytest.mark.parametrize("parameters", SECURE)
def test_the_widest_fused_gates_at_full_security(parameters, device, coins):
    secret, cloud = pair(parameters)
    gates = [("XOR", 0, 1)] + [("XOR", wire, 4 + wire) for wire in range(2, 6)]  # writes 6 to 10
    gates += [("XOR", 0, 2), ("XOR", 1, 2), ("AND", 11, 12), ("XOR", 13, 2), ("AND", 3, 4)]
    gates += [("XOR", 14, 10), ("XOR", 15, 10), ("EQW", 10)]
    circuit, bits = fhe.Circuit.load(bristol_text([6], [3], gates).encode()), coins(16, 6)
    (found,) = fhe.Evaluator(cloud, device).run(circuit, secret.encrypt(bits))
    assert circuit.cost(parameters) == (3, 2)
    assert_array_equal(secret.decrypt(found), plain_wires(gates, bits.T)[-3:].T)


class TestPublished:
    @pytest.mark.parametrize("device", TUNED)
    @pytest.mark.slow
    def test_adder64_and_neg64(self, device):
        secret, cloud = pair(fhe.DEFAULT)
        vm, a, b = (
            fhe.Evaluator(cloud, device),
            np.uint64([2**64 - 1, 3**40]),
            np.uint64([1, 7**22]),
        )
        (total,) = vm.run(published("adder64"), secret.encrypt(a), secret.encrypt(b))
        assert_array_equal(secret.decrypt(total), a + b, strict=True)
        assert_array_equal(
            secret.decrypt(*vm.run(published("neg64"), total)), -(a + b), strict=True
        )

    def test_mult64(self):
        a, b = np.random.default_rng(0).integers(0, 2**64, (2, 100), np.uint64)
        assert_array_equal(published("mult64").evaluate(a, b)[0], a * b, strict=True)

    @pytest.mark.parametrize(
        ("device", "parameters"),
        [
            ("cpu", fhe.INSECURE_FOR_TESTS),
            pytest.param("cuda:0", fhe.DEFAULT, marks=pytest.mark.gpu),
        ],
    )
    def test_aes_gives_the_vector_of_fips_197(self, device, parameters):
        secret, cloud = pair(parameters)
        inputs = (secret.encrypt(wide(value)) for value in FIPS_197)
        (found,) = fhe.Evaluator(cloud, device).run(published("aes_128"), *inputs)
        assert_array_equal(secret.decrypt(found), wide(FIPS_197_ANSWER))

    @pytest.mark.parametrize(
        ("name", "most"), [("adder64", 127), ("mult64", 4500), ("aes_128", 16500)]
    )
    def test_costs(self, name, most):
        assert published(name).cost().bootstraps <= most
