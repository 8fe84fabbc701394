"""Public keys and packed arrays. Their noise is measured in scheme/test_packed_noise.py."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_array_equal

from inspan import OutOfMemoryError, fhe
from inspan.fhe.backends.packing import PackingKey
from inspan.fhe.runtime import packing
from inspan.fhe.runtime.partition import Speed
from tests.failures import failing_member
from tests.fhe import oracle
from tests.fhe.pairs import BACKENDS, SECURE, TUNED, pair, shortened

SMALL_ARRAYS = arrays.arrays(
    arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.unsigned_integer_dtypes(),
    arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=2),
)


def team_of(cloud, devices):
    vm = fhe.Evaluator(cloud, devices)
    vm._scheduler._speeds = [Speed(0, 1, 1 << 30)] * len(devices)
    return vm


@settings(max_examples=30)
@given(plain=SMALL_ARRAYS)
def test_every_way_round(plain):
    (secret, cloud), expected = pair(), plain.astype(plain.dtype.newbyteorder("="))
    vm = fhe.Evaluator(cloud, "cpu")
    sent = fhe.load(oracle.dumps(secret.public_key().encrypt(plain)), fhe.Packed)
    assert (sent.shape, sent.dtype, sent.key_id) == (plain.shape, expected.dtype, secret.key_id)
    unpacked = vm.unpack(sent)
    answer = fhe.load(oracle.dumps(vm.pack(unpacked.T)))
    for each, values in (sent, expected), (unpacked, expected), (answer, expected.T):
        assert_array_equal(secret.decrypt(each), values, strict=True)


@pytest.mark.parametrize("count", [1, 511, 512, 513, 4097])
def test_files_hold_what_their_page_says(count, secret, vm, coins):
    plain = coins(count)
    for packed in secret.public_key().encrypt(plain), vm.pack(secret.encrypt(plain)):
        samples = oracle.packed_samples(packed)
        phases = oracle.glwe_phases(oracle.secret_keys(secret)[1], samples).ravel()
        assert_array_equal(phases[:count] > 0, plain)
        assert not samples[:, -1].ravel()[count:].any()


@pytest.mark.parametrize("device", TUNED)
@pytest.mark.parametrize("parameters", SECURE)
def test_packing_against_exact_integers(parameters, device, coins, monkeypatch):
    """The key has two blocks of rows, and rounding is left out so that it hides no error."""
    monkeypatch.setattr(packing.glwe, "round_in_place", lambda samples, count: samples)
    (secret, cloud), size = shortened(parameters, 65), parameters.polynomial_size
    bits = secret.encrypt(coins(size - 3))
    rows = cloud._evaluation_keys.bootstrap_key().numpy()[:, -1].astype(np.int64)
    *masks, bodies = np.pad(bits._lwe_list.shards[0].numpy().astype(np.int64), ((0, 3), (0, 0))).T
    expected = np.zeros_like(rows[0, 0])
    expected[-1] = bodies
    for mask, levels in zip(masks, rows, strict=True):
        for digits, row in zip(oracle.digits(mask, 10, 2), levels, strict=True):
            expected -= [oracle.product(digits, polynomial) for polynomial in row]
    assert_array_equal(fhe.Evaluator(cloud, device).pack(bits)._samples, [expected % oracle.TORUS])


@pytest.mark.parametrize("options", BACKENDS)
def test_an_unpacked_bit_is_exactly_a_bootstraps_output(options, secret, cloud, coins):
    packed, keys = secret.public_key().encrypt(coins(520)), oracle.cloud_keys(cloud)
    found = oracle.centred(oracle.samples(fhe.Evaluator(cloud, **options).unpack(packed)))
    samples = oracle.packed_samples(packed)
    for place in 0, 1, 511, 512, 519:
        extracted = oracle.switch_key(keys, oracle.rotated(samples[place // 512], -(place % 512)))
        assert_array_equal(found[place], oracle.bootstrap(keys, [extracted]))


def test_whatever_a_contributor_sends_unpacks_to_valid_bits(secret, vm):
    description, tensors = oracle.unpack(oracle.dumps(secret.public_key().encrypt([True] * 100)))
    tensors["coefficients"][:] = np.random.default_rng(0).integers(256, size=2454)
    forged = fhe.load(oracle.pack(description, tensors))
    with pytest.raises(ValueError, match="neither true nor false"):
        secret.decrypt(forged)
    assert 15 < secret.decrypt(vm.unpack(forged)).sum() < 85


def test_views_constants_and_repeats_pack(secret, vm):
    plain = np.arange(12, dtype=np.int8).reshape(3, 4) - 6
    x = secret.encrypt(plain)
    joined = fhe.stack([x[1, ::-1], vm.constant(plain[0], np.int8), x[2, [0, 0, 0, 0]]])
    assert_array_equal(secret.decrypt(vm.pack(joined)), [plain[1, ::-1], plain[0], [2] * 4])
    assert_array_equal(secret.decrypt(vm.pack(x[::-2, 1:])), plain[::-2, 1:])


def test_a_jitted_function_may_unpack_but_not_pack(secret, vm):
    public, doubled = secret.public_key(), fhe.jit(lambda packed: vm.unpack(packed) * 2)
    with vm:
        for value in 3, 4:
            assert secret.decrypt(doubled(public.encrypt(np.uint8(value)))) == 2 * value
        with pytest.raises(TypeError, match="Return them first"):
            fhe.jit(lambda x: vm.pack(x + 1))(secret.encrypt(np.uint8(1)))


def test_a_new_cloud_key_is_new(secret, cloud):
    other = secret.cloud_key()
    assert other.key_id == cloud.key_id
    assert (oracle.cloud_keys(other)[1] != oracle.cloud_keys(cloud)[1]).mean() > 0.99


class TestOnTeams:
    def test_members_and_a_failure_change_nothing(self, secret, cloud, vm, coins):
        team, packed = team_of(cloud, ["cpu"] * 3), secret.public_key().encrypt(coins(1100))
        bits = team.unpack(packed)
        assert oracle.dumps(bits) == oracle.dumps(vm.unpack(packed))
        with (
            failing_member(1, [PackingKey], "pack"),
            pytest.warns(RuntimeWarning, match="Member 1"),
        ):
            assert oracle.dumps(team.pack(bits)) == oracle.dumps(vm.pack(bits))

    def test_mock_gpus(self, mock_gpus, secret, vm, coins, monkeypatch):
        mock_gpus.forbidden = {0}
        monkeypatch.setattr(packing, "_GPU_BITS_AT_ONCE", 512)
        cloud, plain = fhe.load(oracle.dumps(pair()[1])), coins(24)
        team, packed = team_of(cloud, ["cuda:1", "cuda:2"]), secret.public_key().encrypt(plain)
        bits = team.unpack(packed)
        assert [shard.device.index for shard in bits._lwe_list.shards] == [1, 2]
        assert oracle.dumps(bits) == oracle.dumps(vm.unpack(packed))
        many = bits[np.arange(1700) % 24]
        for each in bits, many:
            assert oracle.dumps(team.pack(each)) == oracle.dumps(vm.pack(each))

    @pytest.mark.parametrize("mock_gpus", [{"kernels": True}], indirect=True)
    def test_the_cuda_back_end_switches_keys_before_it_rotates(self, mock_gpus, secret):
        mock_gpus.forbidden = {0}
        vm = fhe.Evaluator(secret.cloud_key(), "cuda:1")
        vm.unpack(secret.public_key().encrypt([True] * 3))
        stages = "decompose", "recombine", "rotate"
        launched = [work.name for work in mock_gpus.log if work.name in stages]
        assert launched == [*stages, *stages[:2]]


class TestMistakes:
    def test_another_key(self, secret, vm):
        other = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)[0]
        packed = other.public_key().encrypt(True)
        for call, value in (
            (secret.decrypt, packed),
            (vm.unpack, packed),
            (vm.pack, other.encrypt(1)),
        ):
            with pytest.raises(fhe.KeyMismatchError):
                call(value)

    def test_the_wrong_form(self, secret, vm):
        public, bits = secret.public_key(), secret.encrypt([True])
        for call, value, message in [
            (vm.pack, vm.pack(bits), "to pack, but got Packed"),
            (vm.pack, [True], "to pack, but got list"),
            (vm.unpack, bits, "Expected packed values"),
            (public.encrypt, [1.5], "Expected booleans or integers"),
            (fhe.Evaluator, public, "Expected a cloud key"),
        ]:
            with pytest.raises(TypeError, match=message):
                call(value)

    def test_packed_values_must_be_unpacked_first(self, secret, vm):
        packed, x = secret.public_key().encrypt(np.uint8([5])), secret.encrypt(np.uint8([5]))
        uses = bool, list, np.asarray, vm.not_, lambda p: p == 5, lambda p: p != x, lambda p: x + p
        for use in uses:
            with vm, pytest.raises(TypeError, match=r"evaluator\.unpack"):
                use(packed)

    def test_nothing_is_pickled(self, secret):
        for each in (public := secret.public_key()), public.encrypt(1):
            assert copy.deepcopy(each) is each
            with pytest.raises(TypeError, match=r"save\(\)"):
                pickle.dumps(each)

    def test_too_many_bits_are_refused_at_once(self, secret):
        with pytest.raises(OutOfMemoryError, match="at most"):
            secret.public_key().encrypt(np.broadcast_to(np.int64(1), 1 << 30))
