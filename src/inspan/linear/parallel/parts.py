"""A layer's parameters in parts, which save and load as the whole layer."""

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
    """Nearly equal, and aligned where there is enough to go round. The last takes what is odd."""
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
    """Holds what the members in this process have of a layer, as `part0_weight` and so on.

    The weight is cut along `axis`. The bias is cut with its rows, and stays whole otherwise. This
    is no `nn.Linear`, so that initialisers and adapters do not take a part for a whole layer.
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
            for slot, part in self._deal(name, whole).items():
                self.register_parameter(slot, nn.Parameter(part, whole.requires_grad))

    def parts(self, name: str) -> dict[int, Tensor]:
        """The parameters that make up "weight" or "bias" here, by their members' ranks."""
        slots = self._slots(name) if name in self._shapes else {}
        return {rank: getattr(self, slot) for rank, slot in slots.items()}

    def forward(self, input: Tensor) -> Tensor:
        raise RuntimeError(
            "A layer of a split MLP cannot run alone. Call the MLP, with both of its own layers."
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
        self._refuse_whole(name)  # the members would go on using their parts
        super().__setattr__(name, value)

    def _refuse_whole(self, name: str) -> None:
        if name in ("weight", "bias") and name not in self._parameters:
            raise AttributeError(
                f"A layer of a split MLP has no whole {name}. Use state_dict() and "
                "load_state_dict(), or parameters() for the parts."
            )

    def _is_cut(self, name: str) -> bool:
        return name == "weight" or self._axis == 0

    def _slots(self, name: str) -> dict[int, str]:
        if self._is_cut(name):
            return {rank: f"part{rank}_{name}" for rank in self.members.devices}
        return {self.members.first: name}

    def _cut(self, name: str, whole: Tensor) -> Sequence[Tensor]:
        return whole.split(self._widths, self._axis) if self._is_cut(name) else [whole]

    def _deal(self, name: str, whole: Tensor) -> dict[str, Tensor]:
        """This process's parts of rank 0's `whole`, as copies on their members' devices."""
        pieces = [*self._cut(name, whole.detach())]
        copies = self.members.scatter(pieces if self._is_cut(name) else pieces * self.members.size)
        return {slot: copies[rank] for rank, slot in self._slots(name).items()}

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
            self.members.agree(f"state_dict() of {name} {describe(whole)}")
            self.members.gather(self._cut(name, whole), parts)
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
            whole = state.pop(key, None)
            if isinstance(whole, Tensor) and whole.shape == shape and whole.is_floating_point():
                self.members.agree(f"load_state_dict() of {name}", torch.atleast_2d(whole))
                state |= {prefix + slot: part for slot, part in self._deal(name, whole).items()}
                continue
            self.members.agree(f"load_state_dict() with no {name} that fits")
            if key not in state_dict:
                missing_keys.append(key)
            else:
                found = describe(whole) if isinstance(whole, Tensor) else type(whole).__name__
                error_msgs.append(
                    f"Expected {key} to be whole, with floats of shape {tuple(shape)}, "
                    f"but got {found}."
                )
        super()._load_from_state_dict(
            state, prefix, local_metadata, strict, [], unexpected_keys, error_msgs
        )
