"""Every back end gives the very words that exact integer arithmetic does."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from inspan import fhe
from inspan.fhe.backends import select_backend
from inspan.fhe.backends.cpu import split_batch
from inspan.fhe.backends.reference import ReferenceBackend
from inspan.fhe.scheme import evaluation_keys
from tests.fhe import oracle
from tests.fhe.backends.exercise import by_each_shape
from tests.fhe.pairs import BACKENDS, SECURE, TUNED, pair, shortened

STEPS = 7


def backend_of(cloud, devices, backend=None):
    device = torch.device(devices)
    return cloud._backend(select_backend(device, backend), device)


def random_ciphertexts(cloud, terms, count):
    shape, generator = (
        (terms, count, cloud.parameters.lwe_size),
        torch.Generator().manual_seed(0),
    )
    return torch.randint(-(1 << 31), 1 << 31, shape, dtype=torch.int32, generator=generator)


@pytest.mark.parametrize("parameters", SECURE)
class TestBothSets:
    @pytest.mark.parametrize("terms", [1, 2])
    @pytest.mark.parametrize("where", BACKENDS)
    def test_against_integers(self, where, terms, parameters, monkeypatch):
        cloud = shortened(parameters, STEPS)[1]
        ciphertexts = random_ciphertexts(cloud, terms, 4)
        half_step = (1 << 30) // parameters.polynomial_size
        edges = [0, -1, (1 << 31) - 1, -(1 << 31), half_step, half_step - 1, -half_step, 1 << 30]
        ciphertexts[0, :2] = torch.tensor([edges, edges[::-1]])
        both = cloud._evaluation_keys.bootstrap_key(), cloud._evaluation_keys.key_switch_key()
        keys = [key.long().numpy() for key in both]
        expected = [
            oracle.bootstrap(keys, gate) for gate in ciphertexts.long().numpy().swapaxes(0, 1)
        ]
        for singles in 0, 8:  # the CPU has a kernel for groups, and one for a few ciphertexts
            monkeypatch.setattr("inspan.fhe.backends.cpu._MAX_SINGLES", singles)
            found = backend_of(cloud, **where).bootstrap(ciphertexts.to(where["devices"]))
            assert_array_equal(found.cpu(), expected)

    @pytest.mark.parametrize("device", TUNED)
    @pytest.mark.slow
    def test_whole_rotations_against_the_reference(self, device, parameters):
        cloud = pair(parameters)[1]
        ciphertexts = random_ciphertexts(cloud, 1, 11).to(device)
        expected = backend_of(cloud, device, "reference").bootstrap(ciphertexts)
        assert torch.equal(backend_of(cloud, device).bootstrap(ciphertexts), expected)

    @pytest.mark.parametrize("device", TUNED)
    @pytest.mark.parametrize("terms", [1, 2])
    @pytest.mark.slow
    def test_ragged_batches(self, device, terms, parameters):
        cloud = shortened(parameters, STEPS)[1]
        backend = backend_of(cloud, device)
        counts = [1, 3, 7, 9, 13, 19, 33, 67, 139, 271, 531, 2 * backend.wave() + 5]
        ciphertexts = random_ciphertexts(cloud, terms, max(counts)).to(device)
        expected = backend_of(cloud, device, "reference").bootstrap(ciphertexts)
        for count in counts:
            assert torch.equal(
                backend.bootstrap(ciphertexts[:, :count].contiguous()), expected[:count]
            )

    @pytest.mark.gpu
    def test_every_shape_of_the_gpu(self, parameters):
        cloud = pair(parameters)[1]
        ciphertexts = random_ciphertexts(cloud, 1, 301).cuda()
        expected = backend_of(cloud, "cuda:0", "reference").bootstrap(ciphertexts)
        for shape, found in by_each_shape(cloud, ciphertexts):
            assert torch.equal(found, expected), shape


@pytest.mark.slow
def test_a_whole_default_rotation_of_the_reference_against_integers():
    cloud = pair(fhe.DEFAULT)[1]
    ciphertexts = random_ciphertexts(cloud, 1, 1)
    expected = oracle.bootstrap(oracle.cloud_keys(cloud), ciphertexts[0].long().numpy())
    assert_array_equal(backend_of(cloud, "cpu", "reference").bootstrap(ciphertexts)[0], expected)


@given(st.integers(1, 2000), st.sampled_from([1, 2]), st.integers(1, 40))
def test_the_cpu_cuts_a_batch_into_chunks_that_cover_it(gates, terms, cores):
    chunks = [range(gates)[chunk] for chunk in split_batch(gates, terms, cores)]
    assert [gate for chunk in chunks for gate in chunk] == list(range(gates))
    assert all(0 < len(chunk) * terms <= 32 for chunk in chunks)


@pytest.mark.parametrize(
    ("gates", "sizes"), [(2, [1, 1]), (7, [4, 3]), (11, [8, 3]), (19, [8, 8, 2, 1])]
)
def test_two_cores_share_what_fills_no_wave(gates, sizes):
    assert [chunk.stop - chunk.start for chunk in split_batch(gates, 1, 2)] == sizes


def test_mps_is_refused_with_the_reason():
    keys = evaluation_keys.EvaluationKeys(fhe.DEFAULT, b"", None, None)
    with pytest.raises(RuntimeError, match="float64"):
        ReferenceBackend(keys, torch.device("mps"))


@pytest.mark.slow
def test_the_cpu_kernels_without_wide_vectors_and_with_bounds_checks(tmp_path):
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": tmp_path}
    command = [sys.executable, "-m", "pytest", __file__, "-k", "against_integers and cpu"]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert (done.returncode, "4 passed" in done.stdout) == (0, True), done.stdout
