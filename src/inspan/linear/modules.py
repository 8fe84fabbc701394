"""`Linear` and the MLPs. Pickles name this module and their attributes, so keep those names."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from inspan.core.devices import DeviceNames
from inspan.core.out_of_memory import raise_if_out_of_memory, reports_out_of_memory
from inspan.core.pool import as_team
from inspan.core.team import Team
from inspan.linear import snapshots
from inspan.linear.activations import ACTIVATIONS, Activation
from inspan.linear.bare import is_bare
from inspan.linear.conversion import adopt, is_fp8_only, is_layer, projection_of
from inspan.linear.conversion.storage import refuses_fp8
from inspan.linear.functional import are_plain, layer, run_layer, run_mlp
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
        activation: As in `linear`.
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
        if is_fp8_only(self):
            return self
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

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if not refuses_fp8(self, state_dict, prefix, errors=rest[-1]):
            super()._load_from_state_dict(state_dict, prefix, *rest)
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


class _FeedForward(nn.Module):
    """What `MLP` and `GatedMLP` share. `_LAYERS` names the layers, with the output's last."""

    _LAYERS: ClassVar[tuple[str, ...]]
    _modules: dict[str, Any]
    activation: Activation

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"

    def quantize(self) -> Self:
        """Calls `Linear.quantize` on each layer, and returns the MLP, which must not be split."""
        layers = self._layers()
        if isinstance(layers[0], SplitLinear):
            raise NotImplementedError(
                "A split MLP keeps no fp8 snapshot. Make it with precision='fp8', which quantises "
                "the weights in each call."
            )
        for each in layers:
            each.quantize()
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
        members, layers = Members(as_team(devices)), self._layers()
        with members.failing_together():
            if isinstance(layers[0], SplitLinear):
                raise RuntimeError(
                    "This MLP is split already. Load its state_dict() into one on the new devices."
                )
            for name, each in zip(self._LAYERS, layers, strict=True):
                if not _is_affine(each):
                    raise RuntimeError(
                        f"Expected {name} to be the MLP's own layer, but it is replaced or has a "
                        "hook, an adapter or a parametrization. Merge or remove that first."
                    )
                if is_fp8_only(each):
                    raise NotImplementedError(
                        f"{name} holds its weight only in fp8, and so cannot be split. Split an "
                        "MLP with precision='fp8', which quantises the weights in each call."
                    )
        for name, each in zip(self._LAYERS, split_layers(layers, members), strict=True):
            self.add_module(name, each)
        return self

    def _layers(self) -> list[Any]:
        return [self._modules[name] for name in self._LAYERS]

    def _forward(self, x: Tensor, first: Any, up: Any, last: Any) -> Tensor:
        """Fuses as many of the layers as have no hooks or adapters. `up` is None if not gated."""
        if isinstance(first, SplitLinear):
            return split_forward(x, self._layers(), self.activation)
        gate, value = projection_of(first), None if up is None else projection_of(up)
        if gate is None or (value is None and up is not None):
            hidden = self._hidden_in_steps(x, first, up)
        elif (second := projection_of(last)) is not None:
            return run_mlp(x, gate, self.activation, value, second)
        else:
            hidden = run_layer(x, gate, self.activation, value)
        y: Tensor = last(hidden)
        return y

    def _hidden_in_steps(self, x: Tensor, first: Any, up: Any) -> Any:
        try:
            if type(first) is Linear and _is_affine(first):
                hidden = first._forward_with(x, self.activation)
            else:
                hidden = ACTIVATIONS[self.activation].apply(first(x))
            return hidden if up is None else hidden * up(x)
        except (MemoryError, RuntimeError) as error:
            raise_if_out_of_memory(error)
            raise


class MLP(_FeedForward):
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
        activation: As in `linear`.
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

    _LAYERS = "fc1", "fc2"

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
        layers = self._modules
        return self._forward(input, layers["fc1"], None, layers["fc2"])


class GatedMLP(_FeedForward):
    """Computes `down_proj(activation(gate_proj(x)) * up_proj(x))`, on one device or on several.

    This is SwiGLU by default, GEGLU with a GELU, and ReGLU with "relu". Its `state_dict` has the
    keys of Llama's MLP.

    Args:
        in_features: The size of the input's last dimension.
        hidden_features: The width of the hidden layer, and so of each of the first two layers.
        out_features: The size of the output's last dimension. By default, `in_features`.
        bias: Whether all three layers have a bias.
        device: The device on which the parameters are initialised.
        dtype: The dtype of the parameters. The fused kernels need fp16 or bf16, or autocast.
        activation: As in `linear`.
        precision: "full", "fp16" or "fp8", as in `linear`.
        devices: Device names or a `Team`, over which to `split` the MLP once it is initialised.

    Attributes:
        activation: The activation of the gate.
        gate_proj: The layer whose result is activated. It has no activation of its own.
        up_proj: The layer whose result multiplies that.
        down_proj: The last layer.

    Example:
        >>> import torch
        >>> from inspan.linear import GatedMLP
        >>> mlp = GatedMLP(8, 32, dtype=torch.bfloat16)
        >>> y = mlp(torch.randn(4, 8, dtype=torch.bfloat16))
        >>> y.sum().backward()
        >>> y.shape, mlp.up_proj.weight.grad.shape
        (torch.Size([4, 8]), torch.Size([32, 8]))
    """

    _LAYERS = "gate_proj", "up_proj", "down_proj"

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = "silu",
        precision: Precision = "full",
        devices: Team | DeviceNames | None = None,
    ) -> None:
        check_options(activation, precision)
        super().__init__()
        out_features = in_features if out_features is None else out_features
        self.activation = activation
        make = partial(Linear, bias=bias, device=device, dtype=dtype, precision=precision)
        self.gate_proj = make(in_features, hidden_features)
        self.up_proj = make(in_features, hidden_features)
        self.down_proj = make(hidden_features, out_features)
        if devices is not None:
            self.split(devices)

    def forward(self, input: Tensor) -> Tensor:
        """Maps `input` of shape (..., in_features) to (..., out_features)."""
        layers = self._modules
        return self._forward(input, layers["gate_proj"], layers["up_proj"], layers["down_proj"])


def _is_affine(module: nn.Module) -> bool:
    is_own = isinstance(module, Linear) and is_layer(module)
    return is_own and module.activation is None and is_bare(module)
