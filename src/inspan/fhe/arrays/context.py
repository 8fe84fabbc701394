"""The evaluator that operators use, which is that of the innermost `with evaluator:` block.

Under `jit`, the trace takes its place.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from inspan.fhe.arrays.base import EncryptedArray
from inspan.fhe.arrays.storage import active
from inspan.fhe.circuits.compiler import CircuitGenerator
from inspan.fhe.circuits.operands import Operand
from inspan.fhe.scheme.lwe_list import LweList


class EvaluatorLike(Protocol):
    """What arrays need of `Evaluator`, which imports them and so cannot be imported here."""

    def _apply(self, gate: str, *operands: Any) -> EncryptedArray:
        """Computes one of `gates.GATES` on every element."""

    def _compute(
        self,
        generator: CircuitGenerator,
        operands: Sequence[Operand],
        widths: Sequence[int],
        what: str,
    ) -> tuple[list[LweList], tuple[int, ...]]:
        """Runs a circuit. Returns the ciphertexts of each output, and the shape of the batch."""


# The evaluators of the enclosing blocks in this thread or task, with the innermost last.
evaluators: ContextVar[tuple[EvaluatorLike, ...]] = ContextVar("evaluators", default=())


def current_evaluator(operation: str) -> EvaluatorLike:
    trace: EvaluatorLike | None = active.trace
    if trace is not None:
        return trace
    if not evaluators.get():
        raise RuntimeError(
            f"{operation} on encrypted values needs an evaluator. Use it inside "
            "`with fhe.Evaluator(cloud_key):`, in this same thread."
        )
    return evaluators.get()[-1]
