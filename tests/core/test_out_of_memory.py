import weakref

import pytest
import torch

import inspan
from inspan.core import memory
from inspan.core.out_of_memory import require_host_memory, retry_in_parts


def halves(work):
    return [work[: len(work) // 2], work[len(work) // 2 :]] if len(work) > 1 else []


def test_work_is_halved_until_it_fits_and_failed_attempts_are_freed():
    tensors = []

    def attempt(work):
        assert not any(each() is not None for each in tensors)
        tensor = torch.zeros(1)
        tensors.append(weakref.ref(tensor))
        if len(work) > 3:
            raise torch.OutOfMemoryError
        return sum(work)

    done = list(retry_in_parts(attempt, range(10), halves))
    assert done == [(range(2), 1), (range(2, 5), 9), (range(5, 7), 11), (range(7, 10), 24)]


@pytest.mark.parametrize(
    ("raised", "seen", "attempts"),
    [(MemoryError(), inspan.OutOfMemoryError, 3), (RuntimeError("other"), RuntimeError, 1)],
)
def test_an_error_stands_if_nothing_smaller_can_help(raised, seen, attempts):
    tried = []

    def attempt(work):
        tried.append(work)
        raise raised

    with pytest.raises(seen):
        list(retry_in_parts(attempt, range(4), halves))
    assert len(tried) == attempts


def test_a_refusal_names_both_sizes(monkeypatch):
    monkeypatch.setattr(memory, "memory_of", lambda _: memory.Memory(1 << 30, 1 << 31))
    require_host_memory(1 << 30, "The table")
    with pytest.raises(inspan.OutOfMemoryError, match=r"The table .* 2 GiB .* has 1 GiB .* Wait\."):
        require_host_memory(1 << 31, "The table", "Wait.")
