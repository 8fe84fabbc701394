"""Forked and spawned workers. Each parent is a process of its own, which has used nothing else."""

import io
import os
import pkgutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cached_property
from itertools import count, takewhile

import numpy as np
import pennylane as qml
import pytest
import torch

import inspan
from inspan import fhe
from inspan.core import progress
from inspan.linear import MLP, linear
from tests.stress.processes import PATIENCE, Child, forked, fresh, spawned
from tests.stress.workloads import SHAREABLE, WORKLOADS, energy, gates, signs

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")]

PAUSE_SECONDS = 0.3  # a fork that waits for a lock gets it after this long


@pytest.fixture(autouse=True)
def only_named_gpus(request, monkeypatch):
    """Where torch sees a GPU, its autograd refuses to run in a child once it has in the parent."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def call_all(calls, index):
    for call in calls:
        call(index)


def wide_states(team, shard):
    """Large enough for Inspan's threads, and for torch's."""
    wires = 17
    device = qml.device("inspan.qubit", wires=wires, devices=team, shard=shard)
    ghz = [qml.H(0), *(qml.CNOT([0, wire]) for wire in range(1, wires))]
    exact = qml.tape.QuantumScript(ghz, [qml.state(), qml.probs()])
    sampled = qml.tape.QuantumScript(ghz, [qml.sample()], shots=40_000)

    def call(index):
        (state, probabilities), samples = qml.execute([exact, sampled], device)
        np.testing.assert_allclose([state[[0, -1]] ** 2, probabilities[[0, -1]]], 0.5)
        assert set(samples.sum(axis=1).tolist()) == {0, wires}

    return call


def use_everything_and_fork():
    torch.set_num_threads(4)
    assert torch.ones(1 << 20).sum()  # starts OpenMP's threads, which a child would wait for
    pool = inspan.Pool(["cpu", "cpu"])
    layer = WORKLOADS["layer"](pool)
    calls = [workload(pool) for name, workload in WORKLOADS.items() if name != "layer"]
    calls += [wide_states(pool, shard) for shard in (False, True)]

    def child():
        call_all(calls, 1)
        forked(call_all, calls, 2)
        torch.set_num_threads(1)  # a plain layer runs in its caller's thread, as torch's own does
        layer(1)

    call_all([*calls, layer], 0)
    forked(child)
    call_all([*calls, layer], 3)


def test_children_and_grandchildren_use_their_parents_engines():
    fresh(use_everything_and_fork)


def fork_during(target, call):
    """Forks while another thread is in the function `target`. The child makes the same call."""
    owner, _, name = target.rpartition(".")
    owner, visits = pkgutil.resolve_name(owner), count()
    function, is_inside, has_forked = getattr(owner, name), threading.Event(), threading.Event()

    def pausing(*arguments):
        if next(visits) == 0:
            is_inside.set()
            has_forked.wait(PAUSE_SECONDS)
        return function(*arguments)

    def child():
        # New threads get the identities of lost ones, and with those their reentrant locks.
        for _ in range(4):
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        call(1)

    setattr(owner, name, pausing)
    os.register_at_fork(after_in_parent=has_forked.set)
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(call, 0)
        assert is_inside.wait(PATIENCE)
        forked(child)
        other.result()


def fork_during_workload(target, name):
    torch.set_num_threads(1)
    fork_during(target, WORKLOADS[name](inspan.Pool(["cpu"])))


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("inspan.core.member.Member.submit", "split_mlp"),
        ("inspan.core.plan_cache.PlanCache.add", "tapes"),
        ("inspan.quantum.ir.circuit.Counter", "tapes"),
        ("inspan.quantum.compiler.lowering.lower", "tapes"),
        ("inspan.core.cpu.jit._sources_digest", "encrypted"),
        ("inspan.core.cpu.jit._KernelCache.load_overload", "encrypted"),
        ("inspan.fhe.backends.cpu.CpuBackend.__init__", "encrypted"),
    ],
    ids=["pool", "interning", "property", "lowering", "import", "compiler", "cloud key"],
)
def test_a_fork_while_another_thread_holds_a_lock(target, name):
    fresh(fork_during_workload, target, name)


def fork_under_a_spinner():
    os.environ["TTY_COMPATIBLE"] = "1"
    sys.stderr = terminal = io.StringIO()

    def child():
        before = terminal.tell()
        print("from the child", file=sys.stderr)
        return terminal.getvalue()[before:]

    with progress.working("Waiting"):
        assert sys.stderr is not terminal
        return forked(child)


def test_a_child_does_not_draw_its_parents_spinner():
    assert fresh(fork_under_a_spinner) == "from the child\n"


def fork_among_busy_threads():
    # On Python 3.11, PennyLane's tapes have locks that hang a child, whatever the device.
    for attribute in vars(qml.tape.QuantumScript).values():
        if isinstance(attribute, cached_property):
            attribute.lock = nullcontext()
    torch.set_num_threads(1)
    pool, is_over = inspan.Pool(["cpu", "cpu"]), threading.Event()
    calls = [workload(pool) for workload in SHAREABLE.values()]
    calls.append(SHAREABLE["tapes"](pool, new_structures=True))
    call_all(calls, 0)

    def keep_busy(call):
        for index in takewhile(lambda _: not is_over.is_set(), count()):
            call(index)

    with ThreadPoolExecutor(len(calls)) as threads:
        others = threads.map(keep_busy, calls)
        try:
            for index in range(50):
                forked(call_all, calls, 50_000 + index)
        finally:
            is_over.set()
        list(others)


def test_forks_at_any_moment():
    fresh(fork_among_busy_threads)


def use_what_was_sent(device, tape, mlp, x, cloud, bits):
    result = io.BytesIO()
    fhe.Evaluator(fhe.load(cloud), "cpu").nand(*fhe.load(bits)).save(result)
    return device.execute(tape), mlp(x).tolist(), result.getvalue()


# Both are sent pickles, but a spawned one spends seconds on its imports.
@pytest.mark.parametrize("start", [fresh, spawned])
def test_a_new_worker_takes_engines_that_were_in_use(start):
    device = qml.device("inspan.qubit", devices=["cpu", "cpu"], shard=True)
    tape = qml.tape.QuantumScript(gates(0.4, [1, 2]), [energy()])
    mlp, x = MLP(16, 64, devices=["cpu", "cpu"]), torch.from_numpy(signs(0, 8, 16))
    plain = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 16))
    plain.load_state_dict(dict(zip(plain.state_dict(), mlp.state_dict().values(), strict=True)))
    secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
    files = io.BytesIO(), io.BytesIO()
    cloud.save(files[0])
    secret.encrypt([[False, False, True, True], [False, True, False, True]]).save(files[1])

    for run in (lambda function, *arguments: function(*arguments)), start:
        sent = device, tape, mlp, x, *(io.BytesIO(file.getvalue()) for file in files)
        value, y, bits = run(use_what_was_sent, *sent)
        assert value == pytest.approx(np.cos(0.4) * np.cos([1, 2]).sum())
        torch.testing.assert_close(torch.tensor(y), plain(x))
        assert secret.decrypt(fhe.load(io.BytesIO(bits))).tolist() == [True, True, True, False]


def use_cuda_and_fork():
    """The error that each use of the GPU gives in a child."""
    pool = inspan.Pool(["cuda:0", "cuda:0"])
    calls = {name: workload(pool) for name, workload in WORKLOADS.items()}
    calls["one member"] = WORKLOADS["encrypted"](inspan.Pool(["cuda:0"]))
    calls["default devices"] = lambda index: WORKLOADS["qnodes"](None)(index)
    # These tensors are on the GPU already, so torch has no copy to refuse.
    x = torch.ones(1024, 256, dtype=torch.float16, device="cuda:0")
    shorter = x[:512]
    calls["known plan"] = lambda index: linear(x, x, None, "relu")
    calls["new plan"] = lambda index: linear(shorter if index == 1 else x, x, None, "gelu")
    call_all(calls.values(), 0)

    def error_of(call):
        signal.alarm(10)
        torch.set_num_threads(1)
        try:
            call(1)
        except RuntimeError as error:
            return str(error)
        return "no error"

    children = {name: Child("fork", error_of, call) for name, call in calls.items()}
    errors = {name: child.outcome()[1] for name, child in children.items()}
    assert forked(inspan.Pool(["cpu"]).map, lambda n, device: -n, [1, 2]) == [-1, -2]
    call_all(calls.values(), 2)
    return errors


@pytest.mark.gpu
def test_a_spawned_worker_may_use_cuda_and_its_forks_are_told_why_they_cannot():
    assert torch.ones(1, device="cuda:0").item()
    errors = spawned(use_cuda_and_fork)
    assert "initialization error" in errors.pop("known plan")  # as for torch's own layers
    assert not {name: text for name, text in errors.items() if "'spawn'" not in text}
