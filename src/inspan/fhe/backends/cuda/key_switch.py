"""Sample extraction and the key switch on a GPU: key_switch.cu around torch's int8 GEMM."""

import struct

import torch
from torch import Tensor
from torch.nn import functional

from inspan.core.cuda.launch import Kernel
from inspan.core.cuda.nvrtc import Source
from inspan.fhe.backends.cuda.shapes import source_of
from inspan.fhe.parameters import Parameters
from inspan.fhe.scheme.evaluation_keys import EvaluationKeys

_THREADS = 256
_ROW_MULTIPLE = 32  # cuBLASLt refuses an int8 GEMM with few rows
_WORD_MULTIPLE = 4  # cuBLASLt is slow unless the rows of bytes are aligned
_BYTE_HALVES = 0x80808080 - (1 << 32)
_ARGUMENTS = struct.Struct("4P4i")


def source(parameters: Parameters) -> Source:
    return source_of("key_switch.cu", parameters, parameters.key_switch)


class KeySwitch:
    def __init__(self, key: EvaluationKeys, device: torch.device) -> None:
        self._words = key.parameters.lwe_size
        self._decompose, self._recombine = (
            Kernel(source(key.parameters), name, device) for name in ("decompose", "recombine")
        )
        self.max_shared_bytes = self._decompose.max_shared_bytes
        words = key.key_switch_key().flatten(0, 1).to(device)
        words = functional.pad(words, (0, -self._words % _WORD_MULTIPLE))
        signed_bytes = ((words + _BYTE_HALVES) ^ _BYTE_HALVES).view(torch.int8)
        self._key = signed_bytes.T.contiguous().T  # the one layout that every card supports
        digits, sums = self._key.shape
        self.bytes_per_ciphertext = digits + 4 * sums + 4 * self._words

    def __call__(self, accumulators: Tensor) -> Tensor:
        """Adds accumulators [term, count, k + 1, N] over terms, and returns LWE ciphertexts."""
        terms, count = accumulators.shape[:2]
        inner, columns = self._key.shape
        digits = self._key.new_empty((count + -count % _ROW_MULTIPLE, inner))
        products = accumulators.new_empty((len(digits), columns))
        ciphertexts = accumulators.new_empty((count, self._words))
        addresses = (tensor.data_ptr() for tensor in (accumulators, digits, products, ciphertexts))
        record = _ARGUMENTS.pack(*addresses, terms, count, self._words, columns // 4)
        self._decompose.launch(record, len(digits), _THREADS)
        torch._int_mm(digits, self._key, out=products)
        self._recombine.launch(record, count, _THREADS)
        return ciphertexts
