"""Fused half-precision linear layers: GEMM, bias and activation in one kernel."""

from inspan.linear.functional import gated_linear, linear
from inspan.linear.fusing import fuse, quantize, unfuse
from inspan.linear.modules import MLP, GatedMLP, Linear

__all__ = ["MLP", "GatedMLP", "Linear", "fuse", "gated_linear", "linear", "quantize", "unfuse"]
