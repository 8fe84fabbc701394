import io
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import copy as shallow_copy
from copy import deepcopy
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_array_equal
from scipy import stats

from inspan import DeviceError, fhe
from inspan.compat import nufhe
from inspan.compat.nufhe.operators_integer import (
    bitarray_to_uintarray,
    uint_min,
    uintarray_to_bitarray,
)
from inspan.fhe.keys import new_secret_key
from inspan.fhe.scheme.randomness import system_entropy
from tests.fhe import oracle
from tests.fhe.pairs import pair

GATES = [gate for gate in oracle.TRUTH if gate not in ("majority", "xor3")]


class Session:
    """With small keys, which can come only from a file."""

    def __init__(self):
        self.context = nufhe.Context()
        self.thr = self.context.thread
        self.secret, self.cloud = nufhe.NuFHESecretKey(pair()[0]), nufhe.NuFHECloudKey(pair()[1])
        self.vm = self.context.make_virtual_machine(self.cloud)

    def hide(self, message):
        return self.context.encrypt(self.secret, message)

    def show(self, ciphertext):
        return self.context.decrypt(self.secret, ciphertext).astype(int).tolist()


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def s(request, monkeypatch):
    monkeypatch.setenv("INSPAN_DEVICES", request.param)
    return Session()


@cache
def real_keys():
    return nufhe.Context().make_key_pair(transform_type="FFT", tlwe_mask_size=2)


@pytest.mark.parametrize("gate", GATES)
def test_gates_as_methods_and_as_functions(gate, s):
    name, cases = f"gate_{gate.rstrip('_')}", oracle.all_cases(gate)
    operands, expected = [s.hide(case) for case in cases], oracle.answer(gate, *cases).tolist()
    assert s.show(getattr(s.vm, name)(*operands)) == expected
    dest = s.vm.empty_ciphertext((2, cases.shape[1]))
    assert getattr(s.vm, name)(*operands[:-1], cases[-1].tolist(), dest=dest) is dest
    assert s.show(dest) == [expected] * 2
    result = nufhe.empty_ciphertext(s.thr, s.cloud.params, cases.shape[1:])
    hints = nufhe.PerformanceParameters(s.cloud.params, ntt_base_method="c")
    getattr(nufhe, name)(s.thr, s.cloud, result, *operands, hints.for_device(s.thr.device_params))
    assert s.show(result) == expected


def test_a_destination_may_be_an_operand_or_one_element(s):
    bits = s.hide([1, 1, 0, 1])
    nufhe.gate_nand(s.thr, s.cloud, bits, bits, s.hide([1, 0, 1, 1]), perf_params=None)
    nufhe.gate_constant(s.thr, s.cloud, bits[0], True)
    s.vm.gate_not(bits[1], bits[2])
    assert s.show(bits) == [1, 1, 0, 0]
    with pytest.raises(ValueError, match=r"shape \(4,\) does not fit .* \(2,\)"):
        s.vm.gate_not(bits, dest=bits[:2])
    with pytest.raises(TypeError, match="gate_and takes 2 operands, but got 1"):
        s.vm.gate_and(bits)


@pytest.mark.filterwarnings("error")
def test_a_constant_is_always_bits(s):
    assert s.show(s.vm.gate_constant(np.int32([1, 0]))) == [1, 0]
    with pytest.raises(ValueError, match="other than 0 and 1"):
        s.vm.gate_constant(np.int32([2, 0]))


def test_a_wrong_destination_costs_no_gate(s, monkeypatch):
    bits = s.hide([[1, 0]] * 3)
    monkeypatch.delattr(fhe.Evaluator, "_apply")
    for misuse in (
        lambda: s.vm.gate_nand(bits, [0, 1], dest=bits[0]),
        lambda: nufhe.gate_mux(s.thr, s.cloud, bits[0], bits[0], bits, True),
        lambda: uint_min(s.thr, s.cloud, bits[0], bits, bits[1]),
    ):
        with pytest.raises(ValueError, match=r"shape \(3, 2\) does not fit .* \(2,\)"):
            misuse()


def test_destinations_keep_results_on_the_device(s):
    whole, parts = s.hide(np.ones(2)), s.vm.empty_ciphertext(3)
    s.vm.gate_nand(whole, whole, dest=whole)
    s.vm.gate_nand(whole, whole, dest=parts[1:])
    assert {shard.device for each in (whole, parts) for shard in each._native._lwe_list.shards} == {
        *s.thr.devices
    }
    assert s.show(parts) == [0, 1, 1]


def test_keys_from_one_seed_are_not_confused():
    context = nufhe.Context()
    for _ in range(2):
        secret = nufhe.NuFHESecretKey(fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)[0])
        with pytest.warns(UserWarning, match="for tests"):
            cloud = nufhe.Context(nufhe.DeterministicRNG(1)).make_cloud_key(secret)
        bit = context.encrypt(secret, 1)
        assert context.decrypt(secret, context.make_virtual_machine(cloud).gate_or(bit, bit))


def test_an_empty_ciphertext_takes_the_key_of_what_is_written(s):
    empty = s.context.load_ciphertext(s.vm.empty_ciphertext(3).dumps())
    assert s.show(empty) == [0, 0, 0]
    empty[1:][0] = s.hide(1)
    assert s.show(empty) == [0, 1, 0]
    other = nufhe.NuFHESecretKey(fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)[0])
    with pytest.raises(fhe.KeyMismatchError):
        empty[0] = s.context.encrypt(other, 1)


def test_arrays(s):
    bits = s.hide([[1, 0, 0], [0, 1, 1]])
    copy, view = shallow_copy(bits), bits[1]
    assert bits.copy() == bits
    assert (copy == bits, copy != s.hide(s.show(bits)), copy != bits[0]) == (True, True, True)
    view.roll(1)
    bits[0, 1:] = view[:2]
    assert (s.show(bits), copy == bits, bits.shape) == ([[1, 1, 0], [1, 0, 1]], False, (2, 3))
    copy.roll(1, axis=0)
    out = s.vm.empty_ciphertext((2, 4))
    nufhe.concatenate([copy, bits[:, :1]], axis=1, out=out)
    assert s.show(out) == [[0, 1, 1, 1], [1, 0, 0, 1]]
    with pytest.raises(ValueError, match=r"out has shape \(2, 4\)"):
        nufhe.concatenate([out[:1]], out=out)


def test_one_file_holds_everything_in_turn():
    (secret, cloud), context, file = real_keys(), nufhe.Context(), io.BytesIO()
    bits = nufhe.encrypt(context.thread, nufhe.SecureRNG(), secret, [True, False])
    for each in secret, cloud, bits:
        each.dump(file)
    file.seek(0)
    assert context.load_secret_key(file) == secret
    assert nufhe.NuFHECloudKey.load(file, context.thread) == cloud
    assert context.make_virtual_machine(cloud).load_ciphertext(file) == bits
    assert nufhe.LweSampleArray.loads(bits.dumps(), context.thread) == bits
    assert secret.params == cloud.params == nufhe.NuFHEParameters("FFT")
    assert fhe.load(secret.dumps()).parameters == fhe.DEFAULT
    with pytest.raises(fhe.FileFormatError, match="expected cloud key, but found secret key"):
        context.load_cloud_key(secret.dumps())
    with pytest.raises(fhe.FileFormatError, match="Decrypt the data with nuFHE"):
        context.load_ciphertext(pickle.dumps({"a": [1]}))


def test_what_cannot_be_pickled_says_what_to_do(s):
    for each in s.context, s.thr, s.vm, s.secret, s.cloud, s.hide(1):
        with pytest.raises(TypeError, match=r"dumps\(\) and loads"):
            pickle.dumps(each)
    assert s.show(deepcopy(s.vm).gate_not(s.hide([0, 1]))) == [1, 0]


@pytest.mark.slow
def test_the_recipe_for_several_gpus(devices, monkeypatch):
    def work(device_id, cloud, left, right):
        context = nufhe.Context(device_id=device_id)
        vm = context.make_virtual_machine(context.load_cloud_key(cloud))
        return vm.gate_nand(context.load_ciphertext(left), vm.load_ciphertext(right)).dumps()

    monkeypatch.setenv("INSPAN_DEVICES", ",".join(devices))
    (secret, cloud), context, found = real_keys(), nufhe.Context(), nufhe.find_devices()
    assert [str(each.device) for each in found] == devices
    plain = np.random.default_rng(0).integers(0, 2, (2, 32))
    left, right = context.encrypt(secret, plain)
    ends = np.linspace(0, 32, len(found) + 1).astype(int)
    with ThreadPoolExecutor(len(found)) as threads:
        jobs = [
            threads.submit(work, device, cloud.dumps(), left[a:b].dumps(), right[a:b].dumps())
            for device, a, b in zip(found, ends, ends[1:], strict=False)
        ]
    result = nufhe.concatenate([context.load_ciphertext(job.result()) for job in jobs])
    assert_array_equal(nufhe.decrypt(context.thread, secret, result), ~plain.all(0), strict=True)


def test_filters(monkeypatch):
    monkeypatch.setenv("INSPAN_DEVICES", "cpu")
    (device,) = nufhe.find_devices("OpenCL", include_platforms=["^CP"], exclude_devices=["GeForce"])
    assert pickle.loads(pickle.dumps(device)) == device
    with pytest.raises(DeviceError, match=r"No device passes.*cpu"):
        nufhe.Context(include_devices=["GeForce"], interactive=True)
    with pytest.raises(ValueError, match="'Metal'"):
        nufhe.find_devices("Metal")
    with pytest.raises(TypeError, match="find_devices"):
        nufhe.Context(device_id=0)
    with pytest.raises(TypeError, match="context's thread"):
        nufhe.Context(thread="cuda:0")
    with pytest.raises(TypeError, match="SecureRNG"):
        nufhe.Context(np.random.default_rng())


def test_only_the_deterministic_generator_repeats_and_it_warns():
    def run(seed):
        with pytest.warns(UserWarning, match="hides nothing"):
            context = nufhe.Context(nufhe.DeterministicRNG(seed))
        secret = context.make_secret_key()
        first, second = (context.encrypt(secret, [True]).dumps() for _ in range(2))
        assert first != second
        return secret.dumps(), first

    assert run(1) == run(1) != run(2)
    assert run(None) != run(None)
    assert nufhe.Context().make_secret_key() != nufhe.Context().make_secret_key()


def seeded(seed=1):
    with pytest.warns(UserWarning, match="for tests"):
        return nufhe.Context(nufhe.DeterministicRNG(seed))


def assert_unrelated(one, other):
    assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 7 / np.sqrt(one.size)


class TestASeedUnderASecureKey:
    """Whoever knows a ciphertext's noise can solve for its key, and can try any seed."""

    @staticmethod
    def masks_and_noise(secret, message, seed=1):
        samples = oracle.samples(seeded(seed).encrypt(secret, message)._native)
        eighths = np.where(message, 1, -1) * (oracle.TORUS // 8)
        return samples[:, :-1], oracle.errors(
            oracle.secret_keys(secret._native)[0], samples, eighths
        )

    def test_masks_and_noise_depend_on_the_key_the_message_and_the_seed(self):
        secret, message = real_keys()[0], np.arange(4000) % 3 == 0
        first = self.masks_and_noise(secret, message)
        for ours, again in zip(first, self.masks_and_noise(secret, message), strict=True):
            assert_array_equal(ours, again)
        assert first[1].std() == pytest.approx(fhe.DEFAULT.lwe_deviation, rel=6.5 / np.sqrt(8000))
        for changed in (
            (nufhe.Context().make_secret_key(), message),
            (secret, np.append(message[:-1], ~message[-1])),
            (secret, message, 2),
        ):
            for ours, theirs in zip(first, self.masks_and_noise(*changed), strict=True):
                assert_unrelated(ours, theirs)

    def test_the_noise_of_a_cloud_key_depends_on_the_secret_key(self):
        def noise_of(secret):
            cloud = seeded().make_cloud_key(nufhe.NuFHESecretKey(secret))._native
            (s, z), (bootstrap, key_switch) = oracle.secret_keys(secret), oracle.cloud_keys(cloud)
            messages = z.ravel() << np.array([[29], [26], [23], [20], [17]])
            # The last polynomial's rows have a message only in their first coefficient.
            phases = [
                body - sum(map(oracle.product, masks, z)) for *masks, body in bootstrap[:, -1, 0]
            ]
            return oracle.errors(s, key_switch, messages), oracle.centred(np.array(phases))[:, 1:]

        one, other = (new_secret_key(pair()[0].parameters, system_entropy) for _ in range(2))
        for ours, again, theirs in zip(*map(noise_of, (one, one, other)), strict=True):
            assert_array_equal(ours, again)
            assert_unrelated(ours, theirs)


def test_a_seeded_key_equals_the_one_that_release_0_1_0_stored():
    key = seeded(7).make_secret_key()
    description, tensors = oracle.unpack(key.dumps())
    assert description.pop("repeatable")
    assert (
        nufhe.NuFHESecretKey.loads(oracle.pack(description | {"version": 1}, tensors), None) == key
    )


@pytest.mark.filterwarnings("ignore:.*made from a seed")
def test_a_seed_gives_the_secret_key_that_it_always_gave():
    assert (
        fhe.load(seeded(7).make_secret_key().dumps()).key_id == "4e319f1c64c83be5ec9f27408a9fe303"
    )


def test_plain_draws_of_the_generators():
    rng = seeded().rng
    bits, words = rng.uniform_bool((100, 200)), rng.uniform_torus32(20_000)
    floats = rng.gauss([3, 6667], 2.5)
    assert [(each.dtype, each.shape) for each in (bits, words, floats)] == [
        (np.int32, (100, 200)),
        (np.int32, (20_000,)),
        (np.float64, (3, 6667)),
    ]
    assert set(bits.flat) == {0, 1}
    assert stats.binomtest(bits.sum(), bits.size).pvalue > 1e-3
    assert stats.kstest(words, stats.uniform(-(2**31), 2**32).cdf).pvalue > 1e-3
    assert stats.kstest(floats.ravel(), stats.norm(0, 2.5).cdf).pvalue > 1e-3
    assert_array_equal(seeded().rng.uniform_bool((100, 200)), bits)

    secure = nufhe.SecureRNG()
    assert_unrelated(secure.uniform_torus32(1000), secure.uniform_torus32(1000))
    assert (secure.gauss((), 1).shape, secure.uniform_bool((0, 2)).shape) == ((), (0, 2))
    with pytest.raises(ValueError, match="std_dev of at least 0, but got -1"):
        secure.gauss(1, -1)


def test_a_second_cloud_key_and_a_cleared_cache_still_compute():
    secret, first = real_keys()
    context = nufhe.Context()
    second, bits = context.make_cloud_key(secret), context.encrypt(secret, [0, 1])
    assert second != first
    for _ in range(2):
        nufhe.gate_nor(object(), second, bits, bits, bits)
        assert second._native._backends
        nufhe.clear_computation_cache(object())
        assert not second._native._backends
    assert context.decrypt(secret, bits).tolist() == [False, True]


def test_uint_min(s):
    a, b = np.uint8([[0, 255, 128, 7, 200, 6]]), np.uint8([[127], [7], [255], [0]])
    answer = s.vm.empty_ciphertext((4, 6, 8))
    uint_min(s.thr, s.cloud, answer, *(s.hide(uintarray_to_bitarray(x)) for x in (a, b)))
    assert_array_equal(bitarray_to_uintarray(s.show(answer)), np.minimum(a, b), strict=True)
    with pytest.raises(ValueError, match="one width"):
        uint_min(s.thr, s.cloud, answer, answer, answer[..., :1])


@given(arrays.arrays(arrays.unsigned_integer_dtypes(endianness="="), (2, 3)))
def test_integers_and_bits(numbers):
    bits = uintarray_to_bitarray(numbers)
    text = "".join(str(int(bit)) for bit in bits[1, 2])
    assert text == f"{numbers[1, 2]:0{8 * numbers.itemsize}b}"
    assert_array_equal(bitarray_to_uintarray(bits), numbers, strict=True)


def test_integers_that_do_not_fit():
    assert uintarray_to_bitarray([5], itemsize=3).tolist() == [[True, False, True]]
    for numbers in [8], [-1]:
        with pytest.raises(ValueError, match="from 0 to 7"):
            uintarray_to_bitarray(numbers, 3)


@pytest.mark.slow
def test_the_shim_installs_and_serves_an_unmodified_program(tmp_path):
    shim = shutil.copytree(Path(__file__).parents[2] / "shims" / "nufhe", tmp_path / "shim")
    install = ["pip", "install", "--no-index", "--no-build-isolation", "--target"]
    subprocess.run([sys.executable, "-m", *install, tmp_path, shim], check=True)
    program = """
import nufhe
from nufhe.operators_integer import uint_min
ctx = nufhe.Context()
secret_key, cloud_key = ctx.make_key_pair()
a, b = ctx.encrypt(secret_key, [1, 1, 0, 1]), ctx.encrypt(secret_key, [1, 0, 1, 1])
print(ctx.decrypt(secret_key, ctx.make_virtual_machine(cloud_key).gate_nand(a, b)).astype(int))
thr = nufhe.Context().thread
result = nufhe.empty_ciphertext(thr, cloud_key.params, a.shape)
nufhe.gate_and(thr, cloud_key, result, a, b)
print(nufhe.decrypt(thr, secret_key, result).astype(int))
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment
    )
    assert printed.splitlines() == [b"[0 1 1 0]", b"[1 0 0 1]"]
