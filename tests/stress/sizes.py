"""The full-size forms take many minutes, so they run only with INSPAN_STRESS=1."""

import os

import pytest

IS_FULL = os.environ.get("INSPAN_STRESS") == "1"

full_size_only = pytest.mark.skipif(not IS_FULL, reason="needs INSPAN_STRESS=1")


def leave_to_gpus_or_the_full_run(device):
    if device == "cpu" and not IS_FULL:
        pytest.skip("needs INSPAN_STRESS=1 on the CPU")
