"""After one rank fails inside a collective, the group is either right or refuses all calls."""

import json

import pytest

from tests.distributed import jobs
from tests.distributed.jobs import PREAMBLE

pytestmark = pytest.mark.slow

# Rank 1 fails in a reduction of ones. All then sum hundreds, so a sum out of step shows as 101.
PROGRAM = f"""{PREAMBLE}
import itertools, json
from unittest import mock
from inspan.distributed.runtime import algorithms
from inspan.distributed.runtime.communicator import communicator_of
from inspan.distributed.transports.builtin import GpuTransport

backend, folder, is_stand_in = sys.argv[1], sys.argv[2], sys.argv[3] == "True"
world, outcomes = dist.init(backend, timeout=30), {{}}
STEPS = {{"early": ("flat_input", "sum"), "late": ("reduce_in_order", "max")}}

def outcome(value, op, async_op):
    tensor = torch.full((8,), value, device=world.device)[::2]
    try:
        if work := dist.all_reduce(tensor, op, group, async_op):
            work.wait()
    except Exception as error:
        return type(error).__name__
    return tensor.unique().tolist()

for check, when, async_op in itertools.product([True, False], STEPS, [False, True]):
    dist.init(check=check)
    group = dist.new_group(timeout=2 if is_stand_in else 20)
    if is_stand_in:
        communicator_of(group).gpu_transports["cpu"] = GpuTransport(group, "nccl", "cpu")
    step, op = STEPS[when]
    fault = ZeroDivisionError if world.rank == 1 else getattr(algorithms, step)
    with mock.patch.object(algorithms, step, side_effect=fault):
        first = outcome(1.0, op, async_op)
    outcomes[f"{{check}} {{when}} {{async_op}}"] = [first, outcome(100.0, "sum", async_op)]
    dist.barrier()
with open(os.path.join(folder, str(world.rank)), "w") as file:
    json.dump(outcomes, file)
dist.barrier()
os._exit(0)  # a failed MPI group ends its job with an error
"""
JOBS = {
    "shared memory": ("gloo", False, {}),
    "gloo": ("gloo", False, {"INSPAN_NO_SHARED_MEMORY": 1}),
    "mpi": ("mpi", False, {}),
    "ccl": ("ccl", False, {}),
    "the path of NCCL, over Gloo": ("gloo", True, {}),
}


@pytest.mark.parametrize("transport", JOBS)
def test_no_sum_pairs_with_the_wrong_call(transport, tmp_path):
    backend, is_stand_in, variables = JOBS[transport]
    launcher = "spawn" if backend == "gloo" else "mpiexec"
    ends = jobs.run(["-c", PROGRAM, backend, tmp_path, is_stand_in], 2, launcher, **variables)
    assert len([*tmp_path.iterdir()]) == 2, ends
    for rank in range(2):
        outcomes = json.loads((tmp_path / str(rank)).read_text())
        assert len(outcomes) == 8
        for case, seen in outcomes.items():
            is_told = case.startswith("True early")
            others = "MismatchError" if is_told else "CommunicationError"
            then = [200.0] if is_told else "CommunicationError"
            assert seen == ["ZeroDivisionError" if rank else others, then], (rank, case)
