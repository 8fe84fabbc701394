"""Runs in each process that a test starts. The garbage collector takes a third of a short one's
time, walking what torch and PennyLane import. So what is alive during large imports is frozen.
Later objects are collected as usual.
"""

import gc
import sys

_MANY_MODULES = 20
_modules = len(sys.modules)


def _freeze_imports(phase, details):
    global _modules
    if phase == "start" and len(sys.modules) > _modules + _MANY_MODULES:
        _modules = len(sys.modules)
        gc.freeze()


gc.callbacks.append(_freeze_imports)
