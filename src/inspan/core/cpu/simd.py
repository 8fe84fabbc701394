"""Explicit SIMD for Numba kernels.

A vector holds float32, float64 or int32, and has `+`, `-` and `*`. Products and sums of floats may
fuse, and integers wrap around. With AVX-512 it is one register of 64 bytes. Without, a vector of
floats has 32 bytes, since twice as many would spill. `load` and `store` count in whole vectors,
and check no bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model


def has_wide_registers() -> bool:
    """Whether the processor that Numba compiles for holds a vector in one register."""
    *_, features = cpu_target.target_context.codegen().magic_tuple()
    return "+avx512f" in features


VECTOR_BYTES = 64
FLOAT_VECTOR_BYTES = VECTOR_BYTES if has_wide_registers() else VECTOR_BYTES // 2

Vector = Any  # for annotating kernels: the type exists only in compiled code

_I32 = ir.IntType(32)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """An array whose vectors each lie in one cache line."""
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(size + VECTOR_BYTES, np.uint8)
    start = -raw.ctypes.data % VECTOR_BYTES
    return raw[start : start + size].view(dtype).reshape(shape)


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


def vector_of(array: Any) -> VectorType:
    if not (array.layout == "C" and array.dtype in (types.float32, types.float64, types.int32)):
        raise TypeError(f"Expected a contiguous array of floats or int32, but got {array}.")
    return VectorType(
        array.dtype, VECTOR_BYTES if array.dtype == types.int32 else FLOAT_VECTOR_BYTES
    )


def vector_address(
    context: Any, builder: Any, array_type: Any, array: Any, index: Any, size: int | None = None
) -> Any:
    """`size` is the bytes of a vector, if not the usual ones."""
    data = context.make_array(array_type)(context, builder, array).data
    own = vector_of(array_type)
    vector = context.get_value_type(VectorType(own.element, size) if size else own)
    return builder.gep(builder.bitcast(data, vector.as_pointer()), [index])


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def shuffle(builder: Any, vector: Any, lanes: list[int], second: Any = None) -> Any:
    order = ir.Constant(ir.VectorType(_I32, len(lanes)), lanes)
    return builder.shuffle_vector(vector, second or vector, order)


def in_every_lane(builder: Any, lanes: int, value: Any) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    return shuffle(builder, builder.insert_element(empty, value, _I32(0)), [0] * lanes)


@intrinsic
def lanes_of(typing: Any, array: Any) -> Any:
    """How many of the array's elements make a vector: a compile-time constant."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_constant(types.intp, vector_of(array).lanes)

    return types.intp(array), build


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(vector_address(context, builder, array, *arguments), align=4)

    return vector_of(array)(array, types.intp), build


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(
            arguments[2], vector_address(context, builder, array, *arguments[:2]), align=4
        )
        return context.get_dummy_value()

    return types.none(array, types.intp, vector_of(array)), build


@intrinsic
def splat(typing: Any, like: Any, value: Any) -> Any:
    """`value` in every lane, in the precision of the array or vector `like`."""
    vector = like if isinstance(like, VectorType) else vector_of(like)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return in_every_lane(builder, vector.lanes, arguments[1])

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
        return call_llvm(builder, name, arguments[0].type, *arguments)

    return vector(vector), build


@intrinsic
def polynomial(typing: Any, x: Any, coefficients: Any) -> Any:
    """Horner's rule, unrolled, for a tuple of coefficients with the highest power first."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = cgutils.unpack_tuple(builder, arguments[1])
        scalars = (context.cast(builder, each, coefficients.dtype, x.element) for each in given)
        value, *others = (in_every_lane(builder, x.lanes, scalar) for scalar in scalars)
        for other in others:
            product = builder.fmul(value, arguments[0], flags=["contract"])
            value = builder.fadd(product, other, flags=["contract"])
        return value

    return x(x, coefficients), build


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
            call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, *hints)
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
