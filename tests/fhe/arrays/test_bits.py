import itertools
import operator
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_array_equal

from inspan import fhe
from inspan.fhe.scheme import lwe_list
from inspan.fhe.scheme.lwe_list import LweList
from tests.fhe.pairs import pair

SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
HOMES = [
    pytest.param(["cpu"], id="whole"),
    pytest.param(["cpu"] * 3, id="sharded"),
    pytest.param(["cuda:0", "cpu", "cuda:0"], id="scattered", marks=pytest.mark.gpu),
]


def spread(plain, homes):
    bits = pair()[0].encrypt(plain)
    whole = torch.cat(bits._lwe_list.shards or [torch.empty(0)])
    shards = [
        part.to(home) for part, home in zip(whole.tensor_split(len(homes)), homes, strict=True)
    ]
    return fhe.EncryptedBits(LweList(bits._lwe_list.identity, shards), bits._indices)


def assert_holds(bits, plain):
    assert (bits.shape, bits.ndim, bits.size) == (plain.shape, plain.ndim, plain.size)
    assert_array_equal(pair()[0].decrypt(bits), plain, strict=True)


def indices(shape):
    basic = arrays.basic_indices(shape, allow_newaxis=True)
    if not shape or 0 in shape:
        return basic
    return basic | arrays.integer_array_indices(shape) | arrays.arrays(bool, shape[:1])


@pytest.mark.parametrize("homes", HOMES)
class TestAsNumPy:
    @settings(max_examples=150)
    @given(data=st.data(), plain=arrays.arrays(bool, SHAPES))
    def test_indexing_views_and_assignment(self, homes, data, plain):
        bits, key = spread(plain, homes), data.draw(indices(plain.shape))
        part, plain_part = bits[key], np.asarray(plain[key])
        assert_holds(part, plain_part)

        part[...], plain_part[...] = spread(np.array(~plain_part), homes), ~plain_part
        assert_holds(bits, plain)

        shape = data.draw(st.sampled_from([part.shape, part.shape[1:], ()]))
        value = data.draw(arrays.arrays(bool, shape))
        bits[key], plain[key] = spread(value, homes), value
        assert_holds(bits, plain)
        assert_holds(part, plain_part)

    def test_assignments_that_overlap(self, homes, coins):
        plain = coins(40_000)
        bits = spread(plain, homes)
        for each in bits, plain:
            each[1:] = each[:-1]
            each[:] = each[::-1]
        assert_holds(bits, plain)

    @given(data=st.data(), plain=arrays.arrays(bool, SHAPES.filter(len)), shift=st.integers(-9, 9))
    def test_joining_and_rolling(self, homes, data, plain, shift):
        axis = data.draw(st.integers(-plain.ndim, plain.ndim - 1))
        bits = spread(plain, homes)
        parts, plain_parts = [bits[::-1], spread(~plain, homes), bits], [plain[::-1], ~plain, plain]
        assert_holds(fhe.stack(parts, axis), np.stack(plain_parts, axis))
        for each in axis, None:
            assert_holds(fhe.concatenate(parts, each), np.concatenate(plain_parts, each))
            assert_holds(fhe.roll(bits, shift, each), np.roll(plain, shift, each))

    def test_reshaping_and_copies(self, homes, coins):
        plain = coins(2, 3, 4)
        bits = spread(plain, homes)
        assert_holds(
            bits.transpose(1, 0, 2).reshape(-1, 2), plain.transpose(1, 0, 2).reshape(-1, 2)
        )
        for copy in bits.copy(), bits.T.reshape(24), fhe.roll(bits, 0), fhe.concatenate([bits]):
            copy[...] = spread(True, homes)
        bits.reshape((6, 4)).T[0], plain.reshape((6, 4)).T[0] = spread(False, homes), False
        assert_holds(fhe.stack(bits), plain)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["iadd", "imul", "iand", "ior", "ixor"])
@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize("key", [..., 1, np.s_[:, ::-1], np.s_[0, 1, ...], np.s_[1, 0, ...]])
def test_in_place_operators_write_through_views(name, is_plain, key, secret, vm):
    table = np.array([[False, True, False, True], [False, False, True, True]])
    bits, other = secret.encrypt(table), np.asarray(~table[key] ^ (table[::-1][key] & table[key]))
    view, operate = bits[key], getattr(operator, name)
    with vm:
        assert operate(view, other if is_plain else secret.encrypt(other)) is view
    operate(table[key], other)
    assert_holds(bits, table)


@pytest.mark.filterwarnings("error")
def test_adding_to_one_bit_replaces_it_as_it_does_a_scalar(secret, vm):
    def count(bits, one):
        first = total = bits[0]
        total += bits[1]
        total += one
        return first, total

    plain = np.array([False, True]), np.uint8(1)
    with vm:
        found = count(*map(secret.encrypt, plain))
    for ours, expected in zip(found, count(*plain), strict=True):
        assert_holds(ours, np.asarray(expected))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "floordiv", "mod", "lshift", "rshift"])
def test_a_result_that_bits_cannot_hold_is_not_dropped_quietly(name, secret, vm):
    plain, numbers = np.array([True, False]), np.uint8([1, 2])
    bits = secret.encrypt(plain)
    with vm, pytest.warns(RuntimeWarning, match=r"unchanged.* uint8 of shape \(2,\)"):
        result = getattr(operator, f"i{name}")(bits, secret.encrypt(numbers))
    assert_holds(result, getattr(operator, name)(plain, numbers))
    assert_holds(bits, plain)
    with vm, pytest.warns(RuntimeWarning, match=r"bool of shape \(2, 2\)"):
        bits += bits[:, None]
    assert_holds(bits, plain + plain[:, None])


def test_results_never_share_memory_with_operands(secret, vm):
    bits = secret.encrypt([True, True])
    for result in vm.copy(bits), vm.and_(bits, True):
        result[:] = vm.constant(False)
    assert secret.decrypt(bits).all()


def test_bits_from_inference_mode_can_be_written_later(secret, vm):
    with torch.inference_mode():
        made = [secret.encrypt([True]), vm.constant([True]), secret.encrypt([True]).copy()]
    for bits in made:
        bits[0] = secret.encrypt(False)
        assert not secret.decrypt(bits)


def test_ctrl_c_never_leaves_half_an_assignment(secret, monkeypatch):
    bits, put, calls = secret.encrypt(np.zeros(40_000, bool)), lwe_list.put, itertools.count()

    def interrupted(*arguments):
        if next(calls) == 1:
            raise KeyboardInterrupt
        put(*arguments)

    monkeypatch.setattr(lwe_list, "put", interrupted)
    with pytest.raises(KeyboardInterrupt):
        bits[...] = secret.encrypt(True)
    assert secret.decrypt(bits).all()


def test_a_forked_child_can_do_all_that_its_parent_did():
    program = """
import io, multiprocessing, numpy as np, torch
from inspan import fhe
from inspan.compat import nufhe
torch.set_num_threads(2)
secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
bits = secret.encrypt(np.ones((20_000, 2), bool))
def work(column):
    bits[:, column].save(io.BytesIO())
    bits[::2] = fhe.stack([bits[::-2, 0], bits[::2, 1]], 1)
    nufhe.empty_ciphertext(None, nufhe.NuFHEParameters(), 500)
    vm = fhe.Evaluator(cloud, "cpu")
    return bool(secret.decrypt(vm.and_(vm.copy(bits[::-1])[:9], bits[0])).all())
assert work(0) and torch.ones(1 << 20).sum()
with multiprocessing.get_context("fork").Pool(1) as children:
    assert children.apply_async(work, [1]).get(60)
"""
    environment = os.environ | {"INSPAN_DEVICES": "cpu"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_misuse(secret):
    bits = secret.encrypt([True, False])
    for misuse, error, reason in [
        (lambda: bool(bits[0]), TypeError, r"no truth value.*fhe\.where"),
        (lambda: np.array([bits, bits]), TypeError, r"fhe\.concatenate"),
        (lambda: bits[bits], TypeError, "as an index"),
        (lambda: bits[2], IndexError, "out of bounds"),
        (lambda: list(bits[0]), TypeError, "unsized"),
        (lambda: bits.__setitem__(..., secret.encrypt([True] * 3)), ValueError, r"\(3,\).*\(2,\)"),
        (lambda: fhe.stack([]), ValueError, "at least one array of encrypted"),
        (lambda: fhe.concatenate([bits, [True]]), TypeError, "Encrypt plain values first"),
        (lambda: bits.__setitem__(0, False), TypeError, "Encrypt plain values first"),
        (lambda: np.nonzero(bits), TypeError, "does not take encrypted bits"),
        (lambda: fhe.EncryptedBits([True], (1,)), TypeError, "come from"),
    ]:
        with pytest.raises(error, match=reason):
            misuse()
    assert secret.decrypt(bits).tolist() == [True, False]


def test_only_indices_in_order_are_taken_for_a_run():
    for length in range(5):
        for numbers in itertools.product(range(4), repeat=length):
            assert np.arange(4)[lwe_list._simplest(np.array(numbers, int))].tolist() == [*numbers]
    assert lwe_list._simplest(np.arange(2, 7)) == slice(2, 7)
