"""Calls that run on a side stream."""

import pytest
import torch

from inspan.distributed.backend.work import BackendWork
from inspan.distributed.runtime.work import Handle, on_side_stream


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("view", "expected"),
    [(torch.detach, 1 + 2j), (torch.conj, 1 - 2j), (torch._neg_view, -1 - 2j)],
    ids=["plain", "conj", "neg"],
)
def test_an_input_may_be_dropped_while_it_is_in_flight(view, expected):
    def full(value):
        return torch.full((1 << 16,), value, device="cuda:0")

    def job():
        torch.cuda._sleep(200_000_000)
        output.copy_(inputs.pop())

    output = full(0j).copy_(view(full(0j)))  # loading a kernel would wait for the stream
    before = torch.cuda.memory_allocated()
    inputs = [view(full(1 + 2j))]
    handle = on_side_stream(job, inputs, [output], stream_key=None)
    newcomers = [full(7j) for _ in range(64)]
    handle.wait()
    assert (output == expected).all()
    del newcomers
    assert torch.cuda.memory_allocated() == before


def test_the_future_of_a_work_that_has_ended_has_its_value(monkeypatch):
    """DDP's `join` reads it at once, while the queue's thread may still be about to set it."""
    handle, values = Handle([total := torch.ones(1)], total.device), []
    work = BackendWork([handle], handle.tensors)

    def just_before(_):
        assert work.wait()
        values.append((future := work.get_future()).done() and future.value())

    monkeypatch.setattr(handle._future, "set_result", just_before)
    handle._complete(lambda: None)
    assert values == [[total]]
