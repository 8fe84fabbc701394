"""Members that run out of memory, or fail for good."""

import itertools

import pytest
import torch

from inspan import Pool
from inspan.core.memory import Memory
from inspan.quantum.backends import select_backend
from inspan.quantum.statevector import states
from tests.failures import break_down, failing_member
from tests.quantum import programs

pytestmark = pytest.mark.usefixtures("partition_small_jobs")


def kinds_of(devices):
    return {type(select_backend(device, torch.complex128)) for device in Pool(devices).devices}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("program", [programs.jacobian, programs.batch, programs.samples])
def test_memory_that_vanishes_makes_the_chunks_smaller(program, device, monkeypatch):
    (kind,), refused = kinds_of(device), []
    empty = kind.empty

    def scarce(self, shape):
        if torch.Size(shape[:-1]).numel() > 2:
            refused.append(shape)
            return empty(self, (1 << 44,))  # so that the allocator's own error is raised
        return empty(self, shape)

    monkeypatch.setattr(kind, "empty", scarce)
    programs.assert_as_on_one_device(program, devices=device)
    assert refused


def test_no_memory_for_the_smallest_chunk_is_an_error(monkeypatch):
    monkeypatch.setattr(
        states, "initial_states", lambda *_: torch.empty(1 << 60, dtype=torch.uint8)
    )
    with pytest.raises(RuntimeError, match="allocate"):
        programs.assert_as_on_one_device(programs.batch, devices="cpu,cpu")


@pytest.mark.parametrize(
    ("program", "method", "calls_before"),
    [(programs.jacobian, "undo", 0), (programs.batch, "observe", 0), (programs.tapes, "expand", 1)],
)
def test_the_others_take_over_from_a_member_that_fails(devices, program, method, calls_before):
    if len(devices) == 1:
        pytest.skip("has no others")
    with (
        failing_member(0, kinds_of(devices), method, calls_before) as failures,
        pytest.warns(RuntimeWarning, match=f"{devices[0]} failed with RuntimeError: it broke"),
    ):
        programs.assert_right_until(lambda: failures, program, devices=devices)


def test_a_member_that_cannot_say_what_it_has_free_is_left_out(limit_memory, monkeypatch):
    def memory_of(device):
        return next(answers)()

    limit_memory(0)
    answers = itertools.cycle([lambda: Memory(1 << 30, 1 << 30), break_down])
    monkeypatch.setattr("inspan.quantum.scheduling.memory.memory_of", memory_of)
    with pytest.warns(RuntimeWarning, match="take its share"):
        programs.assert_as_on_one_device(programs.batch, devices="cpu,cpu")
    with pytest.raises(RuntimeError, match=r"needs every member. Member 1 on cpu .* it broke"):
        programs.assert_as_on_one_device(programs.batch, devices="cpu,cpu", shard=True)
