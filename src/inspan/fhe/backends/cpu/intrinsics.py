"""SIMD intrinsics on torus words and on float64 values. No bounds are checked.

A vector holds `LANES` values, or twice as many words. With AVX-512 that is one register. Without
it, a butterfly of whole vectors would spill, so float64 arithmetic takes a vector as two registers,
one after the other.
"""

from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from inspan.core.cpu.simd import VECTOR_BYTES, VectorType, has_wide_registers, shuffle

LANES = VECTOR_BYTES // 8
WORDS = 2 * LANES
REGISTERS = 1 if has_wide_registers() else 2
REGISTER_LANES = LANES // REGISTERS

_ROUNDER = 1.5 * 2.0**52  # adding this leaves the nearest integer in the low bits
_REGISTER, _WORDS = VectorType(types.float64, VECTOR_BYTES // REGISTERS), VectorType(types.int32)
_FIELDS = ir.VectorType(ir.IntType(32), REGISTER_LANES)
_DOUBLES = ir.VectorType(ir.DoubleType(), REGISTER_LANES)


def _address(context: Any, builder: Any, array_type: Any, arguments: Any, vector: Any) -> Any:
    """The arguments begin with an array and the index of an element."""
    if array_type.layout != "C" or context.get_value_type(array_type.dtype) != vector.element:
        raise TypeError(f"Expected a contiguous array of {vector.element}, but got {array_type}.")
    data = context.make_array(array_type)(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), vector.as_pointer())


def _in_every_lane(builder: Any, word: Any) -> Any:
    first = builder.insert_element(_FIELDS(ir.Undefined), word, word.type(0))
    return shuffle(builder, first, [0] * REGISTER_LANES)


@intrinsic
def load_from(typing: Any, array: Any, first: Any) -> Any:
    """Loads a vector of words, or a register of values, from any element on."""
    result = _WORDS if array.dtype == types.int32 else _REGISTER

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = context.get_value_type(result)
        return builder.load(_address(context, builder, array, arguments, vector), align=4)

    return result(array, types.intp), build


@intrinsic
def store_register(typing: Any, values: Any, first: Any, register: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, values, arguments, _DOUBLES)
        builder.store(arguments[2], address, align=4)
        return context.get_dummy_value()

    return types.none(values, types.intp, _REGISTER), build


@intrinsic
def flip_bits(typing: Any, words: Any, bits: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.xor(*arguments)

    return _WORDS(_WORDS, _WORDS), build


@intrinsic
def load_field(typing: Any, words: Any, first: Any, shift: Any, bits: Any) -> Any:
    """Loads the signed field of `bits` bits at `shift` in each word, as a float64 register."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = builder.load(_address(context, builder, words, arguments, _FIELDS), align=4)
        low, width = (_in_every_lane(builder, argument) for argument in arguments[2:])
        others = builder.sub(_FIELDS([32] * REGISTER_LANES), width)
        field = builder.ashr(builder.shl(vector, builder.sub(others, low)), others)
        return builder.sitofp(field, _DOUBLES)

    return _REGISTER(words, types.intp, types.int32, types.int32), build


@intrinsic
def store_nearest(typing: Any, words: Any, first: Any, register: Any) -> Any:
    """Rounds a register of values to integers, and stores them modulo 2³²."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rounded = builder.fadd(arguments[2], _DOUBLES([_ROUNDER] * REGISTER_LANES))
        bits = builder.bitcast(rounded, ir.VectorType(ir.IntType(64), REGISTER_LANES))
        address = _address(context, builder, words, arguments, _FIELDS)
        builder.store(builder.trunc(bits, _FIELDS), address, align=4)
        return context.get_dummy_value()

    return types.none(words, types.intp, _REGISTER), build
