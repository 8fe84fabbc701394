"""What the fork server does once, for all of its children. It loads none of Inspan's kernels."""

import gc
from importlib import import_module

import numba

for module in "tests.stress.workloads", "inspan.quantum.plugin.device", "inspan.core.cpu.jit":
    import_module(module)
numba.njit(lambda x: x + 1)(1)  # Numba sets itself up at its first compilation
gc.freeze()  # or each child's collector would copy the whole heap
