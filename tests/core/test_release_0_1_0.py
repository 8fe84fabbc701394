"""What release 0.1.0 pickled still loads."""

import pickle
from pathlib import Path

import torch

import inspan


def load(name):
    file = Path(__file__).with_name("release_0_1_0") / "objects.pickle"
    return pickle.loads(file.read_bytes())[name]


def test_a_pool():
    def total(group):
        group.all_reduce(tensor := torch.tensor(group.rank + 1))
        return tensor.item()

    pool = load("pool")
    assert (type(pool), pool.devices) == (inspan.Pool, (torch.device("cpu"),) * 2)
    assert pool.run(total) == [3, 3]


def test_errors():
    kinds = inspan.DeviceError, inspan.MissingExtraError, inspan.OutOfMemoryError
    assert [(type(each), str(each)) for each in load("errors")] == [(kind, "why") for kind in kinds]
