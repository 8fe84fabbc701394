"""Explicit SIMD for Numba kernels.

A vector is 64 bytes of float32, float64 or int32, with `+`, `-` and `*`. Products and sums of
floats may fuse, and integers wrap around. LLVM maps it to one AVX-512 register, or to several
narrower ones. `load` and `store` count in whole vectors, and check no bounds.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.core.types.containers import UniTuple
from numba.extending import intrinsic, models, overload, register_model

VECTOR_BYTES = 64

Vector = Any  # for annotating kernels: the type exists only in compiled code

_I32 = ir.IntType(32)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """An array whose vectors each lie in one cache line."""
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(size + VECTOR_BYTES, np.uint8)
    start = -raw.ctypes.data % VECTOR_BYTES
    return raw[start : start + size].view(dtype).reshape(shape)


def has_wide_registers() -> bool:
    """Whether the processor that Numba compiles for holds a vector in one register."""
    *_, features = cpu_target.target_context.codegen().magic_tuple()
    return "+avx512f" in features


class VectorType(types.Type):
    def __init__(self, element: Any, size: int = VECTOR_BYTES) -> None:
        self.element = element
        self.lanes = 8 * size // element.bitwidth
        super().__init__(f"{element}x{self.lanes}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _vector_of(array: Any) -> VectorType:
    if not (array.layout == "C" and array.dtype in (types.float32, types.float64, types.int32)):
        raise TypeError(f"Expected a contiguous array of floats or int32, but got {array}.")
    return VectorType(array.dtype)


def vector_address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    vector = context.get_value_type(_vector_of(array_type))
    return builder.gep(builder.bitcast(data, vector.as_pointer()), [index])


def _call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def shuffle(builder: Any, vector: Any, lanes: list[int], second: Any = None) -> Any:
    order = ir.Constant(ir.VectorType(_I32, len(lanes)), lanes)
    return builder.shuffle_vector(vector, second or vector, order)


@intrinsic
def lanes_of(typing: Any, array: Any) -> Any:
    """How many of the array's elements make a vector: a compile-time constant."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_constant(types.intp, _vector_of(array).lanes)

    return types.intp(array), build


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(vector_address(context, builder, array, *arguments), align=4)

    return _vector_of(array)(array, types.intp), build


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(
            arguments[2], vector_address(context, builder, array, *arguments[:2]), align=4
        )
        return context.get_dummy_value()

    return types.none(array, types.intp, _vector_of(array)), build


def _lane_addresses(context: Any, builder: Any, signature: Any, arguments: Any) -> Iterator[Any]:
    array_type, _, offsets_type = signature.args[:3]
    array, index, offsets = arguments[:3]
    data = context.make_array(array_type)(context, builder, array).data
    numbers = builder.bitcast(data, ir.VectorType(data.type.pointee, 2).as_pointer())
    table = context.make_array(offsets_type)(context, builder, offsets).data
    for lane in range(_vector_of(array_type).lanes):
        offset = builder.load(builder.gep(table, [_I32(lane)]))
        yield builder.gep(numbers, [builder.xor(index, offset)])


@intrinsic
def gather_complex(typing: Any, array: Any, index: Any, offsets: Any) -> Any:
    """The real and the imaginary parts of the complex numbers index ^ offsets[lane].

    `array` holds real and imaginary parts in turn, and `offsets` is an array of int64.
    """
    vector = _vector_of(array)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        addresses = _lane_addresses(context, builder, signature, arguments)
        parts = [builder.load(address, align=4) for address in addresses]
        while len(parts) > 1:
            both = list(range(2 * parts[0].type.count))
            parts = [
                shuffle(builder, a, both, b) for a, b in zip(parts[::2], parts[1::2], strict=True)
            ]
        halves = [shuffle(builder, parts[0], list(range(k, 2 * vector.lanes, 2))) for k in (0, 1)]
        return context.make_tuple(builder, signature.return_type, halves)

    return UniTuple(vector, 2)(array, types.int64, offsets), build


@intrinsic
def scatter_complex(typing: Any, array: Any, index: Any, offsets: Any, parts: Any) -> Any:
    """The reverse of `gather_complex`."""
    vector = _vector_of(array)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        real, imaginary = cgutils.unpack_tuple(builder, arguments[3])
        for lane, address in enumerate(_lane_addresses(context, builder, signature, arguments)):
            number = shuffle(builder, real, [lane, vector.lanes + lane], imaginary)
            builder.store(number, address, align=4)
        return context.get_dummy_value()

    return types.none(array, types.int64, offsets, UniTuple(vector, 2)), build


@intrinsic
def splat(typing: Any, like: Any, value: Any) -> Any:
    """`value` in every lane, in the precision of the array or vector `like`."""
    vector = like if isinstance(like, VectorType) else _vector_of(like)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
        first = builder.insert_element(empty, arguments[1], _I32(0))
        return shuffle(builder, first, [0] * vector.lanes)

    return vector(like, vector.element), build


@intrinsic
def select(typing: Any, lanes: Any, chosen: Any, other: Any) -> Any:
    """`chosen` in the lanes whose bits are set in the integer `lanes`, and `other` elsewhere."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.trunc(arguments[0], ir.IntType(chosen.lanes))
        mask = builder.bitcast(bits, ir.VectorType(ir.IntType(1), chosen.lanes))
        return builder.select(mask, *arguments[1:])

    return chosen(types.intp, chosen, chosen), build


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """The sum of the lanes, in a fixed order."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (value,) = arguments
        while (half := value.type.count // 2) > 0:
            lower, upper = list(range(half)), list(range(half, 2 * half))
            value = builder.fadd(shuffle(builder, value, lower), shuffle(builder, value, upper))
        return builder.extract_element(value, _I32(0))

    return vector.element(vector), build


@intrinsic
def nearest_integer(typing: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name = f"llvm.rint.v{vector.lanes}f{vector.element.bitwidth}"
        return _call_llvm(builder, name, arguments[0].type, *arguments)

    return vector(vector), build


@intrinsic
def parity(typing: Any, bits: Any) -> Any:
    """1 if an odd number of bits are set, else 0."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.and_(builder.ctpop(arguments[0]), arguments[0].type(1))

    return types.int64(types.int64), build


@intrinsic
def trailing_zeros(typing: Any, bits: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.int64), build


def _prefetch_into(level: int) -> Any:
    @intrinsic
    def ask(typing: Any, array: Any, element: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            data = context.make_array(array)(context, builder, arguments[0]).data
            address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
            for_reading, locality, as_data = _I32(0), _I32(4 - level), _I32(1)
            hints = (for_reading, locality, as_data)
            _call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, *hints)
            return context.get_dummy_value()

        return types.none(array, types.intp), build

    return ask


# They ask for the cache line of one element of an array. The element need not exist.
prefetch, prefetch_close = _prefetch_into(level=2), _prefetch_into(level=1)


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            if left.element == types.int32:
                return getattr(builder, instruction)(*arguments)
            return getattr(builder, f"f{instruction}")(*arguments, flags=["contract"])

        return left(left, right), build

    @overload(function, strict=False)
    def choose(left: Any, right: Any) -> Any:
        if isinstance(left, VectorType) and left == right:
            return lambda left, right: apply(left, right)
        return None


_define_operator(operator.add, "add")
_define_operator(operator.sub, "sub")
_define_operator(operator.mul, "mul")
