"""The sizes of encrypted arrays, and refusing those that cannot fit before any work starts."""

import torch

from inspan.core import memory
from inspan.core.devices import HOST, gpus
from inspan.core.errors import OutOfMemoryError
from inspan.core.out_of_memory import SMALL_BYTES, require_host_memory
from inspan.fhe.parameters import Parameters

MAX_BITS = 1 << 31
USE_FEWER = "Work on fewer at a time."


def size_in_bytes(parameters: Parameters, count: int) -> int:
    """The size of `count` LWE ciphertexts."""
    return 4 * parameters.lwe_size * count


def check_count(count: int) -> None:
    if count > MAX_BITS:
        raise OutOfMemoryError(
            f"An encrypted array holds at most {MAX_BITS:,} bits, but this would have {count:,}."
        )


def require_host_capacity(parameters: Parameters, count: int) -> None:
    """Refuses `count` ciphertexts unless they fit in the host's free memory."""
    require_host_memory(size_in_bytes(parameters, count), f"{count:,} encrypted bits", USE_FEWER)


def require_capacity(parameters: Parameters, count: int) -> None:
    """Refuses `count` ciphertexts unless they could fit in the host and its GPUs together.

    Callers ask before they expand indices or plain operands, which could exhaust memory too.
    """
    size = size_in_bytes(parameters, count)
    if size <= SMALL_BYTES:  # nearly every call comes here, so small ones must stay cheap
        return
    check_count(count)
    try:
        require_host_capacity(parameters, count)
    except OutOfMemoryError:  # results may also stay on the GPUs that compute them
        cards = (torch.get_device_module(each).get_device_properties(each) for each in gpus())
        if size > memory.memory_of(HOST).free + sum(card.total_memory for card in cards):
            raise
