"""The CUDA back end. One kernel does a whole blind rotation, and `shapes.py` chooses which."""

import struct
from functools import cache

import torch
from torch import Tensor

from inspan.core.cuda.driver import context_of
from inspan.core.cuda.launch import Kernel
from inspan.core.cuda.nvrtc import Source
from inspan.core.progress import working
from inspan.fhe.backends.cuda.key_switch import KeySwitch
from inspan.fhe.backends.cuda.shapes import RING_POINTS, SQUARE_SIDE, Shape, launches, shapes_for
from inspan.fhe.backends.negacyclic_fft import key_spectrum
from inspan.fhe.scheme.evaluation_keys import EvaluationKeys

_ARGUMENTS = struct.Struct("3P2i")


class CudaBackend:
    def __init__(self, key: EvaluationKeys, device: torch.device) -> None:
        self._parameters = parameters = key.parameters
        context = context_of(device)
        self._multiprocessors = context.multiprocessors
        self._key_switch = KeySwitch(key, device)
        shared_bytes = self._key_switch.max_shared_bytes
        self.shapes = shapes_for(parameters, context.architecture, shared_bytes)
        self._kernels = {shape: _kernel(shape.source(parameters), device) for shape in self.shapes}
        spectrum = key_spectrum(key, device, leaf_order=True)
        orders = {"rings": _in_rings, "tensor": _for_tensor_cores}
        self._keys = {
            shape: orders[shape.kind](spectrum) if shape.kind in orders else spectrum
            for shape in self.shapes
        }
        self._accumulator_shape = parameters.glwe_size, parameters.polynomial_size
        accumulator_bytes = 4 * parameters.glwe_size * parameters.polynomial_size
        self.bytes_per_rotation = accumulator_bytes + self._key_switch.bytes_per_ciphertext

    def wave(self) -> int:
        return self.shapes[-1].wave(self._multiprocessors)

    def bootstrap(self, ciphertexts: Tensor) -> Tensor:
        terms, count, _ = ciphertexts.shape
        accumulators = ciphertexts.new_empty((terms, count, *self._accumulator_shape))
        source, destination = ciphertexts.data_ptr(), accumulators.data_ptr()
        for shape, size in launches(terms * count, self.shapes, self._multiprocessors):
            self._blind_rotate(shape, source, destination, size)
            source += 4 * size * self._parameters.lwe_size
            destination += 4 * size * self._parameters.glwe_size * self._parameters.polynomial_size
        return self._key_switch(accumulators)

    def switch_key(self, accumulators: Tensor) -> Tensor:
        return self._key_switch(accumulators[None])

    def _blind_rotate(self, shape: Shape, source: int, destination: int, count: int) -> None:
        key, steps = self._keys[shape].data_ptr(), self._parameters.lwe_dimension
        record = _ARGUMENTS.pack(source, key, destination, count, steps)
        blocks = -(-count // shape.ciphertexts) * shape.blocks
        self._kernels[shape].launch(record, blocks, shape.threads, shape.shared_bytes)


@cache
def _kernel(source: Source, device: torch.device) -> Kernel:
    with working("Compiling the GPU's kernels, which is done once"):
        return Kernel(source, "rotate", device)


def _in_rings(spectrum: Tensor) -> Tensor:
    """Lays out the bootstrap key as the header of blind_rotate_rings.cu describes."""
    pairs = spectrum.unflatten(-1, (-1, RING_POINTS // 2, 2)).transpose(-1, -2)
    key: Tensor = pairs.new_empty(pairs.shape)
    for own in range(key.shape[1]):
        key[:, own] = pairs[:, own].roll(-own, dims=2)
    return key


def _for_tensor_cores(spectrum: Tensor) -> Tensor:
    """Lays out the bootstrap key as the header of blind_rotate_tensor.cu describes."""
    parts = torch.view_as_real(spectrum.unflatten(-1, (SQUARE_SIDE, -1, 2)))
    step, polynomial, level, output, row, pair, point, part = range(8)
    return parts.permute(step, level, row, pair, output, part, polynomial, point).contiguous()
