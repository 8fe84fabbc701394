"""The `Work` that the back end gives to torch, whose C++ waits for it too."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch.distributed import DistError, Work
from torch.futures import Future

from inspan.distributed.runtime.work import Handle


class BackendWork(Work):
    """Stands for some handles. A blocking call is complete already, and has none."""

    def __init__(self, handles: list[Handle], tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.handles, self._tensors = handles, tensors
        self.followers: Sequence[BackendWork] = ()  # the rest of a batch that this one leads

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            for handle in self.handles:
                handle.wait(timeout)
        except TimeoutError as error:  # code that was written for torch expects its error
            raise DistError(error) from None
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
        if len(self.handles) == 1:  # Its future, unlike a wait, holds up no stream.
            own = self.handles[0].get_future()
            if not self.is_success():
                return own.then(lambda done: done.value())
            if own.done():  # It ends just after its handle, and DDP reads it without waiting.
                return own
        future: Future[Any] = Future(devices=[*{t.device for t in self._tensors if not t.is_cpu}])
        future.set_result(self.result())
        return future

    def source_rank(self) -> int:
        return self.handles[0].source_rank()

    _source_rank = source_rank


class DeferredWork(BackendWork):
    """A message in a coalescing block. The block's end starts it, and fills in `handles`."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.handles:
            raise RuntimeError(
                "This message has not started, since its coalescing block has not ended. If an "
                "error left that block, the group can no longer send."
            )
        return super().wait(timeout)
