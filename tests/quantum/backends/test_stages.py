"""Each form of stage that the kernels have, in each layout of a GPU's tiles."""

from itertools import combinations

import numpy as np
import pennylane as qml
import pytest
import torch

from inspan.quantum.backends.cuda import layouts
from inspan.quantum.backends.cuda.passes import pack_sweep
from inspan.quantum.backends.cuda.sources import TABLE_BYTES
from inspan.quantum.compiler.lowering import lower
from inspan.quantum.compiler.tables import PHASE, UNMEASURED, sweep_tables
from inspan.quantum.ir.circuit import Circuit, Gate
from tests.quantum.oracle import assert_matches_oracle


def entangle(width):
    for wire in range(width):
        qml.RY(0.3 + 0.2 * wire, wire)
    for wire in range(width):
        qml.CNOT([wire, (wire + 1) % width])


def layers_about_each_axis(angles, width):
    for gate, count in ((qml.RX, width), (qml.RY, width), (qml.RX, 1), (qml.RY, 2)):
        for wire in range(count):
            gate(angles[wire], wire)
        qml.CZ([0, 1])
        qml.CNOT([1, 0])
    for count in (width, 3, 2, 1):
        for wire in range(count):
            qml.Rot(*angles[wire : wire + 3], wire)
        for wire in range(width - 1):
            qml.CNOT([wire + 1, wire])


def half_turns(angles, width):
    """Their matrices have zeros on the diagonal, which elimination must pivot around."""
    for gate in (qml.RX, qml.RY):
        for wire in range(width):
            gate(np.pi * (wire % 4) + (angles[wire] - angles[wire].item()), wire)
        entangle(width)


def dense_phases(angles, width):
    """They have every pattern, and more terms than one table holds."""
    for step in range(3):
        for at, wires in enumerate(list(combinations(range(width), 3))[-220:]):
            qml.MultiRZ(angles[at % len(angles)], wires)
        qml.RX(angles[step], width - 1)


def long_chain(angles, width):
    """Its blocks do not commute, so one pass has more stages than one table holds."""
    for step in range(60):
        qml.U3(*angles[step % 7 : step % 7 + 3], step % 2)
        qml.CNOT([step % 2, 1 - step % 2])


@pytest.mark.parametrize("gates", [layers_about_each_axis, half_turns, dense_phases, long_chain])
@pytest.mark.parametrize(
    ("device", "width", "fills"),
    [
        ("cpu", 7, False),
        pytest.param("cpu", 13, False, marks=pytest.mark.slow),
        *(
            pytest.param("cuda:0", width, fills, marks=pytest.mark.gpu)
            for width, fills in [(7, False), (9, True), (13, False), (13, True)]
        ),
    ],
)
@pytest.mark.parametrize(("c_dtype", "tolerance"), [(np.complex128, 1e-10), (np.complex64, 2e-4)])
def test_stages_match_the_oracle(gates, device, width, fills, c_dtype, tolerance, monkeypatch):
    if fills:
        monkeypatch.setattr(layouts, "FILLING_AMPLITUDES", 1)

    def circuit(angles):
        entangle(width)
        gates(angles, width)
        words = [qml.X(w) @ qml.Z((w + 1) % width) + 0.5 * qml.Y(w) for w in range(width)]
        return qml.expval(qml.sum(*words)), qml.expval(qml.Z(0))

    angles = np.random.default_rng(width).uniform(-7, 7, width + 3)
    assert_matches_oracle(circuit, angles, devices=device, c_dtype=c_dtype, tolerance=tolerance)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_passes_split_until_their_tables_fit(dtype):
    gates = []
    for step in range(40):
        gates += [Gate("Rot", (step % 2,), (0, 0, 0), trainable=step % 3 > 0)]
        gates += [Gate("PauliX", (1 - step % 2,), controls=((step % 2, 1),))]
        triples = combinations(range(10), 3) if step % 8 == 0 else ()
        gates += [Gate("MultiRZ", wires, (0,), trainable=True) for wires in triples]
    (sweep,) = lower(Circuit(10, 1, tuple(gates))).steps
    shape = layouts.layout_of(10, 1 << 20, dtype.itemsize, 2, 64 << 10).shape(len)
    tables = sweep_tables(sweep, shape)
    passes, stages, terms = pack_sweep(tables, shape)

    assert len(passes) > len(tables.passes)
    assert [0, *passes["end"]] == [*passes["first"], len(stages)]
    blocks = {block.parameter: block for block in sweep.blocks}
    orders = np.split(tables.overlap_order, passes["overlaps"].cumsum())
    for tile, order in zip(passes, orders, strict=False):
        assert tile["terms_at"] + terms.itemsize * tile["terms"] <= TABLE_BYTES
        for stage in stages[tile["first"] : tile["end"]]:
            for axis in range(1 if stage["kind"] == PHASE else stage["last"] + 1):
                block, at = blocks.pop(stage["parameters"][axis]), stage["overlaps"][axis]
                assert order[at] == block.overlap if block.trainable else at == UNMEASURED
    assert not blocks
