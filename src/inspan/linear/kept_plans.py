"""The plans of a call that records a gradient, which later calls like it use with no look-up."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from inspan.linear.activations import Activation
from inspan.linear.backends import Backend, Gemm
from inspan.linear.epilogue import Epilogue
from inspan.linear.precisions import Precision, Quantized
from inspan.linear.projection import Projection


class KeptPlans:
    """Stands for a back end in the operators, for calls that are alike to a `CallCache`.

    No two GEMMs of a call have the same epilogue, so that tells their plans apart.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._gemms: dict[Hashable, Gemm | None] = {}

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        epilogue: Epilogue,
        precision: Precision,
        snapshot: Quantized | None = None,
    ) -> Any:
        key = epilogue.activation, epilogue.saves_preact, epilogue.residual is None
        layers = (Projection(weight, epilogue.bias, precision),)
        if gemm := self._gemms.get(key):
            return gemm(x, layers, epilogue.residual)
        results = self._backend.forward(x, weight, epilogue, precision, snapshot)
        self._keep(key, x, layers, epilogue, gated=False)
        return results

    def gated(
        self,
        x: Tensor,
        gate: Projection,
        up: Projection,
        activation: Activation,
        saves_preact: bool,
    ) -> Any:
        if gemm := self._gemms.get(key := (activation, saves_preact)):
            return gemm(x, (gate, up), None)
        results = self._backend.gated(x, gate, up, activation, saves_preact)
        self._keep(key, x, (gate, up), Epilogue(None, activation, saves_preact), gated=True)
        return results

    def group(self, x: Tensor, layers: Sequence[Projection]) -> Any:
        if gemm := self._gemms.get("group"):
            return gemm(x, layers, None)
        results = self._backend.group(x, layers)
        self._keep("group", x, layers, Epilogue(), gated=False)
        return results

    def _keep(
        self,
        key: Hashable,
        x: Tensor,
        layers: Sequence[Projection],
        epilogue: Epilogue,
        gated: bool,
    ) -> None:
        if key not in self._gemms:
            self._gemms[key] = self._backend.planned(x, layers, epilogue, gated)
