"""A member's back end, with the collectives that it needs if it holds a shard."""

from collections.abc import Callable, Hashable
from functools import reduce
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch

from inspan.core.member import checkpoint
from inspan.core.team import Group
from inspan.core.transfer import MIN_EXCHANGE_BYTES, finish
from inspan.quantum.backends import Backend
from inspan.quantum.compiler.frame import UNSHARDED, Shard
from inspan.quantum.ir.gf2 import bits_of

_MAX_GATHERED_BYTES = 64 << 10  # Below this, latency counts, and an all-gather is one round.

_Constant = TypeVar("_Constant")


class Worker(NamedTuple):
    backend: Backend
    group: Group | None = None  # the members that hold the shards, which all make the same calls
    constants: dict[Hashable, Any] | None = None  # kept from run to run of one resident job

    @property
    def shard(self) -> Shard:
        return Shard(bits_of(self.group.size), self.group.rank) if self.group else UNSHARDED

    def constant(self, key: Hashable, make: Callable[[], _Constant]) -> _Constant:
        """Tables on the device, made from the job's coefficients or arrays."""
        if self.constants is None:
            return make()
        if key not in self.constants:
            made = make()
            finish(self.backend.device)  # Other streams may be the next to read them.
            self.constants.setdefault(key, made)
        return cast(_Constant, self.constants[key])

    def total(self, addend: np.ndarray) -> np.ndarray:
        """The sum over the shards, with the same bits on each. It may overwrite `addend`."""
        if not (self.group and addend.size):
            return addend
        addend = np.require(addend, requirements=["C", "W"])
        if addend.nbytes > _MAX_GATHERED_BYTES:
            self.group.all_reduce(torch.from_numpy(addend))
            return addend
        addends = np.empty((self.group.size, *addend.shape), addend.dtype)
        self.group.all_gather(torch.from_numpy(addends), torch.from_numpy(addend))
        return np.asarray(reduce(np.add, addends))

    def exchange(
        self,
        states: torch.Tensor,
        local_bits: int,
        slab_bits: int = 0,
        source: torch.Tensor | None = None,
    ) -> None:
        """Swaps the top bits of a slab's index with the global bits. It is its own inverse.

        With a `source`, that stays as it is, and `states` become its exchanged copy.
        """
        assert self.group
        size, members = 1 << local_bits - slab_bits, self.group.size

        def parts_of(tensor: torch.Tensor) -> list[torch.Tensor]:
            shards = tensor.view(-1, tensor.shape[-1] >> slab_bits)[:, :size]
            # One shard is contiguous, and needs no copy. Small ones are quicker together.
            groups = shards.split(max(MIN_EXCHANGE_BYTES // shards[0].nbytes, 1))
            return [some.unflatten(1, (members, -1)).transpose(0, 1) for some in groups]

        outputs = inputs = parts_of(states)
        if source is not None:
            inputs = parts_of(source)
            states[..., 1 << local_bits :] = 0  # A back end may pad a small shard.
        for output, input in zip(outputs, inputs, strict=True):
            checkpoint()
            self.group.all_to_all(output, input)
