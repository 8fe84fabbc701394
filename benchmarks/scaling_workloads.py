"""Jobs for several devices. Each builder takes a team and a size, and gives a call to time."""

from collections.abc import Callable
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from benchmarks import quantum_workloads
from benchmarks.scaling_circuits import aes
from inspan import Team, fhe
from inspan.core import transfer
from inspan.linear import MLP
from inspan.quantum import jit

import pennylane as qml  # isort: skip

Call = Callable[[], np.ndarray]


class Workload(NamedTuple):
    description: str
    build: Callable[[Team, int], Call]
    sizes: dict[str, int]  # on GPUs, on the CPU, and in a rehearsal
    tolerance: float  # the largest difference from one member's results
    kind: Literal["plain", "long", "quantum", "sharded"] = "plain"

    def repeats(self, wanted: int) -> int:
        return 1 if self.kind == "long" else wanted


def _quantum(build: Any, team: Team, qubits: int, shard: bool | None = None) -> Call:
    call = build(partial(qml.device, "inspan.qubit", devices=team, shard=shard), qubits)
    rng = np.random.default_rng(0)
    return lambda: np.asarray(call.run(rng.uniform(-1, 1, call.shape)))


def _jitted(build: Any, team: Team, qubits: int, what: str = "wrap") -> Call:
    call = _quantum(partial(build, **{what: jit}), team, qubits)
    for _ in range(2):  # From the third call on, the derivatives come with the results.
        call()
    return call


def _nands(team: Team, gates: int) -> Call:
    secret, cloud = _keys()
    plain = np.random.default_rng(0).random((2, gates)) < 0.5
    vm = fhe.Evaluator(fhe.share(cloud, team), team)
    a, b = fhe.share(secret.encrypt(plain), team)
    vm.nand(a, b)  # measures the members' throughput, which decides where the operands go
    a, b, calls = vm.copy(a), vm.copy(b), count()
    is_rank_0 = getattr(team, "rank", 0) == 0

    def call() -> np.ndarray:
        result = vm.nand(a, b)
        is_checked = is_rank_0 and not next(calls)  # only the first call, which is not timed
        return secret.decrypt(result).astype(float) if is_checked else np.zeros(gates)

    return call


def _mlp(team: Team, width: int) -> Call:
    torch.manual_seed(0)
    device = team.run(lambda group: torch.empty(1, device=group.device))[0].device
    dtype, calls = torch.float32 if device.type == "cpu" else torch.bfloat16, count()
    model = MLP(width, 4 * width, dtype=dtype)
    model = model.split(team) if team.size > 1 else model.to(device)
    x = torch.randn(2 * width, width, dtype=dtype).to(device).requires_grad_()

    def call() -> np.ndarray:
        model.zero_grad()
        x.grad = None
        (y := model(x)).backward(x.detach())
        transfer.finish(device)
        return np.zeros(1) if next(calls) else torch.cat([y, x.grad]).float().numpy(force=True)

    return call


@cache
def _keys() -> tuple[fhe.SecretKey, fhe.CloudKey]:
    return fhe.keygen()


def _sharded(sizes: dict[str, int]) -> Workload:
    build = partial(_quantum, quantum_workloads.layers, shard=True)
    return Workload("`layers` on {} qubits, sharded", build, sizes, 1e-10, "sharded")


def _divided(name: str, sizes: dict[str, int], is_jitted: bool = False) -> Workload:
    description = f"`{name}`{' under `jit`' * is_jitted} on {{}} qubits"
    build = partial(_jitted if is_jitted else _quantum, getattr(quantum_workloads, name))
    return Workload(description, build, sizes, 1e-10, "quantum")


def aes_workload(path: Path) -> Workload:
    """It is left out on the CPU, where a block takes minutes."""
    return Workload("{:,} AES blocks", partial(aes, path), {"gpu": 512, "tiny": 2}, 0, "long")


_JITTED_JACOBIAN = {"gpu": 26, "cpu": 20, "tiny": 18}
WORKLOADS = {
    "gates": Workload("{:,} NANDs", _nands, {"gpu": 8192, "cpu": 256, "tiny": 16}, 0),
    "jacobian": _divided("jacobian", {"gpu": 24, "cpu": 20, "tiny": 8}),
    "jitted_jacobian": Workload(
        "`jacobian` under `jit` on {} qubits",
        partial(_jitted, quantum_workloads.jacobian, what="wrap_whole"),
        *(_JITTED_JACOBIAN, 1e-10, "quantum"),
    ),
    "jitted_jacobian_node": Workload(
        "`jacobian` on {} qubits, with `stack` outside `jit`",
        partial(_jitted, quantum_workloads.jacobian),
        *(_JITTED_JACOBIAN, 1e-10, "quantum"),
    ),
    "batch": _divided("batch", {"gpu": 14, "cpu": 14, "tiny": 6}),
    "jitted_batch": _divided("batch", {"gpu": 14, "cpu": 14, "tiny": 12}, is_jitted=True),
    "sharded": _sharded({"gpu": 28, "cpu": 22, "tiny": 12}),
    "large_sharded": _sharded({"gpu": 31, "tiny": 21}),
    "mlp": Workload(
        "A step of an `MLP` of width {:,}", _mlp, {"gpu": 8192, "cpu": 1024, "tiny": 64}, 0.03
    ),
}
