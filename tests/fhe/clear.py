"""An evaluator whose bootstrap is only the sign, so that thousands of circuits can run quickly.

Its ciphertexts are those of the tests' key, and all but the rotation is the product's own code.
"""

import torch

from inspan import fhe
from inspan.fhe.parameters import EIGHTH
from inspan.fhe.runtime.partition import Speed
from tests.fhe.pairs import pair


class Inline:
    """A team of the caller alone, since thousands of tiny batches would wait for a thread."""

    size, rank, device = 1, 0, torch.device("cpu")

    def map(self, fn, items):
        return [fn(item, self.device) for item in items]

    def run(self, fn):
        return [fn(self)]


class Signs:
    bytes_per_rotation = 0

    def __init__(self):
        self.batches = []

    def wave(self):
        return 1 << 14

    def bootstrap(self, ciphertexts):
        self.batches.append(ciphertexts.shape[1])
        key = torch.from_numpy(pair()[0]._lwe_key).int()
        phases = ciphertexts[..., -1] - (ciphertexts[..., :-1] * key).sum(-1, dtype=torch.int32)
        results = torch.zeros_like(ciphertexts[0])
        results[:, -1] = torch.where((phases > 0).any(0), EIGHTH, -EIGHTH)
        return results


def clear_evaluator(shallow=False):
    """With its back end. `shallow` gives it the latency that makes it choose such circuits."""
    evaluator, backend = fhe.Evaluator(pair()[1], Inline()), Signs()
    evaluator._scheduler._backend_on = lambda device: backend
    evaluator._scheduler._speeds = [Speed(latency=1e9 * shallow, throughput=1, wave=1 << 62)]
    return evaluator, backend
