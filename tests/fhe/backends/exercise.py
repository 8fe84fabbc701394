"""Runs every kernel on a ragged batch, for compute-sanitizer."""

import sys

import torch

from inspan import fhe
from inspan.fhe.backends.cuda import CudaBackend
from tests.fhe.pairs import shortened

if __name__ == "__main__":
    if "initcheck" in sys.argv:  # it does not see what cuBLASLt writes by Hopper's bulk copies
        torch._int_mm = lambda a, b, out: out.copy_(a.cpu().int() @ b.cpu().int())
    device = torch.device("cuda:0")
    for parameters in fhe.DEFAULT, fhe.LOW_FAILURE:
        backend = CudaBackend(shortened(parameters, 4)[1]._material, device)
        samples = torch.randint(-(1 << 31), 1 << 31, (2, 5, 5), dtype=torch.int32).to(device)
        results = []
        for shape in backend.shapes:
            backend.shapes = [shape]
            results.append(backend.bootstrap(samples).cpu())
        assert all(torch.equal(result, results[0]) for result in results)
    print("exercised")
