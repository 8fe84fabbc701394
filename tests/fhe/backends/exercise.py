"""Runs every kernel on a ragged batch, for compute-sanitizer."""

import sys
from unittest.mock import patch

import torch

from inspan import fhe
from inspan.fhe.backends.cuda import CudaBackend, shapes
from tests.fhe.pairs import shortened


def by_each_shape(cloud, ciphertexts):
    """A card with clusters also runs the shape that it leaves to those with slow FP64."""

    def with_that_shape(parameters, architecture, shared_bytes):
        others = [shapes.cluster(parameters)] if architecture >= 90 else []
        return [*shapes.shapes_for(parameters, architecture, shared_bytes), *others]

    with patch("inspan.fhe.backends.cuda.shapes_for", with_that_shape):
        backend = CudaBackend(cloud._evaluation_keys, ciphertexts.device)
    for shape in backend.shapes:
        backend.shapes = [shape]
        yield shape, backend.bootstrap(ciphertexts)


if __name__ == "__main__":
    if "initcheck" in sys.argv:  # it does not see what cuBLASLt writes by Hopper's bulk copies
        torch._int_mm = lambda a, b, out: out.copy_(a.cpu().int() @ b.cpu().int())
    device = torch.device("cuda:0")
    for parameters in fhe.DEFAULT, fhe.LOW_FAILURE:
        ciphertexts = torch.randint(-(1 << 31), 1 << 31, (2, 5, 5), dtype=torch.int32).to(device)
        results = [
            each.cpu() for _, each in by_each_shape(shortened(parameters, 4)[1], ciphertexts)
        ]
        assert all(torch.equal(result, results[0]) for result in results)
    print("exercised")
