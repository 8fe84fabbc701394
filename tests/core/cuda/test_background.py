"""The background compiler, with an NVRTC that finishes when the test says so."""

import os
import subprocess
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from inspan import DeviceError
from inspan.core.cuda import background, nvrtc


class Nvrtc:
    """A source is a name. The one called "cached" is on disk, and "broken" does not compile."""

    def __init__(self):
        self.started, self.gates = [], defaultdict(threading.Event)

    def compile_source(self, name, architecture):
        self.started.append(name)
        assert self.gates[name].wait(30)
        if name == "broken":
            raise DeviceError("broken did not compile")
        return name.encode()

    def load_compiled(self, name, architecture):
        return b"from disk" if name == "cached" else None

    def finish(self, *names):
        for name in names:
            self.gates[name].set()


@pytest.fixture
def fake(monkeypatch):
    fake = Nvrtc()
    monkeypatch.setattr(nvrtc, "compile_source", fake.compile_source)
    monkeypatch.setattr(nvrtc, "load_compiled", fake.load_compiled)
    return fake


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_a_source_is_compiled_once_and_kept(fake):
    compiler = background.Compiler(2)
    for _ in range(2):
        compiler.request(["a", "cached"], 90, urgent=True)
    assert compiler.is_ready(["cached"], 90)
    assert not compiler.is_ready(["a", "cached"], 90)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(compiler.code, "a", 90)
        fake.finish("a")
        assert waiting.result() == b"a"
    compiler.request(["a"], 90, urgent=True)
    assert (compiler.code("a", 90), compiler.code("cached", 90)) == (b"a", b"from disk")
    assert (fake.started, compiler.is_idle(), compiler.is_ready(["a"], 80)) == (["a"], True, False)


def test_urgent_sources_go_first_and_always_find_a_thread(fake):
    compiler = background.Compiler(2)
    compiler.request("abc", 90, urgent=False)
    compiler.request("c", 90, urgent=True)
    eventually(lambda: len(fake.started) == 2)
    fake.finish("a", "b")
    eventually(lambda: compiler.is_ready("a", 90))
    assert sorted(fake.started) == ["a", "c"]
    fake.finish("c")
    eventually(compiler.is_idle)
    assert compiler.is_ready("abc", 90)


def test_a_caller_does_not_wait_behind_the_queue(fake):
    compiler = background.Compiler(1)
    compiler.request("ab", 90, urgent=True)
    fake.finish("b")
    assert compiler.code("b", 90) == b"b"
    assert compiler.is_ready("b", 90)
    fake.finish("a")
    eventually(compiler.is_idle)
    assert sorted(fake.started) == ["a", "b"]


def test_an_error_reaches_whoever_needs_the_code(fake):
    compiler = background.Compiler(1)
    fake.finish("broken", "a")
    compiler.request(["broken", "a"], 90, urgent=True)
    eventually(lambda: compiler.is_ready(["broken", "a"], 90))
    with pytest.raises(DeviceError, match="did not compile"):
        compiler.code("broken", 90)


def test_without_threads_the_caller_compiles(fake, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    compiler = background.Compiler(1)
    fake.finish("a")
    compiler.request("a", 90, urgent=True)
    assert compiler.is_ready("a", 90)
    assert compiler.code("a", 90) == b"a"


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_process_may_fork_and_exit_while_nvrtc_runs(tmp_path):
    code = """
import os, sys
from inspan.core.cuda.background import compiler
from inspan.linear.backends.cuda.gemm import hopper
from tests.linear.backends.cuda.problems import problem
compiler._max_threads = 1
compiler.request([hopper.source(problem(), each) for each in hopper.TILINGS], 90, urgent=True)
assert not compiler.is_idle()
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
else:
    sys.exit(not compiler.is_idle())
"""
    environment = os.environ | {"INSPAN_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert result.returncode == 0, result.stderr
    assert 1 <= len([*tmp_path.iterdir()]) < 6  # the running job ended, and the queue was dropped
