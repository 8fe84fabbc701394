"""The evaluator that operators use: that of the innermost `with` block."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from inspan.fhe.circuits.compiler import Design
from inspan.fhe.circuits.operands import Operand
from inspan.fhe.scheme.lwe_list import Rows

if TYPE_CHECKING:
    from inspan.fhe.arrays.bits import EncryptedBits


class Machine(Protocol):
    def _apply(self, gate: str, *operands: Any) -> "EncryptedBits": ...

    def _compute(
        self, design: Design, operands: Sequence[Operand], widths: Sequence[int], what: str
    ) -> tuple[list[Rows], tuple[int, ...]]:
        """The rows of each output, and the shape of the batch."""


# Those of the enclosing blocks in this thread or task, the innermost last.
evaluators: ContextVar[tuple[Machine, ...]] = ContextVar("evaluators", default=())


def current_evaluator(operation: str) -> Machine:
    if not evaluators.get():
        raise RuntimeError(
            f"{operation} on encrypted values needs an evaluator. Use it inside "
            "`with fhe.Evaluator(cloud_key):`, in this same thread."
        )
    return evaluators.get()[-1]
