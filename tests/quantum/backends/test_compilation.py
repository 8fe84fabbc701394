from pathlib import Path

import numpy as np
import pennylane as qml
import pytest
import torch
from numba.core import event

from inspan.core.cuda import launch
from inspan.core.cuda.nvrtc import ARCHITECTURES, compile_source
from inspan.quantum.backends.cuda import sources
from inspan.quantum.backends.cuda.layouts import FEW_AXES, MANY_AXES
from tests import sanitizer
from tests.quantum.circuits import random_angles, random_gates

FILES = sorted(path.name for path in Path(sources.__file__).parent.glob("*.cu"))
PASSES = {
    each.file: each for each in vars(sources).values() if isinstance(each, sources.PassKernel)
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize("name", FILES)
@pytest.mark.slow
def test_every_kernel_compiles(name, dtype, architecture):
    forms = [sources.source_of(name, dtype)]
    if name in PASSES:
        forms = [sources.pass_source(PASSES[name], dtype, axes) for axes in (FEW_AXES, MANY_AXES)]
    for source in forms:
        assert compile_source(source, architecture).startswith(b"\x7fELF")


def test_new_shapes_compile_nothing(backend, monkeypatch):
    def differentiate(width, samples):
        @qml.qnode(qml.device("inspan.qubit", **backend))
        def circuit(angles):
            qml.RX(np.ones(samples), 0)
            random_gates(angles, width, gates=3 * width, seed=width)
            return qml.expval(qml.X(0)), qml.expval(qml.Y(0))

        sum(circuit(torch.tensor(random_angles(30), requires_grad=True))).sum().backward()

    differentiate(3, 1)
    compiled = []
    monkeypatch.setattr(launch.compiler, "code", lambda *job: compiled.append(job))
    with event.install_recorder("numba:compile") as recorder:
        for width, samples in [(1, 2), (7, 1), (10, 9), (15, 2)]:
            differentiate(width, samples)
    assert compiled + recorder.buffer == []


@pytest.mark.gpu
@pytest.mark.parametrize("tool", sanitizer.TOOLS)
def test_the_sanitizer_finds_nothing(tool):
    sanitizer.assert_sanitary("tests.quantum.backends.exercise", tool)
