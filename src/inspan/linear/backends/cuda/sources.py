"""The kernels' sources, with the constants that all of them take."""

from functools import cache
from pathlib import Path

import torch

from inspan.core.cuda.launch import Kernel
from inspan.core.cuda.nvrtc import Source
from inspan.linear.activations import Activation

FOLDER = Path(__file__).with_name("kernels")


@cache
def kernel_of(source: Source, name: str, device: torch.device) -> Kernel:
    """Every kernel here uses programmatic dependent launch; see dependent_launch.cuh."""
    return Kernel(source, name, device, starts_early=True)


def source_of(
    file: str,
    dtype: torch.dtype,
    activation: Activation = None,
    portable: bool = True,
    **constants: str | int,
) -> Source:
    constants |= {"BFLOAT16": dtype == torch.bfloat16, "ACTIVATION": str(activation).upper()}
    defines = ((name, v if isinstance(v, str) else int(v)) for name, v in constants.items())
    return Source(FOLDER / file, tuple(defines), portable)


def address_of(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
