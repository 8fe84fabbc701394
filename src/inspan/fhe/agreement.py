"""Checking that the processes of a team make the same call.

Each computes a share of every batch from its own copy of the operands. If those copies differed,
the shares would join into a result that decrypts cleanly, and is wrong.
"""

import hashlib
import os
from collections.abc import Iterable

import numpy as np

from inspan.core.devices import HOST
from inspan.core.team import Team
from inspan.fhe.rows import Rows, pieces

# Plain values, or rows and their numbers.
Content = np.ndarray | tuple[Rows, np.ndarray]

_PROCESS = os.urandom(16).hex()


class Agreement:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._has_processes: bool | None = None if team.size > 1 else False

    def check(self, call: object, operands: Iterable[Content]) -> None:
        """`call` is all but the operands, by its `repr`."""
        if self._has_processes is None:
            self._has_processes = len(set(self._team.run(lambda _: (_PROCESS, os.getpid())))) > 1
        if not self._has_processes:
            return
        digest = _digest(call, operands)
        digests = self._team.run(lambda _: digest)
        if differing := [rank for rank, each in enumerate(digests) if each != digests[0]]:
            raise ValueError(
                f"Rank {differing[0]} has another key, operation or operands than rank 0. All "
                "ranks must load the same key and ciphertexts, and make the same calls. For data "
                "of its own, give each rank an evaluator on its own device."
            )


def _digest(call: object, operands: Iterable[Content]) -> str:
    digest = hashlib.sha256(repr(call).encode())
    for operand in operands:
        if isinstance(operand, np.ndarray):
            digest.update(repr(operand.shape).encode() + operand.tobytes())
            continue
        rows, numbers = operand
        digest.update(repr(numbers.shape).encode())
        flat = numbers.ravel()
        for piece in pieces(len(flat)):  # a body depends on its whole mask
            digest.update(rows.read(flat[piece], HOST).numpy()[:, -1].tobytes())
    return digest.hexdigest()
