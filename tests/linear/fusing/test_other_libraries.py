"""Diffusion and vision models. Each test needs its library, and timm is no part of `dev`."""

import copy
from collections import Counter

import pytest
import torch

from inspan.linear import fuse, quantize
from tests.linear.fusing.watching import noise
from tests.linear.oracle import assert_as_accurate, relative_error

pytestmark = pytest.mark.slow


def check(original, inputs, device, calls, expected):
    def run(model, dtype=torch.bfloat16):
        y = model(*(each.to(device, dtype) for each in inputs))
        return y if isinstance(y, torch.Tensor) else y[0]

    original.to(device, torch.bfloat16).eval()
    with torch.no_grad():
        exact = run(copy.deepcopy(original).double(), torch.float64)
        assert_as_accurate(run(fuse(copy.deepcopy(original), report=None)), run(original), exact)
        assert Counter(calls) >= Counter(expected)
        assert relative_error(run(quantize(original, report=None)), exact) < 0.15


def test_flux(any_device, calls):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"joint_attention_dim": 32, "pooled_projection_dim": 32, "num_attention_heads": 1}
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes)
    shapes = (1, 64, 64), (1, 16, 32), (1, 32), (1,), (64, 3), (16, 3)
    check(model, [noise(*each) for each in shapes], any_device, calls, {"gelu_tanh": 3, "silu": 2})


def test_the_feed_forward_of_flux_2(any_device, calls):
    flux2 = pytest.importorskip("diffusers.models.transformers.transformer_flux2")
    check(flux2.Flux2FeedForward(128), [noise(1, 64, 128)], any_device, calls, {"gated silu": 1})


def test_diffusers_finds_the_blocks_of_a_fused_model_by_their_class():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"joint_attention_dim": 32, "pooled_projection_dim": 32, "num_attention_heads": 1}
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes)
    fuse(model, report=None).enable_cache(diffusers.FirstBlockCacheConfig())
    assert model.is_cache_enabled


@pytest.mark.parametrize(
    ("activation", "expected"),
    [("geglu", "gated gelu"), ("swiglu", "gated silu"), ("geglu-approximate", "quick_gelu")],
)
def test_a_block_of_sdxl(any_device, calls, activation, expected):
    attention = pytest.importorskip("diffusers.models.attention")
    block = attention.BasicTransformerBlock(128, 2, 64, activation_fn=activation)
    check(block, [noise(1, 64, 128)], any_device, calls, {expected: 1, "residual": 1})


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("vit_tiny_patch16_224", {"depth": 2, "img_size": 32}, {"gelu": 2, "residual": 4}),
        ("convnext_tiny", {"depths": (1, 1, 1, 1)}, {"gelu": 4}),
        ("eva02_tiny_patch14_224", {"depth": 2, "img_size": 28}, {"gated silu": 2}),
        ("eva02_base_patch14_224", {"depth": 2, "img_size": 28}, {"gated silu": 2}),
    ],
)
def test_models_of_timm(any_device, calls, name, options, expected):
    model = pytest.importorskip("timm").create_model(name, **options)
    size = options.get("img_size", 32)
    check(model, [noise(2, 3, size, size)], any_device, calls, expected)
