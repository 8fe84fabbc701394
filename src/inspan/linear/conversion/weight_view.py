"""What `layer.weight` is when the layer holds its weight only in fp8."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_ALIASES = torch.ops.aten.detach.default, torch.ops.aten.alias.default


def refuse_write() -> NoReturn:
    # Rounding again would lose any change below half a step of fp8, such as most of an adapter's.
    raise RuntimeError(
        "This layer holds its weight only in fp8, so the weight cannot be changed, replaced or "
        "trained. Do that before quantize(), or call unfuse() first, or use load_state_dict()."
    )


class WeightView(Tensor):
    """A read-only tensor with no memory, which is dequantised for each operation that reads it.

    So a model that only asks for its dtype or shape pays nothing, and one that multiplies by it
    gets the right result. Its views are read-only too, since a write to them would be lost.
    """

    read: Callable[[], Tensor]
    owner: Any

    def __new__(
        cls,
        read: Callable[[], Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int] | None = None,
        owner: object = None,
    ) -> Self:
        view: Self = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        vars(view).update(read=read, owner=owner)
        return view

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Having this also keeps torch's transformer layers off their own fast path."""
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for place, argument in enumerate(function._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                target = args[place] if place < len(args) else kwargs.get(argument.name)
                if any(isinstance(each, WeightView) for each in tree_leaves(target)):
                    refuse_write()
        if function in _ALIASES:
            return _view_of(args[0], args[0], args[0].read)
        dense, options = tree_map_only(WeightView, lambda view: view.read(), (args, kwargs))
        result = function(*dense, **options)

        def guarded(part: Tensor) -> Tensor:
            is_alias = part.untyped_storage() is dense[0].untyped_storage()  # `to` may copy
            return _view_of(args[0], part, lambda: part) if is_alias else part

        return tree_map_only(Tensor, guarded, result) if function.is_view else result

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" or (name == "requires_grad" and value):
            refuse_write()
        if name == "requires_grad" and self.owner is not None:
            self.owner._required_grad = False
        super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    def data_ptr(self) -> NoReturn:
        raise RuntimeError(
            "This layer holds its weight only in fp8, so a custom kernel cannot read it. Leave the "
            "layer out with quantize(model, skip=...)."
        )

    def __dlpack__(self, **options: Any) -> NoReturn:
        self.data_ptr()  # torch would export a null pointer

    def numpy(self, *, force: bool = False) -> Any:
        array = self.read().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.read().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.read().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Dequantised from fp8:\n{self.read()!r}"


class _TracedWeight(WeightView):
    """The same in compiled code, which can build this one, and drops `dense` if it is not read."""

    dense: Tensor
    owner = None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, dense: Tensor) -> Self:
        options: Any = {"dtype": dense.dtype, "device": dense.device}
        view: Self = Tensor._make_wrapper_subclass(cls, dense.shape, dense.stride(), **options)
        return view

    def __init__(self, dense: Tensor) -> None:
        self.dense = dense

    def read(self) -> Tensor:
        return self.dense

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["dense"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], *layout: Any) -> Tensor:
        return _TracedWeight(parts["dense"])


def traced_weight(dense: Tensor) -> Tensor:
    """`layer.weight` while it is compiled. An exported graph cannot build a tensor subclass."""
    # Dynamo in torch 2.11 takes `is_exporting()` to be always true.
    return dense if torch.compiler._is_exporting_flag else _TracedWeight(dense)


def _view_of(base: Tensor, like: Tensor, read: Callable[[], Tensor]) -> WeightView:
    # A view shares its base's version counter, which a tensor made in inference mode lacks.
    with torch.inference_mode(base.is_inference()):
        if type(base) is _TracedWeight:
            return _TracedWeight(read())
        return WeightView(read, like.shape, like.dtype, like.device, like.stride())
