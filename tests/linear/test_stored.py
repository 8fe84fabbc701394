"""Layers that release 0.1.0 pickled, each with its state dict and its result for one input."""

from pathlib import Path

import pytest
import torch

STORED = Path(__file__).with_name("release_0_1_0") / "layers.pt"


@pytest.mark.parametrize("name", ["linear", "quantized", "fused", "cublas"])
@torch.no_grad()
def test_they_open_whole(name):
    stored = torch.load(STORED, weights_only=False)
    x, (model, state, expected) = stored["x"], stored[name]
    torch.testing.assert_close(model(x), expected)
    model.load_state_dict(
        {key: torch.zeros_like(value) for key, value in state.items()}, assign=True
    )
    assert not model(x).any()
    model.load_state_dict(state)
    torch.testing.assert_close(model(x), expected)
