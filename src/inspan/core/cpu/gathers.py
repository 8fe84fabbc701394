"""SIMD intrinsics between complex numbers in memory and vectors of their real and imaginary parts.

An array holds real and imaginary parts in turn, and an index counts complex numbers. No bounds are
checked.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import UniTuple
from numba.extending import intrinsic

from inspan.core.cpu.simd import (
    call_llvm,
    has_wide_registers,
    in_every_lane,
    shuffle,
    vector_address,
    vector_of,
)

_I32 = ir.IntType(32)


def _lane_addresses(context: Any, builder: Any, signature: Any, arguments: Any) -> Iterator[Any]:
    array_type, _, offsets_type = signature.args[:3]
    array, index, offsets = arguments[:3]
    data = context.make_array(array_type)(context, builder, array).data
    numbers = builder.bitcast(data, ir.VectorType(data.type.pointee, 2).as_pointer())
    table = context.make_array(offsets_type)(context, builder, offsets).data
    for lane in range(vector_of(array_type).lanes):
        offset = builder.load(builder.gep(table, [_I32(lane)]))
        yield builder.gep(numbers, [builder.xor(index, offset)])


@intrinsic
def gather_complex(typing: Any, array: Any, index: Any, offsets: Any) -> Any:
    """The real and the imaginary parts of the complex numbers index ^ offsets[lane]."""
    vector = vector_of(array)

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
    vector = vector_of(array)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        real, imaginary = cgutils.unpack_tuple(builder, arguments[3])
        for lane, address in enumerate(_lane_addresses(context, builder, signature, arguments)):
            number = shuffle(builder, real, [lane, vector.lanes + lane], imaginary)
            builder.store(number, address, align=4)
        return context.get_dummy_value()

    return types.none(array, types.int64, offsets, UniTuple(vector, 2)), build


@intrinsic
def gather_lines(typing: Any, array: Any, index: Any, other: Any) -> Any:
    """As `gather_complex`, where the numbers fill two whole vectors of the array.

    The first half of the lanes have the offsets 0, 1, 2 and so on, and the rest those plus `other`.
    """
    vector = vector_of(array)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        addresses, within = _lines(context, builder, array, arguments)
        lines = [builder.load(address, align=4) for address in addresses]
        orders = (list(range(part, 2 * vector.lanes, 2)) for part in (0, 1))
        parts = [_permuted(builder, lines, order, builder.add(within, within)) for order in orders]
        return context.make_tuple(builder, signature.return_type, parts)

    return UniTuple(vector, 2)(array, types.int64, types.int64), build


@intrinsic
def scatter_lines(typing: Any, array: Any, index: Any, other: Any, parts: Any) -> Any:
    """The reverse of `gather_lines`."""
    vector = vector_of(array)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        addresses, within = _lines(context, builder, array, arguments)
        both, lanes = cgutils.unpack_tuple(builder, arguments[3]), vector.lanes
        for first, address in zip((0, lanes // 2), addresses, strict=True):
            order = [first + real // 2 + real % 2 * lanes for real in range(lanes)]
            builder.store(_permuted(builder, both, order, within), address, align=4)
        return context.get_dummy_value()

    return types.none(array, types.int64, types.int64, UniTuple(vector, 2)), build


def _lines(context: Any, builder: Any, array_type: Any, arguments: Any) -> tuple[list[Any], Any]:
    """The addresses of the two vectors, and the place of the index within its own."""
    array, index, other = arguments[:3]
    numbers = index.type(vector_of(array_type).lanes // 2)
    lines = (builder.udiv(each, numbers) for each in (index, builder.xor(index, other)))
    addresses = [vector_address(context, builder, array_type, array, line) for line in lines]
    return addresses, builder.urem(index, numbers)


def _permuted(builder: Any, vectors: list[Any], order: list[int], twist: Any) -> Any:
    """Lane k gets element order[k] ^ twist of the two vectors. Only AVX-512 does that quickly."""
    (first, second), lanes = vectors, len(order)
    if has_wide_registers():
        word = ir.IntType(512 // lanes)
        twists = in_every_lane(builder, lanes, builder.trunc(twist, word))
        name = f"llvm.x86.avx512.vpermi2var.p{'d' if word.width == 64 else 's'}.512"
        places = builder.xor(twists.type(order), twists)
        return call_llvm(builder, name, first.type, first, places, second)
    both, result = shuffle(builder, first, list(range(2 * lanes)), second), first
    for lane, place in enumerate(order):
        element = builder.extract_element(both, builder.xor(twist, twist.type(place)))
        result = builder.insert_element(result, element, _I32(lane))
    return result
