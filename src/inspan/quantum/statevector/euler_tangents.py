"""The tangent of a `Rot` as one tiny rotation after it, for the circuits of `forward_mode.py`.

A tiny rotation between each two Euler angles would keep them from fusing, and take twice the
blocks. The change of RZ(ω) RY(θ) RZ(φ) is a rotation by its angular velocity, which is nonlinear in
θ and ω. So the host computes that, and adds its own derivative to a gradient.
"""

import numpy as np

from inspan.quantum.ir.circuit import TANGENT, Circuit, Gate
from inspan.quantum.ir.interning import interned


def has_velocity(gate: Gate) -> bool:
    return gate.name == "Rot" and gate.trainable


@interned()
def euler_rows(circuit: Circuit) -> np.ndarray:
    """The rows of φ, θ and ω, as [gate, 3]."""
    return np.array([g.inputs for g in circuit.gates if has_velocity(g)], int).reshape(-1, 3)


def with_velocity(gate: Gate, ancilla: int, first_row: int) -> list[Gate]:
    rows = tuple(range(first_row, first_row + 3))
    tiny = gate._replace(name=TANGENT, wires=(*gate.wires, ancilla), inputs=rows, word="XYZ")
    return [tiny, gate] if gate.inverse else [gate, tiny]


def velocities(rows: np.ndarray, angles: np.ndarray, tangents: np.ndarray) -> np.ndarray:
    """[gate × axis, batch], from the angles and their tangents [angle, batch]."""
    (_, theta, omega), (of_phi, of_theta, of_omega) = angles[rows.T], tangents[rows.T]
    in_plane = np.exp(1j * omega) * (of_phi * np.sin(theta) + 1j * of_theta)
    axes = in_plane.real, in_plane.imag, of_omega + of_phi * np.cos(theta)
    return np.stack(axes, axis=1).reshape(-1, angles.shape[1])


def pull_back_velocities(rows: np.ndarray, angles: np.ndarray, gradient: np.ndarray) -> None:
    """Adds to the gradient of θ and ω. Both arrays hold the angles, tangents and velocities."""
    first, shape = len(angles) - rows.size, (len(rows), 3, angles.shape[1])
    (x, y, _), (by_x, by_y, by_z) = (
        a[first:].reshape(shape).swapaxes(0, 1) for a in (angles, gradient)
    )
    (_, theta, omega), of_phi = angles[rows.T], angles[first // 2 + rows[:, 0]]
    radial = by_x * np.cos(omega) + by_y * np.sin(omega)
    np.add.at(gradient, rows[:, 1], of_phi * (radial * np.cos(theta) - by_z * np.sin(theta)))
    np.add.at(gradient, rows[:, 2], x * by_y - y * by_x)
