"""What cannot fit is refused before anything is expanded, and always with Inspan's error."""

import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from inspan import OutOfMemoryError, fhe
from inspan.compat import nufhe
from inspan.core import memory
from inspan.core.memory import Memory
from inspan.fhe.scheme import capacity
from tests.fhe.circuits.netlists import adder
from tests.fhe.pairs import pair

MANY = 1 << 23
ONES, PICKS = np.broadcast_to(np.uint8(1), MANY), np.broadcast_to(0, MANY)
PUBLIC = pair()[0].public_key()
ADDER = fhe.Circuit.load(adder(8).encode())

# Each takes the evaluator, 4,096 encrypted bits and as many encrypted bytes.
TOO_LARGE = {
    "plain operand": lambda vm, bits, x: x[0] + ONES,
    "reflected": lambda vm, bits, x: ONES - x[0],
    "comparison": lambda vm, bits, x: x[0] < ONES,
    "divmod": lambda vm, bits, x: divmod(x[0], ONES),
    "bits as numbers": lambda vm, bits, x: bits[0] * ONES,
    "broadcast": lambda vm, bits, x: x[:, None] & x,
    "where": lambda vm, bits, x: fhe.where(ONES, x[0], 0),
    "where, on integers": lambda vm, bits, x: fhe.where(x[:, None], x, 0),
    "minimum": lambda vm, bits, x: fhe.minimum(x[0], ONES),
    "gate": lambda vm, bits, x: vm.xor(bits[0], ONES),
    "constant": lambda vm, bits, x: vm.constant(np.broadcast_to(True, MANY)),
    "circuit": lambda vm, bits, x: vm.run(ADDER, x[0], ONES),
    "plain circuit": lambda vm, bits, x: ADDER.evaluate(ONES, ONES[:3, None]),
    "index": lambda vm, bits, x: x[PICKS],
    "index of rows": lambda vm, bits, x: bits[None][[0] * 4096],
    "two indices": lambda vm, bits, x: bits[None][PICKS[:4096, None], PICKS[:4096]],
    "join": lambda vm, bits, x: fhe.concatenate([bits] * 500 + [x]),
    "stack": lambda vm, bits, x: fhe.stack([x] * 500),
    "public key": lambda vm, bits, x: PUBLIC.encrypt(ONES),
    "unpack": lambda vm, bits, x: vm.unpack(fhe.Packed(vm._identity, None, (MANY,), x.dtype)),
    "nufhe": lambda vm, bits, x: nufhe.encrypt(None, None, nufhe.NuFHESecretKey(pair()[0]), ONES),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_refusal_comes_before_any_expansion(name, secret, vm, monkeypatch):
    bits, x = secret.encrypt(np.ones(4096, bool)), secret.encrypt(ONES[:4096])
    monkeypatch.setattr(memory, "memory_of", lambda _: Memory(100 << 20, 100 << 20))
    monkeypatch.setattr(capacity, "gpus", list)
    tracemalloc.start()
    try:
        with vm, pytest.raises(OutOfMemoryError, match="host, which has 100 MiB"):
            TOO_LARGE[name](vm, bits, x)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_wrong_shape_is_refused_before_any_gate(secret):
    bits, x = secret.encrypt([True] * 2), secret.encrypt(np.uint8([1, 2]))
    # No evaluator is entered, so to reach a gate would be another error.
    with pytest.raises(ValueError, match=r"\^= has the shape \(2, 2\), not \(2,\)"):
        bits ^= bits[:, None]
    with pytest.raises(ValueError, match=r"\+= has the shape \(2, 2\), not \(2,\)"):
        x += x[:, None]
    with pytest.raises(ValueError, match="where do not broadcast"):
        fhe.where(x, [1, 2, 3], 0)


@pytest.mark.skipif(sys.platform != "linux", reason="others do not enforce RLIMIT_AS")
@pytest.mark.slow
def test_under_a_limit_on_address_space():
    # Else glibc would serve large blocks from the space that it has reserved for threads.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "MALLOC_ARENA_MAX": "1"}
    command = [sys.executable, "-m", "tests.fhe.starved"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment)
    checked, unchecked, afterwards = json.loads(printed)
    assert checked == dict.fromkeys([*unchecked, "keygen"], "refused")
    assert unchecked == dict.fromkeys(unchecked, "refused")
    assert afterwards == [2, 2]
