"""Times public-key encryption, packing and unpacking on one device: python -m benchmarks.packing"""

import io
import time
from functools import partial
from typing import Any

import numpy as np
import torch
from rich.console import Console

from benchmarks import report
from benchmarks.fhe import median_seconds
from inspan import Pool, fhe

VALUES = 10_000
UNPACKED_ON_A_CPU = 16  # each bit takes a bootstrap


def file_bytes(thing: fhe.PublicKey | fhe.Packed) -> int:
    thing.save(file := io.BytesIO())
    return file.tell()


def measure(parameters: fhe.Parameters, device: torch.device) -> dict[str, Any]:
    secret, cloud = fhe.keygen(parameters)
    public, vm = secret.public_key(), fhe.Evaluator(cloud, [device])
    plain = np.random.default_rng(0).integers(256, size=VALUES, dtype=np.uint8)
    few = plain[:UNPACKED_ON_A_CPU] if device.type == "cpu" else plain
    values, sent = (
        vm.copy(secret.encrypt(plain).to_bits()).to_integers(np.uint8),
        public.encrypt(few),
    )
    start = time.perf_counter()
    packed = vm.pack(values)
    first = time.perf_counter() - start
    for found, expected in (packed, plain), (public.encrypt(plain), plain), (vm.unpack(sent), few):
        if not np.array_equal(secret.decrypt(found).ravel(), expected):
            raise SystemExit(f"The {parameters.name} parameters gave a wrong value.")
    return {
        "parameters": parameters.name,
        "public_key_bytes": file_bytes(public),
        "packed_bytes": file_bytes(packed),
        "encrypt_seconds": median_seconds(partial(public.encrypt, plain)),
        "first_pack_seconds": first,
        "pack_seconds": median_seconds(partial(vm.pack, values)),
        "decrypt_seconds": median_seconds(partial(secret.decrypt, packed)),
        "unpacked_bits_a_second": 8 * len(few) / median_seconds(partial(vm.unpack, sent)),
    }


def main() -> None:
    console, device = Console(stderr=True), Pool().devices[0]
    with console.status(f"Timing on {device}"):
        sets = [measure(parameters, device) for parameters in (fhe.DEFAULT, fhe.LOW_FAILURE)]
    path = report.save(f"packing-{device.type}", device, {"sets": sets})
    console.print(f"Wrote {path} and {report.PAGE}.")


if __name__ == "__main__":
    main()
