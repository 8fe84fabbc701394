"""What a back end does."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from torch import Tensor

from inspan.linear.activations import Activation
from inspan.linear.backends.work import Work
from inspan.linear.epilogue import Epilogue
from inspan.linear.precisions import Fp8Weight, Precision, Quantized
from inspan.linear.projection import Projection

# A GEMM that is ready for operands of one form. It takes x, the layers, and either the residual or
# the saved pre-activation, and returns what `forward`, `gated` or `group` would.
Gemm = Callable[[Tensor, Sequence[Projection], Tensor | None], Any]


class Backend(Hashable, Protocol):
    """Primitives on one device, in one dtype. They record no gradient.

    Inputs may have any strides. Results are new and contiguous. x is [..., K], unless a
    pre-activation is saved or the weight is a batch: then it is [M, K], or a batch of those.
    """

    def repeat(
        self,
        x: Tensor,
        layers: Sequence[Projection],
        activation: Activation,
        gated: bool,
        residual: Tensor | None,
    ) -> Any:
        """What `forward`, `gated` or `group` returns, if a call just like this has a plan already.

        That earlier call was valid, so the layers and the residual may be anything here. The result
        is None for a new call, and for one that has a tensor subclass or needs a gradient.
        """

    def planned(
        self, x: Tensor, layers: Sequence[Projection], epilogue: Epilogue, gated: bool
    ) -> Gemm | None:
        """The plan with which these valid operands have run, if it reads them as they are.

        It checks nothing, so its later operands must be alike in the sense of a `CallCache`.
        """

    def forward(
        self,
        x: Tensor,
        weight: Tensor | Fp8Weight,
        epilogue: Epilogue,
        precision: Precision,
        snapshot: Quantized | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The GEMM x @ weight.mT and its epilogue. Returns y, and the pre-activation if saved.

        The weight is [N, K] and the bias [N]. In a batched GEMM, the weight has one more dimension
        in front, and the bias may too. In fp8, a `snapshot` is the weight, quantised already.
        """

    def gated(
        self,
        x: Tensor,
        gate: Projection,
        up: Projection,
        activation: Activation,
        saves_preact: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """activation(gate(x)) * up(x), and if saved, both pre-activations as [M, 2N].

        The layers have one shape, precision and kind of weight, and both have a bias or neither.
        """

    def group(self, x: Tensor, layers: Sequence[Projection]) -> Sequence[Tensor]:
        """The results of two or three layers, which are alike as in `gated` but for their N."""

    def activation_backward(
        self, grad_y: Tensor, preact: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of the pre-activation [M, N] and of the bias [N].

        A gated layer's pre-activation is [M, 2N], and it gets no gradient for the bias.
        """

    def gemm_activation_backward(
        self, grad_y: Tensor, weight: Tensor, preact: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor | None]:
        """`activation_backward` of `grad_y @ weight`, which is the next layer's input gradient."""

    def column_sums(self, matrices: Sequence[Tensor]) -> Sequence[Tensor]:
        """The gradients of the biases, from those of up to three pre-activations [M, N]."""

    def quantize(self, matrix: Tensor) -> Quantized:
        """Rounds a matrix to fp8, with one scale for each row."""

    def prepare_thread(self) -> None:
        """Readies this thread for torch's own GEMMs on the device."""

    def host_bound_work(self) -> Work:
        """A smaller GEMM takes less time than the host needs for an operator or a Function."""

    def is_capturing(self) -> bool:
        """Whether calls are being recorded in a graph, whose replay takes no host time."""
