"""What release 0.1.0 pickled still loads."""

from operator import attrgetter

import pytest
import torch
from torch.distributed.checkpoint.state_dict import set_state_dict

import inspan.distributed as dist
from tests.distributed.release_0_1_0 import make

pytestmark = pytest.mark.slow


def load(name):
    return torch.load(make.FOLDER / f"{name}.pt", weights_only=False)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("INSPAN_DEVICES", "cpu")
    dist.init("gloo")
    yield
    dist.destroy_process_group()


def test_every_public_function_and_class():
    names = load("objects")["names"]
    assert {"send", "init", "World", "nn.all_reduce"} < names.keys()
    assert names == {name: attrgetter(name)(dist) for name in names}


def test_a_p2p_operation_and_an_error():
    operation, error = map(load("objects").get, ("p2p", "error"))
    assert (operation.op, operation.peer, operation.tag) == (dist.isend, 1, 5)
    assert (type(error), str(error)) == (dist.MismatchError, "why")


def test_a_scaler():
    scaler, z = load("objects")["scaler"], torch.nn.Parameter(torch.tensor([2 + 4j]))
    scaler.scale((z * z.conj()).real.sum()).backward()
    assert z.grad.tolist() == [8 * (4 + 8j)]
    scaler.step(torch.optim.SGD([z], lr=0.25))
    assert z.tolist() == [1 + 2j]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it holds the internals of torch 2.13's DDP")
@pytest.mark.usefixtures("one_rank")
def test_a_ddp_model_with_a_hook():
    saved = load("ddp")
    assert saved["model"]._comm_hooks == [(dist.fp16_hook, None)]
    torch.testing.assert_close(saved["model"](make.INPUT), saved["output"])


@pytest.mark.usefixtures("one_rank")
def test_training_resumes_from_a_checkpoint_of_a_sharded_model():
    layer, optimizer = make.sharded_layer_and_optimizer()
    weights, moments = load("checkpoint")
    set_state_dict(
        layer, optimizer, model_state_dict=weights, optim_state_dict=moments, options=make.FULL
    )
    make.train(layer, optimizer)
    torch.testing.assert_close(layer(make.INPUT), load("output_after_next_step"))
