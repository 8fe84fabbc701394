"""SIMD intrinsics that transpose eight vectors in memory. No bounds are checked."""

from collections.abc import Callable
from typing import Any

from numba.core import types
from numba.core.types.containers import UniTuple
from numba.extending import intrinsic

from inspan.core.cpu.simd import VECTOR_BYTES, shuffle, vector_address
from inspan.fhe.backends.cpu.intrinsics import LANES


def _zipped(builder: Any, rows: list[Any]) -> list[Any]:
    """A perfect shuffle: the elements of the first half alternate with those of the second."""
    lanes, half = rows[0].type.count, len(rows) // 2
    order = [lane for pair in range(lanes) for lane in (pair, lanes + pair)]
    pairs = zip(rows[:half], rows[half:], strict=True)
    return [
        shuffle(builder, a, part, b) for a, b in pairs for part in (order[:lanes], order[lanes:])
    ]


def _unzipped(builder: Any, rows: list[Any]) -> list[Any]:
    lanes, pairs = rows[0].type.count, list(zip(rows[::2], rows[1::2], strict=True))
    return [
        shuffle(builder, a, list(range(odd, 2 * lanes, 2)), b) for odd in (0, 1) for a, b in pairs
    ]


def _regrouping(regroup: Callable[[Any, list[Any]], list[Any]]) -> Any:
    @intrinsic
    def move(typing: Any, destination: Any, to: Any, source: Any, of: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            def addresses(array_type: Any, array: Any, place: Any) -> list[Any]:
                first, stride = (builder.extract_value(place, part) for part in (0, 1))
                steps = (builder.mul(stride, stride.type(row)) for row in range(LANES))
                indices = [builder.add(first, step) for step in steps]
                return [
                    vector_address(context, builder, array_type, array, at, VECTOR_BYTES)
                    for at in indices
                ]

            rows = [builder.load(at, align=4) for at in addresses(source, *arguments[2:])]
            for _ in range(LANES.bit_length() - 1):
                rows = regroup(builder, rows)
            for row, at in zip(rows, addresses(destination, *arguments[:2]), strict=True):
                builder.store(row, at, align=4)
            return context.get_dummy_value()

        place = UniTuple(types.intp, 2)
        return types.none(destination, place, source, place), build

    return move


# Both take a destination and a source of `LANES` vectors, each with a first index and a stride.
# `interleave` turns [vector, element] into [element, vector], and `separate` turns it back.
interleave, separate = _regrouping(_zipped), _regrouping(_unzipped)
