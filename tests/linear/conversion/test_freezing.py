"""Freezing and training a model whose weights are held in fp8."""

import copy
import warnings

import pytest
import torch
from torch import nn

from inspan.linear import quantize, unfuse
from inspan.linear.conversion import is_fp8_only


def blocks(bias):
    def block():
        return nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 128, bias=bias))

    return nn.Sequential(block(), block())


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=50, **sizes)
    return transformers.LlamaForCausalLM(config)


def adapted(model, **options):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], **options))


def trainable(model):
    return {name for name, each in model.named_parameters() if each.requires_grad}


def freeze_each(module):
    for parameter in module.parameters():
        parameter.requires_grad = False


FREEZES = {
    "nothing": lambda model: None,
    "the model": lambda model: model.requires_grad_(False),
    "a layer": lambda model: model[0][1].requires_grad_(False),
    "a weight": lambda model: model[0][1].weight.requires_grad_(False),
    "each parameter": freeze_each,
    "each parameter of a block": lambda model: freeze_each(model[1]),
}


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("comes_first", [False, True])
@pytest.mark.parametrize("freeze", FREEZES.values(), ids=FREEZES)
def test_unfuse_leaves_trainable_what_a_plain_model_would(bias, comes_first, freeze):
    plain, model = blocks(bias), blocks(bias)
    freeze(plain)
    if comes_first:
        freeze(model)
    quantize(model, report=None)
    if not comes_first:
        freeze(model)
    assert trainable(unfuse(copy.deepcopy(model))) == trainable(plain)


def test_weights_that_alone_were_trainable_stay_so():
    model = blocks(bias=True).requires_grad_(False)
    model[0][1].weight.requires_grad_()
    assert trainable(unfuse(quantize(model, report=None))) == {"0.1.weight"}


def test_unfuse_leaves_only_the_adapters_trainable():
    model = adapted(quantize(llama(), report=None))
    assert trainable(unfuse(model)) == trainable(adapted(llama()))


def test_a_request_to_train_warns_and_holds_after_unfuse():
    model = quantize(blocks(bias=False).requires_grad_(False), report=None)
    with warnings.catch_warnings(action="error"):
        assert model[0][0].requires_grad_() is model[0][0]
    for module in (each for each in model.modules() if is_fp8_only(each)):
        with pytest.warns(UserWarning, match="fp8 will not train") as caught:
            module.requires_grad_()
        assert caught[0].filename == __file__
    assert trainable(unfuse(model.requires_grad_())) == trainable(blocks(bias=False))


@pytest.mark.parametrize("name", ["down_proj", "mlp"])
def test_modules_to_save_train_or_warn(name):
    with pytest.warns(UserWarning, match="fp8 will not train, despite peft's modules_to_save"):
        adapted(quantize(llama(), report=None), modules_to_save=[name])
    model = adapted(llama(), modules_to_save=[name])
    expected, x = trainable(model), torch.arange(8)[None]
    quantize(model, report=None)(x, labels=x).loss.backward()
    assert {key for key, each in model.named_parameters() if each.grad is not None} == expected
