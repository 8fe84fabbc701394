"""The stages of a plan, with no device. Each plan here returns its own name."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from inspan import DeviceError
from inspan.linear.backends.cuda.gemm import autotune, cublaslt, stopgap, timing, winners
from inspan.linear.backends.cuda.problem import Candidate
from tests.linear.backends.cuda.problems import Card, problem


class World:
    """Stands for the compiler, the clock and the GPU. The second candidate wins every timing."""

    def __init__(self):
        names = ("hopper", "0"), ("hopper", "1"), ("cublaslt", "0"), ("cublaslt", "1")
        self.candidates = [self._candidate(*name) for name in names]
        self.reset()

    def reset(self):
        self.ready, self.queue, self.waited_for, self.timed = set(), {}, [], []
        self.now, self.capturing, self.broken = 0.0, False, set()

    def _candidate(self, provider, variant):
        name = provider + variant

        def build():
            if name not in self.ready:
                self.waited_for.append(name)
                self.compile(name)
            return lambda *operands: name

        return Candidate(provider, variant, build, (name,))

    def request(self, sources, architecture, urgent):
        for source in set(sources) - self.ready:
            self.queue[source] = urgent or self.queue.get(source, False)

    def is_ready(self, sources, architecture):
        return self.ready >= set(sources)

    def load(self, source, context):
        if source in self.broken:
            raise DeviceError(f"{source} did not compile")

    def is_idle(self):
        return not self.queue

    def compile(self, *names):
        """Some time passes, in which these are compiled, or else all that are queued."""
        self.now += 10
        for name in names or [*self.queue]:
            self.queue.pop(name, None)
            self.ready.add(name)

    def fastest(self, problem, candidates, operands):
        assert not self.capturing
        self.timed.append(problem)
        self.now += 0.45
        return candidates[1]


@pytest.fixture(autouse=True)
def world(monkeypatch, tmp_path):
    world = World()
    monkeypatch.setenv("INSPAN_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("INSPAN_AUTOTUNE", raising=False)
    monkeypatch.setattr(cublaslt, "version", lambda: 1)
    monkeypatch.setattr(winners, "_names", {})
    monkeypatch.setattr(stopgap, "plan", lambda _: lambda *operands: "stopgap")
    monkeypatch.setattr(timing, "fastest", world.fastest)
    monkeypatch.setattr(Card, "is_capturing", lambda _: world.capturing)
    monkeypatch.setattr(autotune, "candidates", lambda _: iter(world.candidates))
    monkeypatch.setattr(autotune, "compiler", world)
    monkeypatch.setattr(autotune, "time", SimpleNamespace(monotonic=lambda: world.now))
    monkeypatch.setattr(autotune, "launch", world)
    monkeypatch.setattr(autotune, "_broken", set())
    monkeypatch.setattr(autotune, "_waits", False)
    monkeypatch.setattr(autotune, "_next_timing", 0)
    return world


def tuned(case):
    with autotune.waiting():
        return autotune.choose(case)()


def test_calls_run_the_best_that_is_ready_and_never_wait(world):
    plan = autotune.choose(problem())
    assert plan() == "stopgap"
    assert world.queue == {"hopper0": True, "hopper1": False, "cublaslt0": True, "cublaslt1": False}
    for name in "cublaslt0", "hopper0":
        world.compile(name)
        assert plan() == name
    assert not world.timed
    world.compile()
    assert [plan(), plan()] == ["hopper1"] * 2
    assert (len(world.timed), world.waited_for) == (1, [])


def test_a_poll_does_not_load_the_kernel_that_is_in_use(world, monkeypatch):
    plan, loaded = autotune.choose(problem()), []
    monkeypatch.setattr(world, "load", lambda source, context: loaded.append(source))
    plan()
    for _ in range(3):
        world.compile("hopper0")
        assert plan() == "hopper0"
    assert loaded == ["hopper0"]


def test_a_bucket_is_timed_once_for_all_processes(world):
    assert tuned(problem(4000)) == "hopper1"
    winners._names.clear()
    assert autotune.choose(problem(4096, leading=(2, 2048)))() == "hopper1"
    assert len(world.timed) == 1
    for other in problem(4097), problem(activation="relu"), problem(context=Card("H200")):
        tuned(other)
    assert len(world.timed) == 4


def test_a_known_winner_is_compiled_in_the_background_too(world):
    tuned(problem())
    world.reset()
    plan = autotune.choose(problem())
    assert (plan(), world.queue) == ("stopgap", {"hopper1": True, "cublaslt0": True})
    world.compile()
    assert (plan(), world.timed, world.waited_for) == ("hopper1", [], [])


def test_a_winner_that_is_not_offered_gives_way_to_its_provider(world):
    world.candidates = [world.candidates[index] for index in (0, 3, 2)]
    assert tuned(problem()) == "cublaslt1"
    del world.candidates[1]
    assert tuned(problem()) == "cublaslt0"
    del world.candidates[1]
    assert tuned(problem()) == "hopper0"


def test_timing_is_spread_over_calls(world):
    plans = [autotune.choose(problem(columns=1024 * n)) for n in range(1, 7)]
    counts = []
    for _ in range(4):
        for plan in plans:
            plan()
        counts.append(len(world.timed))
        world.compile()
    assert counts == [0, 2, 4, 6]


@pytest.mark.parametrize("warm_up", [0, 1])
def test_a_capture_waits_for_the_favourite_and_pins_it(world, warm_up):
    plan = autotune.choose(problem())
    assert [plan() for _ in range(warm_up)] == ["stopgap"] * warm_up
    world.capturing = True
    assert plan() == "hopper0"
    world.capturing = False
    world.compile()
    assert (plan(), tuned(problem()), world.timed) == ("hopper0", "hopper0", [])
    winners._names.clear()  # as in the next process
    assert tuned(problem()) == "hopper1"


def test_a_capture_takes_a_known_winner(world):
    tuned(problem())
    world.reset()
    world.capturing = True
    assert autotune.choose(problem())() == "hopper1"


def test_small_problems_are_not_timed(world):
    plan = autotune.choose(problem(8, 64, 64))
    assert plan() == "stopgap"
    world.compile()
    assert (plan(), world.timed) == ("hopper0", [])


def test_nor_is_a_single_candidate(world):
    del world.candidates[1:]
    assert (tuned(problem()), world.timed) == ("hopper0", [])


def test_a_timing_that_ran_out_of_memory_is_not_stored(world, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(timing, "fastest", lambda *arguments: None)
        assert tuned(problem()) == "hopper0"
    winners._names.clear()
    assert tuned(problem()) == "hopper1"


@pytest.mark.parametrize(
    ("broken", "expected"),
    [
        (["hopper0"], "cublaslt0"),
        (["hopper1", "cublaslt0"], "cublaslt1"),
        (["hopper0", "hopper1", "cublaslt0", "cublaslt1"], "stopgap"),
    ],
)
def test_a_broken_kernel_costs_one_warning(world, recwarn, broken, expected):
    world.broken = set(broken)
    plans = [autotune.choose(problem(columns=columns)) for columns in (2048, 4096)]
    for _ in range(3):
        results = [plan() for plan in plans]
        assert not world.broken & set(results)
        world.compile()
    assert results == [expected] * 2
    assert sorted(str(each.message).split()[-4] for each in recwarn) == sorted(broken)
    winners._names.clear()  # as in the next process, where nothing is broken
    autotune._broken.clear()
    world.reset()
    assert tuned(problem()) == "hopper1"


@pytest.mark.parametrize("capturing", [False, True])
def test_so_does_a_broken_winner(world, capturing):
    tuned(problem())
    world.compile()
    world.broken, world.capturing = {"hopper1"}, capturing
    with pytest.warns(match="hopper1 did not compile"):
        assert autotune.choose(problem())() == "hopper0"


def test_whoever_waits_gets_the_error(world):
    world.broken = {"hopper1"}
    with pytest.raises(DeviceError, match="hopper1 did not compile"):
        tuned(problem())


@pytest.mark.parametrize("value", ["0", " Off "])
def test_the_switch(world, monkeypatch, value):
    tuned(problem())
    world.reset()
    monkeypatch.setenv("INSPAN_AUTOTUNE", value)
    assert (autotune.choose(problem())(), world.queue) == ("hopper0", {})


def test_deterministic_mode_is_a_switch_too(world, monkeypatch):
    earlier = autotune.choose(problem())
    assert earlier() == "stopgap"
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    for plan in earlier, autotune.choose(problem()):
        assert plan() == "hopper0"
        world.compile()
        assert plan() == "hopper0"


def test_no_operand_is_kept(world):
    plan, operand = autotune.choose(problem()), torch.zeros(1)
    for _ in range(2):
        plan(operand)
        world.compile()
    reference = weakref.ref(operand)
    del operand
    gc.collect()
    assert (reference(), len(world.timed)) == (None, 1)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(["call", "capture", "hopper0", "hopper1", "cublaslt0", "all"])))
def test_whatever_happens_a_graph_agrees_with_later_calls(world, monkeypatch, events):
    monkeypatch.setattr(winners.disk_cache, "store", lambda *arguments: None)
    world.reset()
    winners._names.clear()
    plan, since_capture = autotune.choose(problem()), []
    for event in events:
        world.capturing = event == "capture"
        if event not in ("call", "capture"):
            world.compile(*[event] * (event != "all"))
        elif world.capturing or since_capture:
            since_capture += plan(), autotune.choose(problem())()
        else:
            plan()
            assert not world.waited_for
    assert set(since_capture) in (set(), {"hopper0"}, {"hopper1"})
