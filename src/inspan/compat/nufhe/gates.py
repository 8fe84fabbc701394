"""nuFHE's gates, as functions that write to `result`, and as methods of a virtual machine."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import ArrayLike

from inspan import fhe
from inspan.compat.nufhe import ciphertexts
from inspan.compat.nufhe.ciphertexts import (
    LweSampleArray,
    Operand,
    check_fit,
    deliver,
    native_operand,
)
from inspan.compat.nufhe.keys import NuFHECloudKey, evaluator_for
from inspan.compat.nufhe.parameters import PerformanceParameters
from inspan.compat.nufhe.wrapping import unwrap
from inspan.core.out_of_memory import reports_out_of_memory
from inspan.fhe.arrays.bits_and_integers import shape_of
from inspan.fhe.loading import Origin
from inspan.fhe.scheme.plaintext import as_array, common_shape

_Gate = Callable[..., fhe.EncryptedBits]

_METHOD_DOC = """{}

Args:
    *operands: {}, as ciphertexts or plain bits. They broadcast.
    dest: The ciphertext to write to and return, in place of a new one.
"""
_FUNCTION_DOC = """{}

Args:
    thr: A context's `thread`, which names the devices.
    cloud_key: The cloud key of the operands.
    result: The ciphertext to write to.
    *operands: {}, as ciphertexts or plain bits. They broadcast.
    perf_params: Accepted as in nuFHE, and not used.
"""


class VirtualMachine:
    """Has a method for each gate, which returns its `dest` or else a new ciphertext."""

    def __init__(self, thread: object, cloud_key: NuFHECloudKey) -> None:
        unwrap(cloud_key, NuFHECloudKey)
        self.thread = thread
        self.cloud_key = cloud_key
        self.params = cloud_key.params

    def empty_ciphertext(self, shape: int | Sequence[int]) -> LweSampleArray:
        """Returns an array of this `shape` for gates to write to. It starts out false."""
        return ciphertexts.empty_ciphertext(self.thread, self.params, shape)

    def load_ciphertext(self, file: Origin) -> LweSampleArray:
        """Reads a ciphertext from `file`: a path, bytes or an open binary file."""
        return LweSampleArray.load(file)


def _define(name: str, gate: _Gate, arity: int) -> Callable[..., None]:
    """Adds a gate to `VirtualMachine` as a method, and returns it as a function."""

    @reports_out_of_memory
    def run(
        thr: object, key: NuFHECloudKey, operands: Sequence[Operand], dest: LweSampleArray | None
    ) -> LweSampleArray:
        if len(operands) != arity:
            raise TypeError(f"{name} takes {arity} operands, but got {len(operands)}.")
        natives = list(map(native_operand, operands))
        if dest is not None:
            check_fit(common_shape(list(map(shape_of, natives)), name), dest)
        return deliver(gate(evaluator_for(thr, key), *natives), dest)

    def method(
        self: VirtualMachine, *operands: Any, dest: LweSampleArray | None = None
    ) -> LweSampleArray:
        if dest is None and len(operands) == arity + 1:
            operands, dest = operands[:-1], operands[-1]
        return run(self.thread, self.cloud_key, operands, dest)

    def function(
        thr: object,
        cloud_key: NuFHECloudKey,
        result: LweSampleArray,
        *operands: Any,
        perf_params: object = None,
    ) -> None:
        unwrap(result, LweSampleArray)
        if len(operands) == arity + 1 and isinstance(operands[-1], PerformanceParameters | None):
            operands = operands[:-1]
        run(thr, cloud_key, operands, result)

    for each in (method, function):
        each.__name__ = each.__qualname__ = name
    summary = gate.__doc__ or ""
    names = ", ".join(f"`{each}`" for each in "abc"[:arity])
    method.__doc__ = _METHOD_DOC.format(summary, names)
    function.__doc__ = _FUNCTION_DOC.format(summary.replace("Returns", "Computes"), names)
    setattr(VirtualMachine, name, method)
    return function


def _constant(evaluator: fhe.Evaluator, a: ArrayLike) -> fhe.EncryptedBits:
    """Returns the bits `a`, which must be plain, as ciphertexts that anyone can read."""
    return evaluator.copy(as_array(a))


gate_constant = _define("gate_constant", _constant, 1)
gate_copy = _define("gate_copy", fhe.Evaluator.copy, 1)
gate_not = _define("gate_not", fhe.Evaluator.not_, 1)
gate_and = _define("gate_and", fhe.Evaluator.and_, 2)
gate_nand = _define("gate_nand", fhe.Evaluator.nand, 2)
gate_or = _define("gate_or", fhe.Evaluator.or_, 2)
gate_nor = _define("gate_nor", fhe.Evaluator.nor, 2)
gate_xor = _define("gate_xor", fhe.Evaluator.xor, 2)
gate_xnor = _define("gate_xnor", fhe.Evaluator.xnor, 2)
gate_andny = _define("gate_andny", fhe.Evaluator.andny, 2)
gate_andyn = _define("gate_andyn", fhe.Evaluator.andyn, 2)
gate_orny = _define("gate_orny", fhe.Evaluator.orny, 2)
gate_oryn = _define("gate_oryn", fhe.Evaluator.oryn, 2)
gate_mux = _define("gate_mux", fhe.Evaluator.mux, 3)
