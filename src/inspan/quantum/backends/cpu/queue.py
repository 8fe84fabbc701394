"""Memory and kernel calls on the CPU: made at once, or recorded for a replay."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from inspan.core.cpu.simd import aligned_empty
from inspan.core.cpu.threads import spread
from inspan.core.member import checkpoint
from inspan.quantum.backends.protocol import Fence, NoFence

# Fewer amplitudes than this are done before a second thread wakes.
MIN_THREADED_AMPLITUDES = 1 << 14


class CpuQueue:
    device = torch.device("cpu")
    held: list[torch.Tensor]

    def __init__(self, dtype: torch.dtype) -> None:
        self._complex = np.dtype(np.complex128 if dtype == torch.complex128 else np.complex64)
        self._real = np.dtype(f"f{dtype.itemsize // 2}")
        self._recorded: list[Callable[[], object]] | None = None

    def empty(self, shape: tuple[int, ...]) -> torch.Tensor:
        # Unlike torch, NumPy asks for huge pages, which fault in far sooner.
        return self._hold(aligned_empty(shape, self._complex))

    def reals(self, shape: tuple[int, ...]) -> torch.Tensor:
        return self._hold(np.empty(shape, self._real))

    def numbers(self, shape: tuple[int, ...]) -> torch.Tensor:
        return self._hold(np.empty(shape))

    def copy_now(self, source: torch.Tensor, target: torch.Tensor) -> None:
        target.copy_(source)

    def staging(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        return self._hold(np.empty(size, f"f{dtype.itemsize}"))

    def clear(self, states: torch.Tensor) -> None:
        self._call(states.numpy().fill, 0)

    def copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        self._call(np.copyto, target.numpy(), source.numpy())

    def without_waits(self) -> Self:
        return self

    def recorder(self) -> Self:
        recorder = copy.copy(self)
        recorder._recorded, recorder.held = [], []
        return recorder

    def replay(self) -> Callable[[], None]:
        calls, self._recorded = self._recorded or [], []

        def replay() -> None:
            for call in calls:
                call()

        return replay

    def fence(self, guarded: object) -> Fence:
        return NoFence()

    def stream(self) -> int | None:
        return 0

    def _hold(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        if self._recorded is not None:
            self.held.append(tensor)
        return tensor

    def _call(self, function: Callable[..., object], *arguments: Any) -> None:
        if self._recorded is None:
            checkpoint()
            function(*arguments)
        else:
            self._recorded.append(partial(function, *arguments))

    def _run(self, kernel: Any, units: int, amplitudes: int, *arguments: Any) -> None:
        """Calls `kernel(*arguments, first, end)` for all units. `amplitudes` measures the work."""
        if amplitudes >= MIN_THREADED_AMPLITUDES and units > 1:
            self._call(spread, partial(kernel, *arguments), units)
        else:
            self._call(kernel, *arguments, 0, units)

    def _add_up(self, parts: np.ndarray, axis: int, total: np.ndarray) -> None:
        self._call(np.add.reduce, parts, axis, parts.dtype, total)
