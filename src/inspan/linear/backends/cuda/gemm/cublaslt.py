"""A small ctypes binding of the cuBLASLt that torch loads. Its matrices are column-major."""

import ctypes
import struct
import sys
import threading
import weakref
from ctypes import byref, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from enum import IntEnum, IntFlag
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inspan.core.cuda.driver import Context, torch_cuda_major
from inspan.core.errors import DeviceError
from inspan.core.out_of_memory import AllocationError
from inspan.linear.projection import ALIGNMENT

MAX_SIZE = (1 << 31) - 1

_MAX_WORKSPACE_BYTES = 32 << 20
_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14, torch.float8_e4m3fn: 28}
_COMPUTE_TYPES = {torch.float16: 64, torch.float32: 68}
_REDUCE_IN_COMPUTE_TYPE = 2
_SCALE_VECTORS = 3  # the mode with a scale for each row and each column of the result
_FIRST_VERSION_WITH_SCALE_VECTORS = 120900
_ALIGNMENT_PREFERENCES = (5, 6, 7, 8)  # of A, B, C and D
_HEURISTIC = struct.Struct("64sNif16x")  # the algorithm, its workspace, a status and its waves
_ALLOC_FAILED, _INVALID_VALUE, _ARCH_MISMATCH, _NOT_SUPPORTED = 3, 7, 8, 15
_SETTER = [c_void_p, c_int, c_void_p, c_size_t]
_SIGNATURES: dict[str, list[Any]] = {
    "Create": [c_void_p],
    "MatrixLayoutCreate": [c_void_p, c_int, c_uint64, c_uint64, c_int64],
    "MatmulDescCreate": [c_void_p, c_int, c_int],
    "MatmulPreferenceCreate": [c_void_p],
    "MatrixLayoutSetAttribute": _SETTER,
    "MatmulDescSetAttribute": _SETTER,
    "MatmulPreferenceSetAttribute": _SETTER,
    "MatrixLayoutDestroy": [c_void_p],
    "MatmulDescDestroy": [c_void_p],
    "MatmulPreferenceDestroy": [c_void_p],
    "MatmulAlgoGetHeuristic": [*[c_void_p] * 7, c_int, c_void_p, c_void_p],
    "Matmul": [*[c_void_p] * 14, c_size_t, c_void_p],
}


class EpilogueFlags(IntFlag):
    """The bits of `cublasLtEpilogue_t`."""

    NONE = 0
    BIAS = 4
    BIAS_GRADIENT = 16
    GELU = 32  # the tanh form
    DGELU = 64
    AUXILIARY = 128  # the pre-activation, which GELU writes and DGELU reads


class _Operation(IntEnum):
    TRANSPOSE_A = 3
    EPILOGUE = 7
    BIAS = 8
    BIAS_BATCH_STRIDE = 10
    AUXILIARY = 11
    AUXILIARY_PITCH = 12
    AUXILIARY_BATCH_STRIDE = 13
    A_SCALES = 17
    B_SCALES = 18
    A_SCALE_MODE = 31
    B_SCALE_MODE = 32


class _Layout(IntEnum):
    BATCH_COUNT = 5
    BATCH_STRIDE = 6


class _Preference(IntEnum):
    WORKSPACE_BYTES = 1
    REDUCTIONS = 3


class RefusedError(DeviceError):
    """cuBLASLt does not support this GEMM."""


class Matrix(NamedTuple):
    """A column-major layout. Each column must start at a multiple of `ALIGNMENT`."""

    dtype: torch.dtype
    rows: int
    columns: int
    pitch: int
    batch_stride: int


class Algorithm(NamedTuple):
    code: bytes
    workspace_bytes: int


class Matmul:
    """D = epilogue(op(A) B + C), as a strided batch of `count` GEMMs. C is optional.

    If it is `scaled`, A and B are `Quantized`.
    """

    def __init__(
        self,
        context: Context,
        matrices: tuple[Matrix, Matrix, Matrix],
        count: int,
        transpose_a: bool,
        accumulator: torch.dtype,
        epilogue: EpilogueFlags,
        bias_stride: int = 0,
        scaled: bool = False,
    ) -> None:
        self._context, self._scaled = context, scaled
        self._handle, self._matmul = _handle(context), _function("Matmul")
        self._layouts = [_layout(matrix, count) for matrix in matrices]
        self._operation = _Descriptor(
            "MatmulDesc", _COMPUTE_TYPES[accumulator], _TYPES[accumulator]
        )
        self._operation.set(_Operation.TRANSPOSE_A, c_int32(transpose_a))
        if epilogue:
            self._operation.set(_Operation.EPILOGUE, c_int32(epilogue))
        # A pointer that the epilogue does not use must stay null, since some kernels write to it.
        self._pointers: dict[_Operation, int] = {}
        if epilogue & (EpilogueFlags.BIAS | EpilogueFlags.BIAS_GRADIENT):
            self._pointers[_Operation.BIAS] = 0
            self._operation.set(_Operation.BIAS_BATCH_STRIDE, c_int64(bias_stride * (count > 1)))
        if epilogue & EpilogueFlags.AUXILIARY:
            self._pointers[_Operation.AUXILIARY] = 0
            stride = matrices[2].batch_stride * (count > 1)
            self._operation.set(_Operation.AUXILIARY_PITCH, c_int64(matrices[2].pitch))
            self._operation.set(_Operation.AUXILIARY_BATCH_STRIDE, c_int64(stride))
        if scaled:
            self._pointers |= {_Operation.A_SCALES: 0, _Operation.B_SCALES: 0}
            self._operation.set(_Operation.A_SCALE_MODE, c_int32(_SCALE_VECTORS))
            self._operation.set(_Operation.B_SCALE_MODE, c_int32(_SCALE_VECTORS))
        number = "e" if accumulator == torch.float16 else "f"
        self._one, self._zero = struct.pack(number, 1), struct.pack(number, 0)
        # Threads share the descriptor that holds the pointers.
        self._pointer_lock = threading.Lock()

    def algorithms(self, limit: int) -> list[Algorithm]:
        """The heuristic's algorithms, best first. Split-K ones reduce in the compute type."""
        preference = _Descriptor("MatmulPreference")
        preference.set(_Preference.WORKSPACE_BYTES, c_uint64(_MAX_WORKSPACE_BYTES))
        preference.set(_Preference.REDUCTIONS, c_int32(_REDUCE_IN_COMPUTE_TYPE))
        for attribute in _ALIGNMENT_PREFERENCES:
            preference.set(attribute, c_int32(ALIGNMENT))
        # The heuristic looks at these pointers' alignment, and never dereferences them.
        for attribute in self._pointers:
            self._set_pointer(attribute, ALIGNMENT)
        results, found = ctypes.create_string_buffer(limit * _HEURISTIC.size), c_int()
        a, b, d = (layout.address for layout in self._layouts)
        arguments = self._handle, self._operation.address, a, b, d, d, preference.address
        try:
            with self._context.loading():
                _call("MatmulAlgoGetHeuristic", *arguments, limit, results, byref(found))
        except RefusedError:
            return []
        rows = _HEURISTIC.iter_unpack(results.raw[: found.value * _HEURISTIC.size])
        return [Algorithm(code, size) for code, size, status, _ in rows if status == 0]

    def __call__(
        self,
        algorithm: Algorithm,
        a: Any,
        b: Any,
        d: Tensor,
        bias: Tensor | None = None,
        auxiliary: Tensor | None = None,
        c: Tensor | None = None,
    ) -> None:
        # A cached workspace would be shared by streams and graphs, so torch allocates one per call.
        size = algorithm.workspace_bytes
        workspace = d.new_empty(size, dtype=torch.uint8) if size else None
        a_layout, b_layout, d_layout = self._layouts
        output = d.data_ptr()
        with self._pointer_lock:
            if self._scaled:
                self._set_pointer(_Operation.A_SCALES, a.scales.data_ptr())
                self._set_pointer(_Operation.B_SCALES, b.scales.data_ptr())
                a, b = a.values, b.values
            if bias is not None:
                self._set_pointer(_Operation.BIAS, bias.data_ptr())
            if auxiliary is not None:
                self._set_pointer(_Operation.AUXILIARY, auxiliary.data_ptr())
            status = self._context.run(
                self._matmul,
                self._handle,
                self._operation.address,
                self._one,
                a.data_ptr(),
                a_layout.address,
                b.data_ptr(),
                b_layout.address,
                self._zero if c is None else self._one,
                output if c is None else c.data_ptr(),
                d_layout.address,
                output,
                d_layout.address,
                algorithm.code,
                None if workspace is None else workspace.data_ptr(),
                size,
                self._context.stream(),
            )
        if status:
            raise _error("Matmul", status)

    def _set_pointer(self, attribute: _Operation, address: int) -> None:
        if self._pointers[attribute] != address:
            self._operation.set(attribute, c_void_p(address))
            self._pointers[attribute] = address


def version() -> int:
    return int(_library().cublasLtGetVersion())


def scales_rows(context: Context) -> bool:
    """Whether an fp8 GEMM can apply a scale for each row and column. Only Hopper's can."""
    return context.architecture == 90 and version() >= _FIRST_VERSION_WITH_SCALE_VECTORS


class _Descriptor:
    def __init__(self, kind: str, *arguments: int) -> None:
        self._setter = f"{kind}SetAttribute"
        self.address = c_void_p()
        _call(f"{kind}Create", byref(self.address), *arguments)
        weakref.finalize(self, _call, f"{kind}Destroy", self.address).atexit = False

    def set(self, attribute: int, value: Any) -> None:
        _call(self._setter, self.address, attribute, byref(value), ctypes.sizeof(value))


def _layout(matrix: Matrix, count: int) -> _Descriptor:
    layout = _Descriptor(
        "MatrixLayout", _TYPES[matrix.dtype], matrix.rows, matrix.columns, matrix.pitch
    )
    if count > 1:
        layout.set(_Layout.BATCH_COUNT, c_int32(count))
        layout.set(_Layout.BATCH_STRIDE, c_int64(matrix.batch_stride))
    return layout


@cache
def _handle(context: Context) -> c_void_p:
    handle = c_void_p()
    with context.loading():
        _call("Create", byref(handle))
    return handle


@cache
def _library() -> ctypes.CDLL:
    major = torch_cuda_major()
    name = f"cublasLt64_{major}.dll" if sys.platform == "win32" else f"libcublasLt.so.{major}"
    try:
        library = ctypes.CDLL(name)
    except OSError as error:
        raise DeviceError(
            f"cuBLASLt could not be loaded ({error}). It comes with torch; reinstall that."
        ) from error
    library.cublasLtGetVersion.restype = c_size_t
    library.cublasLtGetStatusString.restype = c_char_p
    return library


@cache
def _function(name: str) -> Any:
    function = getattr(_library(), f"cublasLt{name}")
    function.argtypes = _SIGNATURES[name]
    return function


def _call(name: str, *arguments: Any) -> None:
    if status := _function(name)(*arguments):
        raise _error(name, status)


def _error(name: str, status: int) -> Exception:
    failure = f"cublasLt{name} failed: {_library().cublasLtGetStatusString(status).decode()}."
    if status == _ALLOC_FAILED:
        return AllocationError(failure)
    if status in (_INVALID_VALUE, _ARCH_MISMATCH, _NOT_SUPPORTED):
        return RefusedError(failure)
    return DeviceError(
        f"{failure} The GPU may be out of memory, or an earlier kernel may have failed; "
        "CUDA_LAUNCH_BLOCKING=1 shows which."
    )
