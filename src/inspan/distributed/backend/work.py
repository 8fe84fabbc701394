"""The `Work` that the back end gives to torch, whose C++ waits for it too."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch.distributed import Work
from torch.futures import Future

from inspan.distributed.runtime.work import Handle


class BackendWork(Work):
    """Stands for some handles. A blocking call is complete already, and has none."""

    def __init__(self, handles: list[Handle], tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.handles, self._tensors = handles, tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        for handle in self.handles:
            handle.wait(timeout)
        return True

    def is_completed(self) -> bool:
        return all(handle.is_completed() for handle in self.handles)

    def is_success(self) -> bool:
        return all(handle.is_success() for handle in self.handles)

    def exception(self) -> BaseException | None:
        return next(filter(None, (handle.exception() for handle in self.handles)), None)

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self._tensors)

    def get_future(self) -> Future[Any]:
        """A handle's future holds an error as its value, which DDP would read as tensors.

        One that is raised in a callback is an error to C++ too.
        """
        if len(self.handles) == 1:
            return self.handles[0].get_future().then(lambda done: done.value())
        future: Future[Any] = Future(devices=[*{t.device for t in self._tensors if not t.is_cpu}])
        future.set_result(self.result())
        return future

    def source_rank(self) -> int:
        return self.handles[0].source_rank()

    _source_rank = source_rank
