"""Several strict GPUs, on the CPU. Tests get them from the fixture `mock_gpus`.

Work is done at once, on host memory that carries a device's label, so results are real. Beside it,
each stream keeps a vector clock. A `Violation` is raised for:

- tensors of different devices in one operation or kernel;
- a launch, event or module under the wrong CUDA context, or under none;
- any use of a GPU that the test has put in `forbidden`;
- two uses of the same bytes, one of them a write, that no event or synchronization orders;
- an allocation that could reuse freed memory while another stream still works on it.

It does not see time, stream capture, autocast, NCCL or cuBLAS. Autograd runs in the caller's
thread, on its current streams. What one thread has synchronized counts as complete for all. Threads
are watched only if they start inside the mock, so make pools there.
"""

import gc
import sys
from contextlib import contextmanager

import pytest
import torch

from tests.mock_cuda import driver, runtime, tensors
from tests.mock_cuda.machine import Violation, machine

__all__ = ["Violation", "mocked_gpus"]

# These caches hold what depends on the kind of GPU, or on there being one.
_CACHES = {
    "inspan.core.cuda.driver": "context_of",
    "inspan.linear.backends": "select_backend",
    "inspan.quantum.backends": "select_backend",
}


@contextmanager
def mocked_gpus(count=4, kernels=False):
    """Gives the `Machine`. It fails at the end if a violation was caught and ignored.

    The GPUs pass for ROCm's, so that engines compute with their plain PyTorch back ends. With
    `kernels` they pass for NVIDIA's: the CUDA back ends then launch, but compute nothing.
    """
    if torch.cuda.is_available():
        pytest.skip("mock GPUs would share caches with real ones; set CUDA_VISIBLE_DEVICES=''")
    # Torch's compiler lists the functions that it knows on import, and must find the real ones.
    __import__("torch._dynamo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.version, "hip", None if kernels else "mock")
        for part in runtime, tensors, driver:
            part.install(patch)
        _clear_caches()
        try:
            with machine.running(count), tensors.watching():
                yield machine
        finally:
            _clear_caches()
            gc.collect()  # Graphs and events must be released while there is a driver.
    if machine.violations:
        raise machine.violations[0]


def _clear_caches():
    for module, name in _CACHES.items():
        if module in sys.modules:
            getattr(sys.modules[module], name).cache_clear()
