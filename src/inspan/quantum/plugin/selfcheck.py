"""A circuit whose values and gradients are known in closed form, for `inspan doctor`."""

from typing import Any

import numpy as np
import pennylane as qml
import torch

from inspan.core.team import Team
from inspan.quantum.plugin.device import QubitDevice

# Several tiles wide, and with a batch so large that every member gets some.
_WIRES = 16
_BATCH_PER_MEMBER = 48


def largest_error(team: Team) -> float:
    """Wire w of cos(a/2) |0…0> + sin(a/2) |1…1>, tilted by b, has <Z> = cos a cos b."""

    @qml.qnode(QubitDevice(_WIRES, devices=team, c_dtype=np.complex64), diff_method="adjoint")
    def circuit(a: torch.Tensor, b: torch.Tensor) -> Any:
        qml.RY(a, 0)
        for wire in range(1, _WIRES):
            qml.CNOT([wire - 1, wire])
        for wire in range(1, _WIRES):
            qml.IsingZZ(0.3, [0, wire])  # only a global phase on this state
        for wire in range(_WIRES):
            qml.RY(b[wire], wire)
        return qml.expval(qml.sum(*map(qml.Z, range(_WIRES))))

    a = torch.linspace(0.1, 3, _BATCH_PER_MEMBER * team.size, requires_grad=True)
    b = torch.linspace(-1, 2, _WIRES, requires_grad=True)
    answers = []
    for values in (circuit(a, b), a.cos() * b.cos().sum()):
        gradients = torch.autograd.grad(values.sum(), (a, b))
        answers.append(torch.cat([values.detach(), gradients[0], gradients[1] / len(a)]))
    return float((answers[0] - answers[1]).abs().max())
