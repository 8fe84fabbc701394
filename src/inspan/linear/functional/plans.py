"""The plans of a call that records a gradient, which later calls like it use with no look-up."""

from collections.abc import Sequence

from torch import Tensor

from inspan.linear.backends import Gemm, select_backend
from inspan.linear.epilogue import Epilogue
from inspan.linear.projection import Projection, Up, layers_of


class Plans:
    """Once `gemms` has them, its methods give what the operators of the same names give."""

    def __init__(self) -> None:
        self.gemms: Sequence[Gemm] = ()

    def learn(self, *steps: tuple[Tensor, Sequence[Projection], Epilogue, bool]) -> None:
        """Takes the arguments of `Backend.planned` for each GEMM of a call that has just run."""
        x = steps[0][0]
        found = [select_backend(x.device, x.dtype).planned(*step) for step in steps]
        if len(gemms := [gemm for gemm in found if gemm]) == len(steps):
            self.gemms = gemms

    def linear(
        self, x: Tensor, layer: Projection, up: Up | None, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        y, preact = self.gemms[0](x, layers_of(layer, up), residual)
        return y, x.new_empty(0) if preact is None else preact

    def mlp(
        self,
        x: Tensor,
        first: Projection,
        up: Up | None,
        second: Projection,
        residual: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        hidden, preact = self.linear(x, first, up, None)
        return self.gemms[1](hidden, (second,), residual)[0], hidden, preact

    def group(self, x: Tensor, layers: Sequence[Projection]) -> tuple[Tensor, ...]:
        return tuple(self.gemms[0](x, layers, None))
