"""Run by test_memory.py: makes each call with too little address space, and prints its error."""

import io
import json
import re
import resource
import tempfile
from pathlib import Path

import numpy as np
import psutil
from typer.testing import CliRunner

from inspan import OutOfMemoryError, fhe
from inspan.cli import app
from inspan.compat import nufhe
from inspan.compat.nufhe.operators_integer import bitarray_to_uintarray, uintarray_to_bitarray
from inspan.core import memory
from inspan.core.memory import Memory
from tests.fhe import oracle
from tests.fhe.circuits.netlists import adder
from tests.fhe.pairs import pair

SPARE_BYTES = 24 << 20


def outcome_of(call):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES, limits[1]))
    try:
        return f"returned {call()!r}"
    except OutOfMemoryError:
        return "refused"
    except Exception as error:
        return repr(error)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def main(folder):
    (secret, cloud), context = pair(), nufhe.Context()
    vm, circuit = fhe.Evaluator(cloud, "cpu"), fhe.Circuit.load(adder(8).encode())
    # Each result takes hundreds of MiB, which the allocator cannot find among its freed blocks.
    many, plain = np.ones(1 << 25, bool), np.ones(1 << 22, np.uint8)
    long, bits = secret.encrypt(many[: 1 << 22]), secret.encrypt(many[:6000])
    words, picks = secret.encrypt(plain[: 1 << 19]), np.zeros(6000, int)
    (wide_key, wide_cloud), text = pair(fhe.DEFAULT), b"10 " * (1 << 23)
    small_file = oracle.dumps(wide_key.encrypt(many[:100_000]))
    (folder / "bits").write_bytes(small_file)
    wide_key.save(folder / "secret")
    with_key = "--secret", folder / "secret"

    def command(*words, stdin=None):
        result = CliRunner().invoke(app, ["fhe", *map(str, words)], stdin, catch_exceptions=False)
        if result.exit_code == 1 and re.match("error: .*(memory|on the host)", result.stderr):
            raise OutOfMemoryError
        return result.output

    calls = {
        "encrypt": lambda: secret.encrypt(many),
        "encrypt a list": lambda: secret.encrypt(range(1 << 25)),
        "load": lambda: fhe.load(small_file),
        "save": lambda: long[::-1].save(io.BytesIO()),
        "decrypt": lambda: secret.decrypt(words),
        "gate": lambda: vm.nand(bits, bits[:, None]),
        "free gate": lambda: vm.and_(bits[0], many),
        "constant": lambda: vm.constant(many),
        "operator": lambda: words[0] + plain,
        "in place": lambda: words.__iadd__(words),
        "where": lambda: fhe.where(bits, bits[:, None], False),
        "sum": lambda: long[:, None].sum(1),
        "cast": lambda: long.astype(np.uint8),
        "copy": long.copy,
        "index": lambda: bits[None][picks],
        "assign": lambda: long.__setitem__(..., long[::-1]),
        "reshape": lambda: long.reshape(2, -1).T.reshape(-1),
        "join": lambda: fhe.concatenate([long] * 8),
        "roll": lambda: fhe.roll(long, 1),
        "run": lambda: vm.run(circuit, words[0], plain),
        "evaluate": lambda: circuit.evaluate(plain[:6000], plain[:6000, None]),
        "nufhe.encrypt": lambda: context.encrypt(nufhe.NuFHESecretKey(secret), many),
        "nufhe.empty": lambda: nufhe.empty_ciphertext(None, nufhe.NuFHEParameters(), 100_000),
        "nufhe.gauss": lambda: nufhe.SecureRNG().gauss(1 << 25, 1),
        "nufhe.to_bits": lambda: uintarray_to_bitarray(plain),
        "nufhe.from_bits": lambda: bitarray_to_uintarray(many.reshape(-1, 8)),
        "cloud key": lambda: fhe.Evaluator(wide_cloud, "cpu").nand(*wide_key.encrypt(many[:2])),
        "fhe decrypt": lambda: command("decrypt", folder / "bits", *with_key),
        "fhe encrypt": lambda: command(
            "encrypt", "--bits=8", "-o", folder / "out", *with_key, stdin=text
        ),
    }
    with vm:
        words[0] + words[1]  # this loads the kernels, and starts the threads
        command("inspect", folder / "secret")
        checked = {name: outcome_of(call) for name, call in calls.items()}
        checked["keygen"] = outcome_of(fhe.keygen)
        # Others may take the memory between a check and an allocation.
        memory.memory_of = lambda device: Memory(1 << 50, 1 << 50)
        unchecked = {name: outcome_of(call) for name, call in calls.items()}
        afterwards = secret.decrypt(words[:2] + words[-2:]).tolist()
    print(json.dumps([checked, unchecked, afterwards]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
