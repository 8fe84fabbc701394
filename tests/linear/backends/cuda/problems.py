"""GEMM problems on a mock H100, for tests without a GPU."""

from typing import NamedTuple

import torch

from inspan.linear.backends.cuda.problem import Layout, Problem


class Card(NamedTuple):
    name: str = "H100"
    architecture: int = 90
    multiprocessors: int = 132
    device: str = "cpu"

    def is_capturing(self):
        return False

    def bind_if_none(self):
        pass


def problem(rows=4096, inner=1024, columns=4096, transposed=False, **changes):
    pitch = columns if transposed else inner
    layouts = Layout(inner, aligned=inner % 8 == 0), Layout(pitch, transposed, 0, pitch % 8 == 0)
    sizes = (), rows, inner, columns
    plain = Problem(Card(), torch.float16, *sizes, *layouts, "shared", "gelu", "full", "forward")
    return plain._replace(**changes)
