"""The mock can fail: each of its rules is broken once, and then kept."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress

import pytest
import torch

from tests.mock_cuda import Violation, mocked_gpus


@contextmanager
def violates(message, is_broken=True):
    with (
        pytest.raises(Violation, match=message) if is_broken else nullcontext(),
        mocked_gpus() as gpus,
    ):
        yield gpus


def finished(*shape, device="cuda:0"):
    tensor = torch.zeros(shape, device=device)
    torch.cuda.synchronize(device)
    return tensor


def test_tensors_keep_their_device_and_values(mock_gpus):
    x = torch.tensor([1.0, 2.0], device="cuda:1", requires_grad=True)
    y = torch.nn.functional.pad(x.to("cuda:2") ** 2, (0, 1))
    y[1:].sum().backward()
    assert [str(each.device) for each in (y, y.new_ones(1), x.grad)] == ["cuda:2"] * 2 + ["cuda:1"]
    assert (y.tolist(), x.grad.tolist()) == ([1, 4, 0], [0, 4])
    assert x.to("cuda:1") is x
    assert x.cpu().is_cpu
    with torch.cuda.device(3), torch.inference_mode():
        assert torch.ones(2, 2, device="cuda").T.reshape(-1).device.index == 3
    copies = [(work.name, work.nbytes) for work in mock_gpus.log if " to " in work.name]
    assert copies[:3] == [("cpu to cuda:1", 8), ("cuda:1 to cuda:2", 8), ("cuda:2 to cuda:1", 8)]


def test_nothing_of_the_mock_outlives_it():
    before = dict(vars(torch)), dict(vars(torch.Tensor)), dict(vars(torch.cuda))
    with mocked_gpus():
        tensor = torch.ones(1, device="cuda:1")
    assert (dict(vars(torch)), dict(vars(torch.Tensor)), dict(vars(torch.cuda))) == before
    assert tensor.is_cpu
    assert not torch._C._len_torch_dispatch_stack()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x + finished(2, device="cuda:2"), "add got tensors on cuda:1 and cuda:2"),
        (lambda x: x * torch.ones(2), "mul got tensors on cpu and cuda:1"),
        (lambda x: x * finished(device="cuda:2"), "mul got tensors on cuda:1 and cuda:2"),
        (lambda x: torch.zeros(()).add_(x.sum()), "add_ got tensors on cpu and cuda:1"),
        (lambda x: torch.ones(2)[x.long()], "index got tensors on cpu and cuda:1"),
        (lambda x: x.index_select(0, torch.tensor([0])), "got tensors on cpu and cuda:1"),
        (lambda x: x.numpy(), "NumPy got a tensor on cuda:1"),
    ],
)
def test_mixed_devices(call, message):
    with violates(message):
        x = finished(2, device="cuda:1")
        x[torch.tensor([0])] = x[[1]] * torch.tensor(2.0)  # The host may give indices and scalars.
        call(x)


@pytest.mark.parametrize("is_broken", [True, False])
@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.empty(1, device="cuda"),
        lambda: torch.cuda.Event().record(),
        lambda: torch.cuda.Stream(),
        lambda: torch.cuda.synchronize(),
    ],
)
def test_a_new_thread_is_on_the_wrong_device(call, is_broken):
    with violates("cuda:0 is not this test's to use", is_broken) as gpus:
        gpus.forbidden = {0}
        torch.cuda.set_device(1)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(call).result() if is_broken else call()


def test_an_event_stays_with_its_device():
    with violates("An event of cuda:0 is recorded on the default stream of cuda:1"):
        torch.cuda.current_stream(1).record_event(torch.cuda.current_stream(0).record_event())


ORDERS = {
    "none": lambda first, second: None,
    "backward": lambda first, second: first.wait_stream(second),
    "another device": lambda first, second: torch.cuda.synchronize(1),
    "stream": lambda first, second: second.wait_stream(first),
    "host": lambda first, second: first.synchronize(),
    "a result": lambda first, second: torch.ones(1, device="cuda").item(),
    "a peer copy": lambda first, second: (
        torch.ones(1, device="cuda").to("cuda:1"),
        second.wait_stream(torch.cuda.current_stream(1)),
    ),
}
USES = {"read": torch.sum, "write": torch.Tensor.zero_}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("uses", ["write read", "read write", "write write", "read read"])
def test_two_streams_need_an_order(uses, order):
    earlier, later = uses.split()
    is_race = "write" in uses and order in ("none", "backward", "another device")
    with violates(f"{later}s on stream .* after the {earlier} by .*test_rules.py", is_race):
        tensor, side = finished(4), torch.cuda.Stream()
        USES[earlier](tensor)
        ORDERS[order](torch.cuda.current_stream(), side)
        with torch.cuda.stream(side):
            USES[later](tensor)
        torch.cuda.synchronize()


def test_an_event_covers_only_what_came_before_it():
    with violates("not ordered after the write by fill_"):
        tensor, side = finished(4), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        tensor.fill_(1)
        with torch.cuda.stream(side):
            tensor.sum()


@pytest.mark.parametrize("seed", range(20))
def test_only_views_with_common_elements_race(seed):
    generator = torch.Generator().manual_seed(seed)
    cuts = torch.randint(3, (2, 2, 2), generator=generator).tolist()
    first, second = (tuple(slice(start, None, step + 2) for start, step in cut) for cut in cuts)
    covered = torch.zeros(5, 6, dtype=torch.bool)
    covered[first] = True
    with violates("not ordered", covered[second].any()):
        tensor = finished(5, 6)
        tensor[first].zero_()
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor[second].zero_()


@pytest.mark.parametrize("cure", [None, "record_stream", "wait"])
def test_memory_that_is_freed_under_another_stream(cure):
    with violates("may reuse freed memory of the default stream .* which sum", cure is None):
        tensor, side = finished(4), torch.cuda.Stream()
        with torch.cuda.stream(side):
            tensor.sum()
        if cure == "record_stream":
            tensor.record_stream(side)
        del tensor
        if cure == "wait":
            torch.cuda.current_stream().wait_stream(side)
        torch.empty(4, device="cuda")


def test_new_memory_may_still_be_in_use_on_its_own_stream():
    with violates("uses new memory of the default stream"):
        torch.ones(4, device="cuda")
        tensor = torch.empty(4, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor.zero_()


@pytest.mark.parametrize("is_broken", [True, False])
@pytest.mark.parametrize("direction", ["up", "down"])
def test_the_host_waits_for_copies_of_pinned_memory(direction, is_broken):
    with violates("writes on the host, but is not ordered", is_broken):
        pinned, tensor = torch.zeros(4, pin_memory=True), finished(4)
        target, source = (tensor, pinned) if direction == "up" else (pinned, tensor)
        target.copy_(source, non_blocking=is_broken)
        pinned.add_(1)


def test_a_violation_cannot_be_swallowed():
    with violates("NumPy"), suppress(Exception):
        finished(1).numpy()
