"""JAX on a GPU, in a process of its own, since its threads would break other tests' captures."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pennylane as qml
import pytest
import torch

from tests.quantum.circuits import random_angles
from tests.quantum.oracle import assert_close

NO_GPU = 77
MEASUREMENTS = [
    lambda: [qml.expval(qml.Z(0) @ qml.X(1))],
    lambda: [qml.expval(qml.Z(0)), qml.probs(1), qml.state()],
]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
@pytest.mark.parametrize("x64", ["1", "0"])
def test_compiled_programs_hand_over_their_buffers(x64):
    environment = os.environ | {"JAX_ENABLE_X64": x64}
    command = [sys.executable, "-m", "tests.quantum.plugin.gradients.test_jax_gpu"]
    root = Path(__file__).parents[4]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    if done.returncode == NO_GPU:
        pytest.skip("needs JAX with CUDA")
    assert done.returncode == 0, done.stderr[-4000:]


def loss_on(device, measure):
    @qml.qnode(device)
    def circuit(weights):
        qml.StronglyEntanglingLayers(weights, range(3))
        return measure()

    return lambda weights: sum((((0.6 + 0.8j) * r).real ** 2).sum() for r in circuit(weights))


def main():
    import jax
    import jax._src.core

    jax.core.is_concrete = jax._src.core.is_concrete  # PennyLane calls it, and JAX 0.11 dropped it.
    if jax.default_backend() != "gpu":
        sys.exit(NO_GPU)
    tolerance = 1e-10 if jax.config.jax_enable_x64 else 1e-5
    for measure in MEASUREMENTS:
        oracle = loss_on(qml.device("default.qubit"), measure)
        for place in ("cuda:0", "cpu"):
            loss = loss_on(qml.device("inspan.qubit", devices=place), measure)
            step, value = jax.jit(jax.value_and_grad(loss)), jax.jit(loss)
            many = random_angles((4, 2, 3, 3))
            assert ("buffer" in step.lower(many[0]).as_text()) == (place != "cpu")
            found = [(value(weights), *step(weights)) for weights in many]  # without waiting
            for weights, (alone, result, gradient) in zip(many, found, strict=True):
                expected = oracle(tensor := torch.tensor(weights, requires_grad=True))
                assert_close(np.array([alone, result]), [expected.item()] * 2, tolerance)
                assert_close(gradient, torch.autograd.grad(expected, tensor)[0], tolerance)
            expected = torch.autograd.functional.hessian(oracle, torch.tensor(many[0]))
            assert_close(jax.jit(jax.hessian(loss))(many[0]), expected, 10 * tolerance)


if __name__ == "__main__":
    main()
