"""Making a member of a team fail."""

import itertools
from contextlib import contextmanager
from functools import partialmethod

import pytest
import torch.distributed

from inspan.core.member import current_task


def own_rank():
    context = current_task()
    return context.member.rank if context else torch.distributed.get_rank()


def break_down():
    raise RuntimeError("it broke")


@contextmanager
def failing_member(rank, classes, method, calls_before=0, fail=break_down):
    """`method` works so many times on that rank, or on all, and then never. Gives the failures."""
    calls, failures = itertools.count(), []

    def faulty(self, original, *arguments):
        if rank in (None, own_rank()) and next(calls) >= calls_before:
            failures.append(own_rank())
            fail()
        return original(self, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        for each in classes:
            patch.setattr(each, method, partialmethod(faulty, getattr(each, method)))
        yield failures
