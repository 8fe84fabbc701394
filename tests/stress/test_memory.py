"""Memory stays flat over many calls. With -s, each test prints its growth."""

import sys

import pytest
import torch

import inspan
from tests.stress.sizes import is_full_size, skip_unless_full_size
from tests.stress.usage import leaks, readings
from tests.stress.workloads import WORKLOADS, jitted_shapes, tapes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's accounts"),
]

MAX_GROWTH = 16 << 20  # bytes in all, which also bounds what grows by doubling


def assert_flat(call, device, min_warm_up=0, calls=10_000):
    warm_up, calls = (500, calls) if is_full_size(device) else (10, 80)
    levels = readings(call, device, max(warm_up, min_warm_up), calls)
    growth = {kind: series[-1] - series[0] for kind, series in levels.items()}
    print(f"\nGrowth over {calls:,} calls: {growth}")
    assert not leaks(levels, calls), levels
    assert max(growth["resident"], growth.get("device allocated", 0)) < MAX_GROWTH, levels


@pytest.mark.parametrize("name", WORKLOADS)
def test_repeated_calls(name, pool, device):
    # The heap of a split MLP's threads grows by some kilobytes over its first hundreds of calls.
    assert_flat(WORKLOADS[name](pool), device, min_warm_up=300 if name == "split_mlp" else 0)


def test_a_new_pool_for_each_call(device):
    # Torch hands out 32 streams in turn, and keeps blocks for each.
    assert_flat(lambda index: tapes(inspan.Pool([device]))(index), device, min_warm_up=40)


def test_a_new_circuit_for_each_call(pool, device):
    """The warm-up fills the caches of structures, which hold up to 2,048."""
    skip_unless_full_size(device)
    assert_flat(tapes(pool, new_structures=True), device, min_warm_up=2500)


def test_a_new_shape_for_each_jitted_call(pool, device):
    """The warm-up fills the caches of traces and of replays."""
    skip_unless_full_size(device)
    assert_flat(jitted_shapes(pool), device, calls=1000)


def test_planted_leaks_are_found(device):
    kept, call = [], WORKLOADS["layer"](inspan.Pool([device]))

    def found(leak):
        return leaks(readings(lambda n: (call(n), kept.append(leak())), device, 20, 100), 100)

    assert "objects" in found(object)
    kind = "resident" if device == "cpu" else "device allocated"
    assert kind in found(lambda: torch.ones(1 << 14, device=device))
