"""The stress tests run at full size on the CPU, and on a GPU only with INSPAN_STRESS=1."""

import os

import pytest

STRESSES_GPUS = os.environ.get("INSPAN_STRESS") == "1"


def is_full_size(device):
    return str(device) == "cpu" or STRESSES_GPUS


def skip_unless_full_size(device):
    if not is_full_size(device):
        pytest.skip("needs INSPAN_STRESS=1 on a GPU")
