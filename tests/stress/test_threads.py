"""Many threads on one pool, from the first call on."""

import sys
import threading
from concurrent.futures import Future

import pytest
import torch

from tests.stress.processes import PATIENCE
from tests.stress.sizes import is_full_size
from tests.stress.workloads import SHAREABLE

pytestmark = pytest.mark.slow

THREADS = 8


@pytest.fixture(autouse=True)
def frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(usual)


def run_together(pool, calls):
    """A thread for each. They are daemons, so that a deadlock does not keep pytest from ending."""
    each = 100 if is_full_size(pool.devices[0]) else 3
    start, futures = threading.Barrier(len(calls)), [Future() for _ in calls]

    def work(place):
        start.wait()
        try:
            for index in range(place * each, (place + 1) * each):
                calls[place](index)
            futures[place].set_result(None)
        except BaseException as error:
            futures[place].set_exception(error)

    for place in range(len(calls)):
        threading.Thread(target=work, args=(place,), daemon=True).start()
    for future in futures:
        future.result(PATIENCE)


def all_engines(pool):
    calls = {name: workload(pool) for name, workload in SHAREABLE.items()}
    calls["jit"](0)  # PennyLane would put the gates of other threads' tapes into its trace.
    return list(calls.values())


@pytest.mark.parametrize("name", SHAREABLE)
def test_threads_share_one_engine(name, pool):
    run_together(pool, [SHAREABLE[name](pool)] * THREADS)


def test_all_engines_share_one_pool(pool):
    run_together(pool, all_engines(pool) * 2)


def test_one_threads_failures_reach_no_other(pool):
    def strand_a_collective(index):
        def attend(group):
            if group.rank == index % 2:
                raise KeyError(index)
            group.all_reduce(torch.ones(1, device=group.device))

        with pytest.raises(KeyError) as caught:
            pool.run(attend)
        assert caught.value.args == (index,)

    run_together(pool, [strand_a_collective] * 3 + all_engines(pool))
