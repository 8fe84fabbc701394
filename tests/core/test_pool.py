import copy
import gc
import multiprocessing
import os
import signal
import threading
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import inspan
from inspan.core.cpu.threads import core_count, spread
from inspan.core.member import checkpoint

PATIENCE = 60


def assert_works(pool):
    def total(group):
        tensor = torch.ones(1, device=group.device)
        group.all_reduce(tensor)
        return tensor.item()

    assert pool.map(lambda item, device: -item, range(5)) == [0, -1, -2, -3, -4]
    assert pool.run(total) == [pool.size] * pool.size


def test_map_keeps_the_order_of_its_items(devices):
    pool = inspan.Pool(devices)
    squares = pool.map(lambda n, device: torch.tensor(n, device=device) ** 2, iter(range(40)))
    assert [square.item() for square in squares] == [n * n for n in range(40)]
    assert pool.map(print, []) == []


def test_run_tells_each_member_its_place(devices):
    places = inspan.Pool(devices).run(lambda g: (g.rank, g.size, str(g.device)))
    assert places == [(rank, len(devices), name) for rank, name in enumerate(devices)]


def test_a_free_member_takes_the_work_of_a_busy_one():
    last_done = threading.Event()

    def work(item, device):
        if item == 0:
            assert last_done.wait(PATIENCE)
        if item == 9:
            last_done.set()
        return threading.get_ident()

    threads = inspan.Pool(["cpu", "cpu"]).map(work, range(10))
    assert threads[0] not in threads[1:]


def test_an_error_reaches_the_caller_and_releases_the_others(devices):
    pool = inspan.Pool(devices)

    def stumble(group):
        if group.rank == group.size - 1:
            raise KeyError("the cause")
        group.all_reduce(torch.ones(1, device=group.device))

    with pytest.raises(KeyError, match="the cause") as caught:
        pool.run(stumble)
    report = "".join(traceback.format_exception(caught.value))
    assert "in stumble" in report
    assert f"member {pool.size - 1} of the pool, on {devices[-1]}" in report
    assert_works(pool)


def test_an_error_drops_the_remaining_items():
    pool, started = inspan.Pool("cpu"), []

    def work(item, device):
        started.append(item)
        return 1 / (item - 2)

    with pytest.raises(ZeroDivisionError):
        pool.map(work, range(100))
    assert started == [0, 1, 2]
    assert_works(pool)


def test_ctrl_c_stops_every_member(devices):
    pool, stopped = inspan.Pool(devices), []
    everyone = threading.Barrier(pool.size)

    def work(group):
        try:
            if everyone.wait(PATIENCE) == 0:
                os.kill(os.getpid(), signal.SIGINT)
            if group.rank == 1:
                group.all_reduce(torch.ones(1))  # which the others never join
            for _ in range(100 * PATIENCE):
                checkpoint()
                time.sleep(0.01)
        except BaseException:
            stopped.append(group.rank)
            raise

    with pytest.raises(KeyboardInterrupt):
        pool.run(work)
    assert sorted(stopped) == list(range(pool.size))
    assert_works(pool)


def test_many_threads_share_a_pool(devices):
    pool = inspan.Pool(devices)
    with ThreadPoolExecutor(8) as threads:
        assert len(list(threads.map(assert_works, [pool] * 40))) == 40


def test_calls_from_inside_a_member():
    pool = inspan.Pool(["cpu", "cpu"])
    assert pool.run(lambda group: pool.map(lambda n, _: n + group.rank, [1, 2])) == [[1, 2], [2, 3]]
    with pytest.raises(RuntimeError, match="called from one of them"):
        pool.map(lambda *_: pool.run(print), [0])


def test_members_follow_the_callers_grad_mode():
    def modes(group):
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    pool = inspan.Pool("cpu")
    with torch.no_grad():
        assert pool.run(modes) == [(False, False)]
    with torch.inference_mode():
        assert pool.run(modes) == [(False, True)]
    assert pool.run(modes) == [(True, False)]


def test_busy_cpu_members_share_the_cores(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    pool = inspan.Pool(["cpu"] * 3)
    assert pool.run(lambda group: core_count()) == [2, 2, 2]
    assert pool.map(lambda *_: core_count(), [0]) == [6]


@pytest.mark.parametrize("chunks", [1, 3, 17])
def test_spread_covers_every_chunk_once(chunks, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    covered = []
    spread(lambda begin, end: covered.extend(range(begin, end)), chunks)
    assert sorted(covered) == list(range(chunks))


def test_a_forgotten_pool_ends_its_threads_and_holds_no_result():
    pool = inspan.Pool(["cpu", "cpu"])
    threads = pool.run(lambda group: threading.current_thread())
    result = weakref.ref(pool.run(lambda group: torch.ones(1))[0])
    del pool
    gc.collect()
    for thread in threads:
        thread.join(PATIENCE)
    assert not any(thread.is_alive() for thread in threads)
    assert result() is None


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_used_pool_survives_a_copy_and_a_fork():
    pool = inspan.Pool(["cpu", "cpu"])
    assert_works(pool)
    assert_works(copy.deepcopy(pool))
    child = multiprocessing.get_context("fork").Process(
        target=assert_works, args=(pool,), daemon=True
    )
    child.start()
    child.join(PATIENCE)
    assert child.exitcode == 0


@pytest.mark.gpu
def test_members_follow_the_callers_stream_on_streams_of_their_own():
    pool = inspan.Pool(["cuda:0", "cuda:0"])
    pool.run(lambda group: torch.ones(1, device=group.device).clone())  # loading kernels would wait
    tensor = torch.zeros(1, device="cuda:0")
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor.fill_(0)
        torch.cuda._sleep(200_000_000)
        tensor.fill_(7)
        seen = pool.run(lambda group: (tensor.item(), torch.cuda.current_stream().cuda_stream))
    assert [value for value, _ in seen] == [7, 7]
    assert len({0, *(stream for _, stream in seen)}) == 3


@pytest.mark.gpu
def test_a_lone_item_goes_to_a_gpu():
    assert inspan.Pool(["cpu", "cuda:0"]).map(lambda _, device: device.type, [0]) == ["cuda"]
