"""`Linear` and `MLP`. Pickles name this module and their attributes, so keep those names."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from inspan.core.devices import DeviceNames
from inspan.core.out_of_memory import raise_if_out_of_memory, reports_out_of_memory
from inspan.core.pool import as_team
from inspan.core.team import Team
from inspan.linear import snapshots
from inspan.linear.activations import ACTIVATIONS, Activation
from inspan.linear.bare import is_bare
from inspan.linear.conversion import adopt
from inspan.linear.functional import are_plain, fused_mlp, layer
from inspan.linear.parallel.members import Members
from inspan.linear.parallel.mlp import split_forward, split_layers
from inspan.linear.parallel.parts import SplitLinear
from inspan.linear.precisions import Precision
from inspan.linear.projection import Projection
from inspan.linear.validation import check_options


@adopt
class Linear(nn.Linear):
    """An `nn.Linear` with a fused activation. It has the same parameters and `state_dict`.

    Args:
        in_features: The size of the input's last dimension.
        out_features: The size of the output's last dimension.
        bias: Whether the layer has a bias.
        device: The device of the parameters.
        dtype: The dtype of the parameters. The fused kernels need fp16 or bf16, or autocast.
        activation: None, "relu", "gelu" (the erf form), "gelu_tanh" or "silu".
        precision: "full", "fp16" or "fp8", as in `linear`.

    Attributes:
        activation: The activation. It may be changed between calls.
        precision: The precision. It may be changed between calls.

    Example:
        >>> import torch
        >>> from inspan.linear import Linear
        >>> layer = Linear(8, 4, dtype=torch.bfloat16, activation="relu")
        >>> y = layer(torch.randn(2, 8, dtype=torch.bfloat16))
        >>> y.shape, bool((y >= 0).all())
        (torch.Size([2, 4]), True)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = None,
        precision: Precision = "full",
    ) -> None:
        check_options(activation, precision)
        if isinstance(bias, str):
            raise TypeError(
                f"Expected bias to be a bool, but got {bias!r}. Name the other options."
            )
        try:
            super().__init__(in_features, out_features, bias=bias, device=device, dtype=dtype)
        except (MemoryError, RuntimeError) as error:
            raise_if_out_of_memory(error)
            raise
        self.activation = activation
        self.precision = precision
        self._takes_snapshots = self._uses_snapshot = False

    def forward(self, input: Tensor) -> Tensor:
        """Maps `input` of shape (..., in_features) to (..., out_features)."""
        return self._forward_with(input, self.activation)

    @reports_out_of_memory
    def quantize(self) -> Self:
        """Sets the precision to "fp8", and quantises the weight now instead of in every call.

        This is for inference. The layer keeps its weight, and renews the fp8 copy when that changes
        in place. A CUDA graph's replay checks nothing, so call this again between a change of the
        weight and the next replay.

        Returns:
            The layer itself.

        Example:
            >>> import torch
            >>> from inspan.linear import Linear
            >>> Linear(16, 16, dtype=torch.float16).quantize().precision
            'fp8'
        """
        if are_plain(weight := self.weight):
            snapshots.take(weight)
        self._takes_snapshots = self._uses_snapshot = True
        self.precision = "fp8"
        return self

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        # Adapters reassign the weight after a merge. A CUDA graph may read its snapshot next.
        if getattr(self, "_uses_snapshot", False) and param is not None and are_plain(param):
            snapshots.find(param)

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, activation={self.activation!r}, precision={self.precision!r}"
        )

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._renew_snapshot()
        return self

    @reports_out_of_memory
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._renew_snapshot()
        return self

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self._renew_snapshot()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._renew_snapshot()

    def _renew_snapshot(self) -> None:
        self._uses_snapshot = False
        if self._takes_snapshots and self.precision == "fp8":
            self.quantize()

    def _projection(self) -> Projection:
        return Projection(self.weight, self.bias, self.precision)

    def _forward_with(self, x: Tensor, activation: Activation) -> Tensor:
        weight = self.weight
        if self._uses_snapshot and weight.requires_grad and torch.is_grad_enabled():
            # An optimiser step may follow, and a fused optimiser's writes cannot be detected.
            self._uses_snapshot = False
        return layer(x, weight, self.bias, activation, self.precision, self._uses_snapshot)


class MLP(nn.Module):
    """Computes `fc2(activation(fc1(x)))`, on one device or tensor-parallel on several.

    It trains faster than two `Linear` layers, because the activation backward and the bias gradient
    are fused into the second layer's backward GEMM.

    Args:
        in_features: The size of the input's last dimension.
        hidden_features: The width of the hidden layer.
        out_features: The size of the output's last dimension. By default, `in_features`.
        bias: Whether both layers have a bias.
        device: The device on which the parameters are initialised.
        dtype: The dtype of the parameters. The fused kernels need fp16 or bf16, or autocast.
        activation: None, "relu", "gelu" (the erf form), "gelu_tanh" or "silu".
        precision: "full", "fp16" or "fp8", as in `linear`.
        devices: Device names or a `Team`, over which to `split` the MLP once it is initialised.

    Attributes:
        activation: The activation between the layers.
        fc1: The first layer. It has no activation of its own.
        fc2: The second layer.

    Example:
        >>> import torch
        >>> from inspan.linear import MLP
        >>> mlp = MLP(8, 32, dtype=torch.bfloat16)
        >>> y = mlp(torch.randn(4, 8, dtype=torch.bfloat16))
        >>> y.sum().backward()
        >>> y.shape, mlp.fc1.weight.grad.shape
        (torch.Size([4, 8]), torch.Size([32, 8]))
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = "gelu",
        precision: Precision = "full",
        devices: Team | DeviceNames | None = None,
    ) -> None:
        check_options(activation, precision)
        super().__init__()
        out_features = in_features if out_features is None else out_features
        # fc1 does not get the activation, since adapters such as LoRA assume that it is affine.
        self.activation = activation
        self.fc1 = Linear(in_features, hidden_features, bias, device, dtype, precision=precision)
        self.fc2 = Linear(hidden_features, out_features, bias, device, dtype, precision=precision)
        if devices is not None:
            self.split(devices)

    def forward(self, input: Tensor) -> Tensor:
        """Maps `input` of shape (..., in_features) to (..., out_features)."""
        fc1, fc2 = self.fc1, self.fc2
        if isinstance(fc1, SplitLinear):
            return split_forward(input, fc1, self.activation, fc2)
        if not _is_affine(fc1):
            try:
                hidden = ACTIVATIONS[self.activation].apply(fc1(input))
            except (MemoryError, RuntimeError) as error:
                raise_if_out_of_memory(error)
                raise
        elif _is_affine(fc2) and _can_fuse_backward(fc1, fc2):
            first, second = (fc1.weight, fc1.bias), (fc2.weight, fc2.bias)
            return fused_mlp(input, first, self.activation, second, fc1.precision)
        else:
            hidden = fc1._forward_with(input, self.activation)
        y: Tensor = fc2(hidden)
        return y

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"

    def quantize(self) -> Self:
        """Calls `Linear.quantize` on both layers, and returns the MLP, which must not be split."""
        if isinstance(self.fc1, SplitLinear):
            raise NotImplementedError(
                "A split MLP keeps no fp8 snapshot. Make it with precision='fp8', which quantises "
                "the weights in each call."
            )
        self.fc1.quantize()
        self.fc2.quantize()
        return self

    @reports_out_of_memory
    def split(self, devices: Team | DeviceNames | None = None) -> Self:
        """Makes the MLP tensor-parallel over `devices`, in place. Make the optimiser afterwards.

        The hidden layer is sharded, and each member keeps only its part of the weights. On ranks,
        all get their parts from rank 0's weights. `state_dict` and `load_state_dict` still give
        and take whole tensors.

        Args:
            devices: Names, or a `Team`. By default those in $INSPAN_DEVICES, else every GPU, else
                the CPU.

        Returns:
            The MLP itself.

        Example:
            >>> from inspan.linear import MLP
            >>> mlp = MLP(8, 32).split(["cpu", "cpu"])
            >>> mlp.fc1.part0_weight.shape
            torch.Size([16, 8])
            >>> mlp.state_dict()["fc1.weight"].shape
            torch.Size([32, 8])
        """
        members = Members(as_team(devices))
        with members.failing_together():
            if isinstance(self.fc1, SplitLinear):
                raise RuntimeError(
                    "This MLP is split already. Load its state_dict() into one on the new devices."
                )
            if not (_is_affine(self.fc1) and _is_affine(self.fc2)):
                raise RuntimeError(
                    "Expected fc1 and fc2 to be the MLP's own layers, but one is replaced or has a "
                    "hook, an adapter or a parametrization. Merge or remove that before you split."
                )
        fc1, fc2 = split_layers(self.fc1, self.fc2, members)
        self.add_module("fc1", fc1)
        self.add_module("fc2", fc2)
        return self


def _is_affine(module: nn.Module) -> bool:
    return type(module) is Linear and module.activation is None and is_bare(module)


def _can_fuse_backward(fc1: Linear, fc2: Linear) -> bool:
    return fc1.precision == fc2.precision and not (fc1._takes_snapshots or fc2._takes_snapshots)
