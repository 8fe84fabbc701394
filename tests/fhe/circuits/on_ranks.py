"""Checks of circuits that `test_teams.py` runs on each rank of a job."""

import numpy as np
import pytest

from inspan import fhe
from inspan.distributed.team import serialization
from inspan.fhe.backends import select_backend
from inspan.fhe.runtime.partition import Speed
from tests.failures import failing_member
from tests.fhe import oracle
from tests.fhe.circuits.test_execution import RANDOM
from tests.fhe.pairs import pair


def prepared(world, count):
    """An evaluator whose second rank is twice as fast, inputs, and the outputs of one device."""
    secret, cloud = pair()
    cloud, rng = fhe.share(cloud, world), np.random.default_rng(0)
    plain = [rng.random((count, width)) < 0.5 for width in RANDOM.input_widths]
    values = [fhe.share(secret.encrypt(each), world) for each in plain]
    vm = fhe.Evaluator(cloud, world)
    vm._scheduler._speeds = [Speed(0, rank + 1, 1 << 30) for rank in range(world.size)]
    alone = fhe.Evaluator(cloud, [world.device]).run(RANDOM, *values)
    return vm, values, list(map(oracle.dumps, alone))


def check_only_outputs_are_sent(world):
    (vm, values, expected), sent = prepared(world, 6), []

    def spy(value, serialize=serialization.serialize):
        if isinstance(outcomes := value[1], dict):
            sent.extend(len(shard) for shards, *_ in outcomes.values() for shard in shards)
        return serialize(value)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(serialization, "serialize", spy)
        assert list(map(oracle.dumps, vm.run(RANDOM, *values))) == expected
    assert sent == [2 * (world.rank + 1) * width for width in RANDOM.output_widths]


def check_a_failing_rank_is_replaced(world):
    for count in 6, 1:  # by elements, and by levels
        vm, values, expected = prepared(world, count)
        with (
            failing_member(1, [select_backend(world.device)], "bootstrap", calls_before=2),
            pytest.warns(RuntimeWarning, match=r"Member 1 on .* it broke"),
        ):
            assert list(map(oracle.dumps, vm.run(RANDOM, *values))) == expected


def check_ranks_agree_on_their_timings(world):
    vm, values, expected = prepared(world, 5)
    vm._scheduler._speeds = []
    assert list(map(oracle.dumps, vm.run(RANDOM, *values))) == expected
    ours, theirs = world.run(lambda _: (vm._scheduler._speeds, vm._scheduler._overhead))
    assert ours == theirs
    assert vm._scheduler._overhead.call > 0


def check_packing(world):
    secret, cloud = pair()
    public, cloud = fhe.share(secret.public_key(), world), fhe.share(cloud, world)
    vm, alone = fhe.Evaluator(cloud, world), fhe.Evaluator(cloud, [world.device])
    vm._scheduler._speeds = [Speed(0, 1, 1 << 30)] * world.size
    own = public.encrypt(np.arange(130, dtype=np.uint8))
    with pytest.raises(ValueError, match="Rank 1 has another"):
        vm.unpack(own)
    packed = fhe.share(own, world)
    values = vm.unpack(packed)
    assert oracle.dumps(values) == oracle.dumps(alone.unpack(packed))
    assert oracle.dumps(vm.pack(values)) == oracle.dumps(alone.pack(values))


def check_traced_functions(world):
    secret, cloud = pair()
    x = fhe.share(secret.encrypt(np.uint8([[1, 2], [3, 0], [2, 2]])), world)
    cloud, function = fhe.share(cloud, world), fhe.jit(lambda x, w: np.argmax((x & 3) @ w, -1))
    weights = np.int8([[1, -2], [0, 3]])
    with fhe.Evaluator(cloud, world):
        found = function(x, weights)
        with pytest.raises(ValueError, match="Rank 1 has another"):
            function(x, weights + np.int8(world.rank))
    if world.rank == 0:
        assert secret.decrypt(found).tolist() == [1, 0, 0]
