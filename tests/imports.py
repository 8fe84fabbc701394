"""Starting processes quickly. The garbage collector takes a third of a short one's time."""

import gc
from contextlib import contextmanager

# The same for a program given as text, which may run where `tests` cannot be imported.
IMPORT_TORCH = "import gc; gc.disable(); import torch; gc.freeze(); gc.enable()\n"


@contextmanager
def uncollected():
    """No collection walks what the block imports. Later objects are collected as usual."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
