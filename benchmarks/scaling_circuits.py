"""An encrypted circuit for several devices, in the form of `scaling_workloads.py`."""

from collections.abc import Callable
from itertools import count
from pathlib import Path

import numpy as np

from inspan import Team, fhe


def aes(path: Path, team: Team, blocks: int) -> Callable[[], np.ndarray]:
    """AES-128 on so many blocks, each with its own key. `path` is aes_128.txt of SCALE-MAMBA.

    The inputs are on the host, so every call pays for moving them.
    """
    (secret, cloud), circuit = fhe.keygen(), fhe.Circuit.load(path)
    plain = np.random.default_rng(0).random((2, blocks, 128)) < 0.5
    vm = fhe.Evaluator(fhe.share(cloud, team), team)
    keys, texts = fhe.share(secret.encrypt(plain), team)
    # A call is long, so the plan is compiled and the members are measured without one.
    circuit.cost()
    vm.nand(keys[0], texts[0])
    is_rank_0, calls = getattr(team, "rank", 0) == 0, count()

    def call() -> np.ndarray:
        (result,) = vm.run(circuit, keys, texts)
        if next(calls) or not is_rank_0:
            return np.zeros(result.shape)
        if not np.array_equal(found := secret.decrypt(result), *circuit.evaluate(*plain)):
            raise SystemExit(f"AES gave a wrong result in a batch of {blocks}.")
        return found.astype(float)

    return call
