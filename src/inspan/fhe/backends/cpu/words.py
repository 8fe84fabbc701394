"""SIMD intrinsics between words of the torus and vectors of float64, a lane for each sample.

Indices count in whole vectors of `LANES` words, and no bounds are checked.
"""

from typing import Any

from llvmlite import ir
from numba.core import types
from numba.core.types.containers import UniTuple
from numba.extending import intrinsic

from inspan.core.simd import VECTOR_BYTES, VectorType, shuffle

LANES = VECTOR_BYTES // 8

_ROUNDER = 1.5 * 2.0**52  # adding this leaves the nearest integer in the low bits
_VALUES = VectorType(types.float64)
_WORDS = ir.VectorType(ir.IntType(32), LANES)
_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    if not (array_type.layout == "C" and array_type.dtype == types.int32):
        raise TypeError(f"Expected a contiguous array of int32, but got {array_type}.")
    data = context.make_array(array_type)(context, builder, array).data
    return builder.gep(builder.bitcast(data, _WORDS.as_pointer()), [index])


def _in_every_lane(builder: Any, word: Any) -> Any:
    first = builder.insert_element(_WORDS(ir.Undefined), word, word.type(0))
    return shuffle(builder, first, [0] * LANES)


@intrinsic
def store_digits(
    typing: Any, digits: Any, index: Any, words: Any, source: Any, sign: Any, offset: Any
) -> Any:
    """The signed digits of sign × (the words from `source` on) − (vector `index` of the words)."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _, place, array, start = arguments[:4]
        factor, addend = (_in_every_lane(builder, argument) for argument in arguments[4:])
        data = context.make_array(words)(context, builder, array).data
        turned = builder.load(
            builder.bitcast(builder.gep(data, [start]), _WORDS.as_pointer()), align=4
        )
        own = builder.load(_address(context, builder, words, array, place), align=4)
        biased = builder.add(builder.sub(builder.mul(turned, factor), own), addend)
        # The offset's lowest bit only rounds. Flipping its others takes each field's bias out.
        biases = builder.and_(addend, builder.sub(addend, _WORDS([1] * LANES)))
        address = _address(context, builder, digits, *arguments[:2])
        builder.store(builder.xor(biased, biases), address, align=4)
        return context.get_dummy_value()

    return types.none(digits, types.intp, words, types.intp, types.int32, types.int32), build


@intrinsic
def load_field(typing: Any, words: Any, index: Any, shift: Any, bits: Any) -> Any:
    """The signed number in `bits` bits of each word, from bit `shift` up."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = builder.load(_address(context, builder, words, *arguments[:2]), align=4)
        low, width = (_in_every_lane(builder, argument) for argument in arguments[2:])
        others = builder.sub(_WORDS([32] * LANES), width)
        field = builder.ashr(builder.shl(vector, builder.sub(others, low)), others)
        return builder.sitofp(field, _DOUBLES)

    return _VALUES(words, types.intp, types.int32, types.int32), build


@intrinsic
def store_nearest(typing: Any, words: Any, index: Any, values: Any) -> Any:
    """The nearest integers, modulo 2³²."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rounded = builder.fadd(arguments[2], _DOUBLES([_ROUNDER] * LANES))
        low = builder.trunc(builder.bitcast(rounded, ir.VectorType(ir.IntType(64), LANES)), _WORDS)
        builder.store(low, _address(context, builder, words, *arguments[:2]), align=4)
        return context.get_dummy_value()

    return types.none(words, types.intp, _VALUES), build


@intrinsic
def transpose(typing: Any, destination: Any, to: Any, source: Any, of: Any) -> Any:
    """Transposes a square of `LANES` vectors. `to` and `of` are a first index and a stride."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def addresses(array_type: Any, array: Any, place: Any) -> list[Any]:
            first, stride = (builder.extract_value(place, part) for part in (0, 1))
            steps = (builder.mul(stride, stride.type(row)) for row in range(LANES))
            indices = [builder.add(first, step) for step in steps]
            return [_address(context, builder, array_type, array, index) for index in indices]

        rows = [builder.load(address, align=4) for address in addresses(source, *arguments[2:])]
        half = LANES // 2
        zipped = [lane for pair in range(LANES) for lane in (pair, LANES + pair)]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            halves = zipped[:LANES], zipped[LANES:]
            rows = [shuffle(builder, a, lanes, b) for a, b in pairs for lanes in halves]
        for row, address in zip(rows, addresses(destination, *arguments[:2]), strict=True):
            builder.store(row, address, align=4)
        return context.get_dummy_value()

    place = UniTuple(types.intp, 2)
    return types.none(destination, place, source, place), build
