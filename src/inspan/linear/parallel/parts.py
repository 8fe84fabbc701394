"""A layer whose parameters are sharded into parts, but which saves and loads as a whole layer.

Pickles name `SplitLinear`, this module and its attributes, so keep those names.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from inspan.core.devices import HOST
from inspan.core.errors import DeviceError
from inspan.core.out_of_memory import reports_out_of_memory
from inspan.core.views import describe
from inspan.linear.parallel.members import Members
from inspan.linear.precisions import Precision

_ALIGNMENT = 8  # other sizes make the kernels work on padded copies


def part_widths(hidden_features: int, members: int) -> list[int]:
    """Nearly equal widths, in multiples of 8 where possible. The last takes the remainder."""
    if hidden_features < members:
        raise ValueError(
            f"Expected a hidden feature for each of the {members} devices, but there are only "
            f"{hidden_features}. Use fewer devices."
        )
    unit = _ALIGNMENT if hidden_features >= _ALIGNMENT * members else 1
    each, extra = divmod(hidden_features // unit, members)
    widths = [unit * (each + (rank < extra)) for rank in range(members)]
    widths[-1] += hidden_features % unit
    return widths


class SplitLinear(nn.Module):
    """Holds this process's parts of a layer, as the parameters `part0_weight` and so on.

    The weight is sharded along `axis`. With axis 0 (column-parallel) the bias is sharded too, and
    with axis 1 (row-parallel) it stays whole. This is not an `nn.Linear`, so that initialisers and
    adapters do not mistake a part for a whole layer.
    """

    def __init__(
        self, layer: nn.Linear, precision: Precision, members: Members, widths: list[int], axis: int
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = layer.weight.shape
        self.precision, self.members, self.training = precision, members, layer.training
        self._widths, self._axis = widths, axis
        self._shapes = {name: whole.shape for name, whole in layer.named_parameters()}
        for name, whole in layer.named_parameters():
            for part_name, part in self._scatter(name, whole).items():
                self.register_parameter(part_name, nn.Parameter(part, whole.requires_grad))

    def parts(self, name: str) -> dict[int, Tensor]:
        """This process's parts of "weight" or "bias", by their members' ranks."""
        names = self._part_names(name) if name in self._shapes else {}
        return {rank: getattr(self, part_name) for rank, part_name in names.items()}

    def forward(self, input: Tensor) -> Tensor:
        raise RuntimeError(
            "A layer of a split MLP cannot run alone. Call the MLP, with all its own layers."
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"precision={self.precision!r}, widths={self._widths}, devices={self.members.team}"
        )

    def __getattr__(self, name: str) -> Any:
        self._refuse_whole(name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse_whole(name)  # the members would ignore it and use their parts
        super().__setattr__(name, value)

    def _refuse_whole(self, name: str) -> None:
        if name in ("weight", "bias") and name not in self._parameters:
            raise AttributeError(
                f"A layer of a split MLP has no whole {name}. Use state_dict() and "
                "load_state_dict(), or parameters() for the parts."
            )

    def _is_sharded(self, name: str) -> bool:
        return name == "weight" or self._axis == 0

    def _part_names(self, name: str) -> dict[int, str]:
        if self._is_sharded(name):
            return {rank: f"part{rank}_{name}" for rank in self.members.devices}
        return {self.members.first: name}

    def _shard(self, name: str, whole: Tensor) -> Sequence[Tensor]:
        return whole.split(self._widths, self._axis) if self._is_sharded(name) else [whole]

    def _scatter(self, name: str, whole: Tensor) -> dict[str, Tensor]:
        """This process's parts of rank 0's `whole`, as copies on their members' devices."""
        shards = [*self._shard(name, whole.detach())]
        if not self._is_sharded(name):
            shards *= self.members.size
        copies = self.members.scatter(shards)
        return {part_name: copies[rank] for rank, part_name in self._part_names(name).items()}

    @reports_out_of_memory
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for device in self.members.devices.values():
            if (target := fn(torch.empty(0, device=device)).device) != device:
                raise DeviceError(
                    f"A split MLP stays on its devices, so its part on {device} cannot move to "
                    f"{target}. Move the model before you split it, or load its state_dict() "
                    "into a plain one."
                )
        return super()._apply(fn, recurse)  # type: ignore[no-any-return, no-untyped-call]

    @reports_out_of_memory
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if keep_vars:
            raise ValueError(
                "A split MLP has no whole parameters for keep_vars=True to give. Leave it out, or "
                "use named_parameters() for the parts."
            )
        for name, shape in self._shapes.items():
            parts = {rank: part.detach() for rank, part in self.parts(name).items()}
            whole = torch.empty(shape, dtype=parts[self.members.first].dtype, device=HOST)
            self.members.check_same_call(f"state_dict() of {name} {describe(whole)}")
            self.members.gather(self._shard(name, whole), parts)
            destination[prefix + name] = whole

    @reports_out_of_memory
    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        state = dict(state_dict)
        for name, shape in self._shapes.items():
            key = prefix + name
            whole: Any = state.pop(key, None)
            fits = isinstance(whole, Tensor) and whole.shape == shape and whole.is_floating_point()
            if fits and f"{key}_scale" not in state:
                self.members.check_same_call(
                    f"load_state_dict() of {name}", torch.atleast_2d(whole)
                )
                state |= {
                    prefix + part_name: part
                    for part_name, part in self._scatter(name, whole).items()
                }
                continue
            self.members.check_same_call(f"load_state_dict() with no {name} that fits")
            if key not in state_dict:
                missing_keys.append(key)
            elif fits:
                error_msgs.append(f"{key} is in fp8, with scales, which a split MLP cannot hold.")
            else:
                found = describe(whole) if isinstance(whole, Tensor) else type(whole).__name__
                error_msgs.append(
                    f"Expected {key} to be whole, with floats of shape {tuple(shape)}, "
                    f"but got {found}."
                )
        super()._load_from_state_dict(
            state, prefix, local_metadata, strict, [], unexpected_keys, error_msgs
        )
