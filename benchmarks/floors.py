"""The least time that a workload's bytes and operations need, at rates that are measured too."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from inspan.core import transfer

_TRIES = 8


class Ceilings(NamedTuple):
    bytes_a_second: float  # read and written, in a large copy
    flops: float  # in a large matrix product

    def floor(self, moved_bytes: float, operations: float) -> float:
        return max(moved_bytes / self.bytes_a_second, operations / self.flops)


def ceilings_of(device: torch.device, dtype: torch.dtype) -> Ceilings:
    def best(work: Callable[[], object]) -> float:
        seconds = []
        for _ in range(_TRIES):
            transfer.finish(device)
            start = time.perf_counter()
            for _ in range(4):
                work()
            transfer.finish(device)
            seconds.append((time.perf_counter() - start) / 4)
        return min(seconds)

    side, copied = (1536, 256 << 20) if device.type == "cpu" else (8192, 2 << 30)
    source, target = torch.ones((2, copied // 4), device=device)
    a, b = torch.randn((2, side, side), dtype=dtype, device=device)
    products: list[Callable[[], object]] = [lambda: a @ b]
    if device.type == "cpu":  # torch's library is slow on some makers' chips
        products.append(lambda: a.numpy() @ b.numpy())
    copy_seconds = best(lambda: target.copy_(source))
    return Ceilings(2 * copied / copy_seconds, 2 * side**3 / min(map(best, products)))


def of_linear(rows: int, inner: int, columns: int, ceilings: Ceilings) -> float:
    halves = rows * inner + inner * columns + rows * columns
    return ceilings.floor(2 * halves, 2 * rows * inner * columns)


def of_gates(count: int, parameters: Any, ceilings: Ceilings) -> float:
    """Each step transforms every digit polynomial and every product, and multiplies by the key."""
    points, outputs = parameters.polynomial_size // 2, parameters.glwe_size
    inputs, steps = outputs * parameters.bootstrap.levels, parameters.lwe_dimension
    transforms = (inputs + outputs) * 5 * points * np.log2(points)
    key_entries = inputs * outputs * points
    return ceilings.floor(16 * steps * key_entries, count * steps * (transforms + 8 * key_entries))


def of_simulation(call: Callable[[], object], device: torch.device, ceilings: Ceilings) -> float:
    """Each of the back end's primitives must touch its states once, and apply its blocks."""
    from inspan.quantum.backends import select_backend
    from inspan.quantum.scheduling.repeats import Repeats

    floors = []

    def flops_per_amplitude(sweep: Any) -> float:
        """Operations for each amplitude: a row of a complex 2 × 2 matrix, or a complex product."""
        return sum(14 / 2 ** (len(block.masks) - 1) if block.flip else 6 for block in sweep.blocks)

    def apply(sweep: Any, _: Any, state: torch.Tensor) -> tuple[float, float]:
        return 2 * state.nbytes, flops_per_amplitude(sweep) * state.numel()

    def undo(sweep: Any, _: Any, *tensors: torch.Tensor) -> tuple[float, float]:
        states = tensors[:-1]
        return 2 * sum(s.nbytes for s in states), flops_per_amplitude(sweep) * sum(
            s.numel() for s in states
        )

    def observe(
        terms: Any, _: Any, state: torch.Tensor, image: Any, *rest: Any
    ) -> tuple[float, float]:
        return state.nbytes * (1 + (image is not None)), 4 * len(set(terms.flips)) * state.numel()

    def touch(halves: Any, states: torch.Tensor) -> tuple[float, float]:
        return states.nbytes, 6 * states.numel()

    def counted(original: Callable[..., Any], count: Callable[..., Any]) -> Callable[..., Any]:
        def primitive(*arguments: Any) -> Any:
            floors.append(ceilings.floor(*count(*arguments)))
            return original(*arguments)

        return primitive

    backend = select_backend(device, torch.complex128, None)
    counts = {"apply": apply, "undo": undo, "observe": observe, "expand": touch, "contract": touch}
    counts["observe_terms"] = lambda *arguments: observe(*arguments, None)
    with ExitStack() as patches:
        # A replay would not call the primitives.
        patches.enter_context(mock.patch.object(Repeats, "run", return_value=None))
        for name, count in counts.items():
            patches.enter_context(
                mock.patch.object(backend, name, counted(getattr(backend, name), count))
            )
        call()
    return sum(floors)
