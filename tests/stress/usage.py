"""What this process holds, and how that grows over many calls."""

import ctypes
import gc
import os
import re
import subprocess
import sys
import threading
from itertools import pairwise

import psutil
import torch

from tests.stress.sizes import STRESSES_GPUS

WINDOWS = 4

# Growth for each call that counts as a leak: in bytes, but for the first three.
_LIMITS = {"objects": 0.75, "threads": 0.5, "files": 0.5, "heap": 256, "resident": 2048}
_LIMITS |= dict.fromkeys(["device allocated", "device reserved", "device used"], 256)


class _MallocInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    ]


def usage(device):
    sys._clear_type_cache()  # it keeps thousands of names alive, and fills slowly
    gc.collect()
    process, libc = psutil.Process(), ctypes.CDLL(None)
    held = {"objects": sys.getallocatedblocks(), "threads": threading.active_count()}
    held["files"] = process.num_fds()
    if hasattr(libc, "mallinfo2"):  # it sees leaks that are too small to move the resident size
        libc.mallinfo2.restype = _MallocInfo
        libc.malloc_trim(0)
        heap = libc.mallinfo2()
        held["heap"] = heap.uordblks + heap.hblkhd
    memory = process.memory_info()
    held["resident"] = memory.rss - memory.shared  # the pages of libraries come and go
    if device != "cpu":
        torch.cuda.synchronize(device)
        held["device allocated"] = torch.cuda.memory_allocated(device)
        held["device reserved"] = torch.cuda.memory_reserved(device)
        if STRESSES_GPUS:
            held["device used"] = _used_on(device)
    return held


def _used_on(device):
    """With what the driver holds. A container may hide whose it is: then all processes count."""
    query = "nvidia-smi --query-compute-apps=pid,used_memory --format=csv,noheader,nounits"
    listing = subprocess.check_output(query.split(), text=True)
    if own := re.findall(rf"^{os.getpid()}, (\d+)$", listing, re.MULTILINE):
        return sum(map(int, own)) << 20
    free, total = torch.cuda.mem_get_info(device)
    return total - free


def readings(call, device, warm_up, calls):
    """For each kind of usage: its level after the warm-up, and after each window of calls."""
    gc.freeze()  # or each collection would walk all of torch and PennyLane
    try:
        levels, done = [], 0
        for window in range(WINDOWS + 1):
            end = warm_up + calls * window // WINDOWS
            for index in range(done, end):
                call(index)
            levels.append(usage(device))
            done = end
    finally:
        gc.unfreeze()
        gc.collect()
        gc.freeze()  # as conftest.py had it
    return {kind: [level[kind] for level in levels] for kind in levels[0]}


def leaks(levels, calls):
    """The kinds that grow in every window. What a cache or an allocator takes once does not."""
    return {
        kind
        for kind, series in levels.items()
        if min(b - a for a, b in pairwise(series)) > _LIMITS[kind] * calls / WINDOWS
    }
