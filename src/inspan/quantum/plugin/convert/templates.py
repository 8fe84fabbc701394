"""Templates that the device keeps whole.

Each just passes the entries of its one array to gates. Not decomposing it saves an operator and an
autograd node for every entry.
"""

from typing import Any

import pennylane as qml
from pennylane.operation import Operation, Operator
from pennylane.pauli import PauliWord


class PauliRotations(Operation):
    """Rotation k is about words[k % len(words)], by angles[k]. `order` lists those that act."""

    num_params = 1
    ndim_params = (1,)

    def __init__(
        self, angles: Any, wires: Any, words: tuple[PauliWord, ...], order: tuple[int, ...]
    ) -> None:
        super().__init__(angles, wires=wires)
        self.hyperparameters.update(words=words, order=order)

    @staticmethod
    def compute_decomposition(
        angles: Any, wires: Any, words: tuple[PauliWord, ...], order: tuple[int, ...]
    ) -> list[Operator]:
        rotations = {}
        for k in set(order):
            word = words[k % len(words)] or {wires[0]: "I"}
            rotations[k] = qml.PauliRot(angles[..., k], "".join(word.values()), [*word])
        return [rotations[k] for k in order]


# Each template, with the number of dimensions of its unbatched array.
_TEMPLATES: dict[type, int] = {
    PauliRotations: 1,
    qml.AllSinglesDoubles: 1,
    qml.AngleEmbedding: 1,
    qml.BasicEntanglerLayers: 2,
    qml.StronglyEntanglingLayers: 3,
    qml.kUpCCGSD: 2,
}
_PARTS = (qml.RX, qml.RY, qml.RZ, qml.CNOT, qml.CY, qml.CZ)


def dimensions_of(op: Operator) -> int | None:
    """The dimensions of its unbatched array, or None if it is not such a template."""
    if type(op) not in _TEMPLATES and type(op) is not qml.UCCSD:
        return None
    array = op.data[0]
    if not hasattr(array, "ndim") or array.dtype == object:
        return None
    if type(op) is qml.UCCSD:  # one layer or several, and never a batch
        return int(array.ndim)
    # Some templates accept a batch without declaring it, which only their decomposition reveals.
    extra = array.ndim - _TEMPLATES[type(op)]
    declared = extra == 0 or (extra == 1 and op.batch_size is not None)
    parts = [value for value in op.hyperparameters.values() if callable(value)]
    return _TEMPLATES[type(op)] if declared and all(part in _PARTS for part in parts) else None
