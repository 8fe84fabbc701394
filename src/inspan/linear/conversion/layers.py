"""What a converted layer's class adds to the original.

Pickles name this module, its classes, `_new_layer` and the layers' attributes, so keep those names.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.core.subclasses import quiet_subclass
from inspan.linear.bare import is_intercepted
from inspan.linear.conversion import storage
from inspan.linear.conversion.freezing import warn_of_training, watch_peft
from inspan.linear.conversion.plain import has_other_forward, is_conv1d
from inspan.linear.conversion.pretrained import guard_save_pretrained
from inspan.linear.conversion.weight_view import WeightView, refuse_write, traced_weight
from inspan.linear.functional import are_plain, run_layer
from inspan.linear.precisions import Fp8Weight, Precision
from inspan.linear.projection import Projection


class ConvertedLayer(nn.Module):
    """Computes in `precision`, from the original layer's parameters."""

    _original_class: ClassVar[type[nn.Module]]
    _mixin: ClassVar[type]
    _is_inspans: ClassVar[bool]
    _is_transposed: ClassVar[bool]  # whether `weight` is (K, N)
    precision: Precision

    def forward(self: Any, input: Tensor) -> Tensor:
        # A wrapper may keep this method after the layer is restored.
        original: Any = getattr(type(self), "_original_class", type(self))
        if original is type(self) or has_other_forward(original):
            return original.forward(self, input)  # type: ignore[no-any-return]
        return run_layer(input, self._projection(), self.activation if self._is_inspans else None)

    def extra_repr(self) -> str:
        own = super().extra_repr()
        return own if self._is_inspans else f"{own}, precision={self.precision!r}"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _new_layer, (self._original_class, self._mixin), self.__getstate__()  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if not storage.refuses_fp8(self, state_dict, prefix, errors=rest[-1]):
            super()._load_from_state_dict(state_dict, prefix, *rest)

    def _projection(self: Any) -> Projection:
        weight = self.weight
        return Projection(weight.T if self._is_transposed else weight, self.bias, self.precision)


class Fp8Layer(ConvertedLayer):
    """Holds its weight only in fp8, as the kernels read it, in two buffers.

    They are not parameters, since models take their dtype from those. `weight` is a read-only view
    in the dtype that the layer would have had, and `state_dict` has the format of `storage.py`.
    """

    _buffers: dict[str, Any]
    _shape: tuple[int, int]  # (N, K)
    _dtype: torch.dtype
    _required_grad: bool
    _was_among_frozen = False
    _kept: Projection | None = None  # making one for each call would slow a small batch

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():
            return traced_weight(self._dequantized())
        shape = self._shape[::-1] if self._is_transposed else self._shape
        device = self._buffers["fp8_values"].device
        return WeightView(self._dequantized, shape, self._dtype, device, owner=self)

    @property
    def weight_scale(self) -> Tensor:
        """Distributed checkpoints look up each key of the state as an attribute."""
        scales: Tensor = self._buffers["fp8_scales"][: self._shape[0], None]
        return (scales.T if self._is_transposed else scales)[:, None]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, quantized=True"

    def __setattr__(self, name: str, value: Any) -> None:
        self._forget()
        if name != "weight":
            super().__setattr__(name, value)
        elif not (isinstance(value, WeightView) and value.owner is self):
            refuse_write()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name != "_kept"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _guard_libraries()  # this may be another process

    def _projection(self: Any) -> Projection:
        if is_dynamo_compiling():
            return Projection(self._fp8(), self.bias, "fp8")
        if (kept := self._kept) is not None:
            weight, buffers = kept.weight, self._buffers
            scales = buffers["fp8_scales"]
            if (
                weight.values is buffers["fp8_values"]
                and weight.scales is scales
                and kept.bias is self._parameters.get("bias", self)
                and scales.dtype is torch.float32
            ):
                return kept  # type: ignore[no-any-return]
            self._forget()
        weight, bias = self._fp8(), self.bias
        layer = Projection(weight, bias, "fp8")
        # An offloader's hooks and `functional_call` lend tensors, which must not outlive the call.
        is_own = bias is None or type(bias) is nn.Parameter
        if is_own and are_plain(weight.values) and not is_intercepted(self):
            vars(self)["_kept"] = layer
        return layer

    def _forget(self) -> None:
        """Whatever replaces a tensor calls this, so that the old one is freed at once."""
        vars(self).pop("_kept", None)

    def requires_grad_(self: Any, requires_grad: bool = True) -> Any:
        if requires_grad:
            warn_of_training("requires_grad_(True)")
        self._required_grad = requires_grad
        return super().requires_grad_(requires_grad)

    def _fp8(self) -> Fp8Weight:
        values, scales = self._buffers["fp8_values"], self._buffers["fp8_scales"]
        if scales.dtype is not torch.float32 or values.dtype is not torch.uint8:
            raise TypeError(
                f"Expected a quantised layer's buffers to be uint8 and float32, but something has "
                f"made them {values.dtype} and {scales.dtype}. Change a model's dtype with .to()."
            )
        return Fp8Weight(values, scales, *self._shape)

    def _hold(self, weight: Fp8Weight) -> None:
        self._forget()
        self.register_buffer("fp8_values", weight.values, persistent=False)
        self.register_buffer("fp8_scales", weight.scales, persistent=False)

    def _dequantized(self) -> Tensor:
        weight = Projection(self._fp8()).dense_weight(self._dtype)
        return weight.T.contiguous() if self._is_transposed else weight

    def _replace_weight_by(self, fp8: Fp8Weight) -> None:
        weight: Any = self._parameters.pop("weight")
        self._shape = fp8.out_features, fp8.in_features
        self._dtype, self._required_grad = weight.dtype, weight.requires_grad
        self._hold(fp8)
        _guard_libraries()

    def _restore_weight(self) -> None:
        with torch.inference_mode(False):
            weight = nn.Parameter(self._dequantized(), self._required_grad)
        self._parameters = {"weight": weight, **self._parameters}
        self._forget()
        del self.fp8_values, self.fp8_scales, self._shape, self._dtype, self._required_grad
        vars(self).pop("_was_among_frozen", None)

    @reports_out_of_memory
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The buffers follow a change of device, and only `weight` follows one of dtype."""
        self._forget()
        values, scales, *_ = self._fp8()
        dtype = fn(values.new_empty(0, dtype=self._dtype)).dtype

        def keeping_bits(tensor: Tensor) -> Tensor:
            if tensor is not values and tensor is not scales:
                return fn(tensor)
            bits = tensor.view(torch.uint8)
            result = fn(bits)
            if result is bits:
                return tensor
            if result.dtype != torch.uint8:  # `Module.type` converts integers too
                return tensor.to(result.device)
            return result.view(tensor.dtype)

        super()._apply(keeping_bits, recurse)  # type: ignore[no-untyped-call]
        self._dtype = dtype
        return self

    @reports_out_of_memory
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, tensor in storage.to_state(self._fp8(), self._is_transposed).items():
            destination[prefix + name] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)

    @reports_out_of_memory
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        metadata, strict, missing_keys, unexpected_keys, errors = rest
        # Hooks may rename keys, so torch's own part comes first.
        unexpected: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, metadata, strict, missing_keys, unexpected, errors
        )
        keys = [prefix + name for name in storage.NAMES]
        unexpected_keys += [key for key in unexpected if key not in keys]
        weight, scale = map(state_dict.get, keys)
        shape, axis = self.weight.shape, int(self._is_transposed)
        if weight is None and scale is None:
            missing_keys += keys
        elif fault := storage.fault_in(keys[0], weight, scale, shape, axis):
            errors.append(fault)
        else:
            self._load(weight, scale, metadata.get("assign_to_params_buffers", False))

    def _load(self, weight: Any, scale: Tensor | None, assigns: bool) -> None:
        held = self._fp8()
        if held.values.is_meta and not (assigns or weight.is_meta):
            warnings.warn(
                "Loading into a quantised layer on the meta device does nothing. Pass assign=True.",
                stacklevel=2,
            )
        device = weight.device if assigns else held.values.device
        loaded = storage.from_state(weight, scale, self._is_transposed, device)
        if assigns:
            self._hold(loaded)
            bias = self._parameters.get("bias")
            if scale is None or bias is not None:  # an fp8 weight does not tell its dtype
                self._dtype = (weight if bias is None else bias).dtype
        else:  # a CUDA graph may be reading these addresses
            held.values.copy_(loaded.values)
            held.scales.copy_(loaded.scales)


def _guard_libraries() -> None:
    guard_save_pretrained(Fp8Layer)
    watch_peft(Fp8Layer)


@cache
def converted_class(original: type, mixin: type) -> Any:
    members = {
        "_original_class": original,
        "_mixin": mixin,
        "_is_inspans": getattr(original, "_is_inspans", False),
        "_is_transposed": is_conv1d(original),
    }
    kind = quiet_subclass(original, members, mixin)
    kind._exact_class = kind
    return kind


def _new_layer(original: type, mixin: type) -> Any:
    """Pickles call this, since a converted class cannot be imported."""
    kind = converted_class(original, mixin)
    return kind.__new__(kind)
