"""Choosing a blind rotation kernel: which shapes a card can run, and which a batch takes.

A shape is a kernel with its launch configuration. Whole waves take the widest shape that fits the
card's shared memory, and the rest of a batch takes the narrowest that holds it. The header of each
`kernels/blind_rotate_*.cu` says which cards run it, and what bounds its speed.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from inspan.core.cuda.nvrtc import Source
from inspan.fhe.parameters import Gadget, Parameters

SQUARE_SIDE, RING_POINTS = 16, 64

_FOLDER = Path(__file__).parent / "kernels"
_FIRST_WITH_CLUSTERS = 90
_FP64_TENSOR_ARCHITECTURES = (90, 100)
_POWER_BYTES, _WORD_BYTES, _POINT_BYTES = 2, 4, 16
_BLOCK_PADDING_WORDS, _BARRIER_BYTES = 16, 8
_CLUSTER_GROUP_THREADS = 64
_POWERS_MULTIPLE = 1024  # so that sets which differ only in n share a kernel
# For each N, the arguments of `block` that are fastest on an H100.
_BLOCKS = {512: [(1, 2, 3), (2, 2, 4), (4, 1, 4)], 1024: [(1, 1, 3), (2, 1, 3)]}


class Shape(NamedTuple):
    kind: Literal["rings", "cluster", "block", "tensor"]
    ciphertexts: int  # the ciphertexts that `blocks` thread blocks rotate together
    blocks: int
    threads: int
    shared_bytes: int
    defines: tuple[tuple[str, int], ...] = ()
    depth: int = 1  # up to this many blocks for each SM still beat the next shape

    def source(self, parameters: Parameters) -> Source:
        defines = ("SHARED_BYTES", self.shared_bytes), *self.defines
        return source_of(f"blind_rotate_{self.kind}.cu", parameters, parameters.bootstrap, *defines)

    def wave(self, multiprocessors: int) -> int:
        return multiprocessors // self.blocks * self.ciphertexts * self.depth


def source_of(
    name: str, parameters: Parameters, gadget: Gadget, *defines: tuple[str, int]
) -> Source:
    common = {
        "POLYNOMIALS": parameters.glwe_size,
        "SIZE_BITS": parameters.polynomial_size.bit_length() - 1,
        "DIGIT_BITS": gadget.bits,
        "LEVELS": gadget.levels,
        "DIGIT_OFFSET": gadget.offset,
    }
    return Source(_FOLDER / name, (*common.items(), *defines))


def shapes_for(parameters: Parameters, architecture: int, shared_bytes: int) -> list[Shape]:
    """Returns the shapes that fit a card, from the least latency to the most throughput."""
    size = parameters.polynomial_size
    has_tensor_cores = architecture in _FP64_TENSOR_ARCHITECTURES
    quickest = rings if has_tensor_cores else cluster
    shapes = [quickest(parameters)] if architecture >= _FIRST_WITH_CLUSTERS else []
    shapes += [block(parameters, *choice) for choice in _BLOCKS[size]]
    if has_tensor_cores and size == SQUARE_SIDE**2 * 2:
        shapes.append(tensor(parameters))
    return [shape for shape in shapes if shape.shared_bytes <= shared_bytes]


def rings(parameters: Parameters) -> Shape:
    size, levels = parameters.polynomial_size, parameters.bootstrap.levels
    spectra, warps = levels + 2 * (parameters.glwe_size - 1), size // 2 // RING_POINTS
    powers = parameters.lwe_size + -parameters.lwe_size % _POWERS_MULTIPLE
    shared_bytes = spectra * size // 2 * _POINT_BYTES + levels * size * _WORD_BYTES
    shared_bytes += 2 * warps * _BARRIER_BYTES + powers * _POWER_BYTES
    defines = (("MAX_POWERS", powers),)
    return Shape("rings", 1, parameters.glwe_size, 32 * warps, shared_bytes, defines, depth=2)


def cluster(parameters: Parameters) -> Shape:
    size, levels = parameters.polynomial_size, parameters.bootstrap.levels
    spectra = levels + 2 * parameters.glwe_size
    shared_bytes = spectra * size // 2 * _POINT_BYTES + size * _WORD_BYTES + 2 * _BARRIER_BYTES
    held_bits = (size // 2 // _CLUSTER_GROUP_THREADS).bit_length() - 1
    threads, defines = levels * _CLUSTER_GROUP_THREADS, (("HELD_BITS", held_bits),)
    return Shape("cluster", 1, parameters.glwe_size, threads, shared_bytes, defines)


def block(parameters: Parameters, ciphertexts: int, groups_each: int, held_bits: int) -> Shape:
    size, levels = parameters.polynomial_size, parameters.bootstrap.levels
    polynomials = ciphertexts * parameters.glwe_size
    each = levels * size // 2 * _POINT_BYTES + (size + _BLOCK_PADDING_WORDS) * _WORD_BYTES
    groups = polynomials * groups_each
    defines = ("CIPHERTEXTS", ciphertexts), ("GROUPS", groups), ("HELD_BITS", held_bits)
    return Shape(
        "block", ciphertexts, 1, groups * (size // 2 >> held_bits), polynomials * each, defines
    )


def tensor(parameters: Parameters) -> Shape:
    points, ciphertexts = SQUARE_SIDE**2, 8
    each = 3 * points * _WORD_BYTES + (points + 1) * _POINT_BYTES
    common = points // 2 * _POINT_BYTES + 4 * _BARRIER_BYTES
    return Shape(
        "tensor",
        ciphertexts,
        1,
        32 * ciphertexts,
        ciphertexts * parameters.glwe_size * each + common,
    )


def launches(count: int, shapes: Sequence[Shape], multiprocessors: int) -> list[tuple[Shape, int]]:
    """Whole waves take the last shape, and the rest the first one that holds it in one wave."""
    widest = shapes[-1]
    rest = count % widest.wave(multiprocessors)
    quickest = next(shape for shape in shapes if shape.wave(multiprocessors) >= rest)
    parts = [(widest, count)] if quickest == widest else [(widest, count - rest), (quickest, rest)]
    return [(shape, size) for shape, size in parts if size]
