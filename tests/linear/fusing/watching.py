"""What `fuse` reports, and which fused calls a model then makes."""

import torch

from inspan.linear import fuse
from inspan.linear.fusing import flow


def fused(model, **options):
    """Fuses the model, and returns the report's lines."""
    lines = []
    assert fuse(model, report=lines.append, **options) is model
    return lines


def watch_calls(monkeypatch):
    """A list that grows by "relu", "gated silu", "residual", "group of 3" and the like."""
    seen = []

    def note(activation, up, residual):
        if activation:
            seen.append(activation if up is None else f"gated {activation}")
        if residual is not None:
            seen.append("residual")

    def run(self, function, *arguments):
        if function is flow.run_layer:
            note(*arguments[2:])
        elif function is flow.run_mlp:
            note(arguments[2], arguments[3], arguments[5])
        elif function is flow.run_group:
            seen.append(f"group of {len(arguments[1])}")
        return function(*arguments)

    monkeypatch.setattr(flow.Flow, "_run", run)
    return seen


def noise(*shape):
    return torch.randn(shape).bfloat16()
