"""Memory and launches on a GPU: queued at once, or recorded for a graph."""

import copy
from collections.abc import Callable
from typing import Self

import numpy as np
import torch

from inspan.core.cuda.driver import call, context_of
from inspan.core.cuda.graphs import Graph, StreamFence
from inspan.core.cuda.launch import Argument, Kernel, Launch
from inspan.core.member import checkpoint
from inspan.quantum.backends.cuda.sources import source_of
from inspan.quantum.backends.protocol import Fence

_ALIGNMENT = 16


class CudaQueue:
    """Primitives must allocate and launch through this, or a replay would leave their work out."""

    held: list[torch.Tensor]

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self._dtype = dtype
        self._context = context_of(device)
        self._kernels: dict[str, Kernel] = {}
        self._recorded: list[Launch] | None = None
        self._may_wait = True

    def empty(self, shape: tuple[int, ...]) -> torch.Tensor:
        return self._allocate(shape, self._dtype)

    def reals(self, shape: tuple[int, ...]) -> torch.Tensor:
        return self._allocate(shape, self._dtype.to_real())

    def numbers(self, shape: tuple[int, ...]) -> torch.Tensor:
        return self._allocate(shape, torch.float64)

    def staging(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        self.held.append(torch.empty(max(size, 1), dtype=dtype, device="cpu", pin_memory=True))
        return self.held[-1][:size]

    def copy_now(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """The driver's copy takes less host time than torch's."""
        is_alike = source.dtype is target.dtype and source.shape == target.shape
        is_here = source.device == self.device == target.device
        if is_alike and is_here and source.is_contiguous() and target.is_contiguous():
            arguments = target.data_ptr(), source.data_ptr(), source.nbytes, self._context.stream()
            self._context.run(call, "cuMemcpyDtoDAsync", *arguments)
        else:
            target.copy_(source)

    def without_waits(self) -> Self:
        backend = copy.copy(self)
        backend._may_wait = False
        return backend

    def recorder(self) -> Self:
        recorder = self.without_waits()
        recorder._recorded, recorder.held = [], []
        return recorder

    def replay(self) -> Callable[[], None]:
        launches, self._recorded = self._recorded or [], []
        return Graph(self.device, launches)

    def fence(self, guarded: object) -> Fence:
        return StreamFence(self.device, guarded)

    def stream(self) -> int | None:
        return None if self._context.is_capturing() else self._context.stream()

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        if self._recorded is not None:
            self.held.append(tensor)
        return tensor

    def _upload(self, *tables: np.ndarray) -> list[torch.Tensor]:
        """Their bytes, in one blocking copy, so that members on other streams may use them."""
        parts = [table.tobytes() + bytes(-table.nbytes % _ALIGNMENT) for table in tables]
        joined = torch.from_numpy(np.frombuffer(bytearray().join(parts), np.uint8))
        return list(joined.to(self.device).split_with_sizes([len(part) for part in parts]))

    def _kernel(self, file: str, name: str) -> Kernel:
        if name not in self._kernels:
            source = source_of(file, self._dtype)
            self._kernels[name] = Kernel(source, name, self.device, starts_early=True)
        return self._kernels[name]

    def _queue(
        self,
        kernel: Kernel,
        *arguments: Argument,
        blocks: int,
        threads: int,
        shared_bytes: int = 0,
        reads: object = None,
    ) -> None:
        """`reads` holds the tensors whose addresses are in records among the arguments."""
        checkpoint()
        launch = kernel.prepare(
            *arguments, blocks=blocks, threads=threads, shared_bytes=shared_bytes
        )
        if self._recorded is None:
            launch()
        else:
            self._recorded.append(launch._replace(memory=(launch.memory, reads)))
