"""ZeRO stage 1, for parameters of any mix of dtypes. Importing torch's class takes a second."""

# Torch's stub leaves out the private members that a subclass needs.
# mypy: disable-error-code="attr-defined, has-type, misc"

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as torch_distributed
from torch import Tensor
from torch.distributed import ProcessGroup, optim
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from inspan.core.devices import HOST
from inspan.core.out_of_memory import reports_out_of_memory
from inspan.distributed.collectives import broadcast
from inspan.distributed.runtime.communicator import communicator_of
from inspan.distributed.team import serialization

_PACK_BYTES = 32 << 20  # the most that is copied, so that small parameters share one broadcast


class ZeroRedundancyOptimizer(optim.ZeroRedundancyOptimizer):
    """Torch's optimizer of this name, for any mix of real and complex parameters and of precisions.

    Each rank keeps the optimizer state of a share of the parameters, updates those, and broadcasts
    them over Inspan's back end.

    Args:
        params: Parameters, or groups of them, in the same order on all ranks.
        optimizer_class: The optimizer that each rank runs on its share.
        process_group: The ranks that share the work. By default all.
        parameters_as_bucket_view: Whether parameters become views of flat buckets, which are
            broadcast with no copy.
        overlap_with_ddp: Whether one of torch's DDP hooks for ZeRO takes the step.
        **defaults: The arguments of `optimizer_class`.

    Example:
        >>> import torch
        >>> import inspan.distributed as dist
        >>> world = dist.init("gloo")
        >>> z, x = torch.tensor(2 + 4j, requires_grad=True), torch.tensor(1.0, requires_grad=True)
        >>> optimizer = dist.ZeroRedundancyOptimizer([z, x], torch.optim.SGD, lr=0.25)
        >>> (x * z.imag).backward()
        >>> optimizer.step()
        >>> z.item(), x.item()
        ((2+3.75j), 0.0)
        >>> dist.destroy_process_group()
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        optimizer_class: type[Optimizer],
        process_group: ProcessGroup | None = None,
        parameters_as_bucket_view: bool = False,
        overlap_with_ddp: bool = False,
        **defaults: Any,
    ) -> None:
        if communicator_of(process_group) is None:
            raise ValueError("Expected a process_group that has this rank.")
        self._needs_contiguous = overlap_with_ddp
        self._consolidated_to: int | None = None
        self._consolidated: dict[int, Any] = {}
        self._flat_buckets: list[tuple[int, Tensor]] = []
        options = process_group, parameters_as_bucket_view, overlap_with_ddp
        super().__init__(params, optimizer_class, *options, **defaults)

    @reports_out_of_memory
    def consolidate_state_dict(self, to: int = 0) -> None:
        """Collects the state on one rank's host, for its `state_dict`. All ranks call this.

        Args:
            to: That rank, within the process group.
        """
        if to not in range(self.world_size):
            raise ValueError(f"Expected a rank from 0 to {self.world_size - 1}, but got {to!r}.")
        self._consolidated, self._consolidated_to = self._gather_state(keeps=self.rank == to), to

    @reports_out_of_memory
    def state_dict(self) -> dict[str, Any]:
        """The whole state, as an unsharded `optimizer_class` would give it.

        After `consolidate_state_dict`, and until the next step, only the chosen rank calls this.
        Otherwise all ranks do, as in torch's `get_state_dict`, and each gets a copy on its host.
        """
        if self._consolidated_to not in (None, self.rank):
            raise RuntimeError(
                f"The state has been consolidated on rank {self._consolidated_to}, and not on this "
                f"one. Call consolidate_state_dict(to={self.rank}) on all ranks."
            )
        is_here = self._consolidated_to is not None
        whole = self._consolidated if is_here else self._gather_state(keeps=True)
        own = self.state
        self.state = defaultdict(dict, {self._index_to_param[i]: whole[i] for i in sorted(whole)})
        try:
            return Optimizer.state_dict(self)
        finally:
            self.state = own

    @reports_out_of_memory
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keeps this rank's share of a whole `state_dict`, made on any number of ranks."""
        self._check_overlap_initialized()
        indices = [index for group in state_dict["param_groups"] for index in group["params"]]
        owners = dict(
            zip(indices, map(self._param_to_rank.get, self._index_to_param), strict=False)
        )
        state: dict[int, Any] = {
            index: entries if owners.get(index) == self.rank else {}
            for index, entries in state_dict["state"].items()
        }
        Optimizer.load_state_dict(self, state_dict | {"state": state})
        self._sync_param_groups(self.param_groups, self.optim.param_groups)
        self.optim.state.clear()
        self.optim.state.update({each: entries for each, entries in self.state.items() if entries})
        self._consolidated, self._consolidated_to = {}, None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds `param_group`, as any optimizer does. All ranks call this."""
        param_group = _listed(param_group)
        _check_parameters(param_group["params"], self._needs_contiguous)
        super().add_param_group(param_group)
        self._all_params = [each for group in self.param_groups for each in group["params"]]
        self._is_trainable_mask = self._get_is_trainable_mask()
        if self.initialized:  # Schedulers read the local optimizer's defaults from these groups.
            self._sync_param_groups(self.optim.param_groups[-1:], self.param_groups[-1:])

    def _verify_and_init_params(self, params: Any) -> Any:
        """Torch's would use up a group's generator, and then train none of its parameters."""
        if isinstance(params, Iterable) and not isinstance(params, Tensor):
            params = [_listed(each) if isinstance(each, dict) else each for each in params]
        return super()._verify_and_init_params(params)

    def _verify_same_dense_param_type(self) -> None:
        """Types may differ, and `add_param_group` checks the rest."""

    def _partition_parameters(self, params_per_rank: list[list[Tensor]] | None = None) -> Any:
        """Balances bytes, where torch balances elements."""
        if params_per_rank is None and not self._partition_parameters_cache:
            self._partition_parameters_cache: list[Any] = [[] for _ in range(self.world_size)]
            loads = [0] * self.world_size
            for group in self.param_groups:
                shares: list[list[Tensor]] = [[] for _ in loads]
                for parameter in sorted(group["params"], key=lambda each: -each.nbytes):
                    rank = loads.index(min(loads))
                    shares[rank].append(parameter)
                    loads[rank] += parameter.nbytes
                self._partition_param_group(group, shares)
        return super()._partition_parameters(params_per_rank)

    def _local_step(
        self,
        gradients: list[Tensor | None] | None = None,
        closure: Callable[[], float] | None = None,
        **kwargs: Any,
    ) -> float | None:
        self._consolidated, self._consolidated_to = {}, None
        if gradients is not None:
            pairs = zip(gradients, self.optim.param_groups[0]["params"], strict=True)
            gradients = [_from_ddp_bucket(*pair) for pair in pairs]
        loss = super()._local_step(gradients, closure, **kwargs)
        # Torch's `get_state_dict` takes a step of its own if `state` is empty. So it has an entry
        # for every parameter, on every rank.
        self.state.update({each: self.optim.state.get(each, {}) for each in self._all_params})
        return loss

    def _shares(self) -> Iterator[tuple[int, list[Tensor]]]:
        """The parameters of each owner, device and dtype, with that owner's global rank."""
        shares = defaultdict(list)
        for parameter, rank in self._param_to_rank.items():
            shares[rank, parameter.device, parameter.dtype].append(parameter)
        for (rank, _, _), parameters in shares.items():
            yield torch_distributed.get_global_rank(self.process_group, rank), parameters

    @reports_out_of_memory
    def _build_param_buckets(self) -> None:
        if not self.parameters_as_bucket_view or self._overlap_with_ddp:
            return
        self._flat_buckets = []
        for owner, parameters in self._shares():
            for parameter in parameters:
                if not parameter.requires_grad:  # It would keep an earlier bucket alive.
                    parameter.data = parameter.data.clone()
            if trained := [each for each in parameters if each.requires_grad]:
                bucket, views = _flat_buffer(trained)
                for parameter, view in zip(trained, views, strict=True):
                    parameter.data = view.copy_(parameter.data)
                self._flat_buckets.append((owner, bucket))

    @reports_out_of_memory
    def _sync_params(self) -> None:
        if self.world_size == 1:
            return
        if self.parameters_as_bucket_view:
            for owner, bucket in self._flat_buckets:
                broadcast(bucket, owner, self.process_group)
            return
        for owner, parameters in self._shares():
            for pack in _packs([each.data for each in parameters]):
                self._broadcast_together(pack, owner)

    def _broadcast_together(self, tensors: list[Tensor], owner: int) -> None:
        if len(tensors) == 1:
            broadcast(tensors[0], owner, self.process_group)
            return
        buffer, views = _flat_buffer(tensors)
        if owner == self.global_rank:
            torch._foreach_copy_(views, tensors)
        broadcast(buffer, owner, self.process_group)
        if owner != self.global_rank:
            torch._foreach_copy_(tensors, views)

    def _gather_state(self, keeps: bool) -> dict[int, Any]:
        """All ranks' state by parameter index, if this rank `keeps` it. Nothing is pickled."""
        self._check_overlap_initialized()
        communicator = communicator_of(self.process_group)
        assert communicator is not None
        whole: dict[int, Any] = {}
        # A rank that came alone must not pair with the others' next collective.
        with communicator.forcing_checks():
            with communicator.refusing("the optimizer's state_dict", []):
                own = {self._param_to_index[key]: it for key, it in self.optim.state.items()}
                own = tree_map_only(Tensor, lambda each: each.to(HOST, copy=True), own)
                sent = serialization.serialize(own)
            for owner in communicator.ranks:
                is_own = owner == self.global_rank
                length = torch.tensor(len(sent.message), device=HOST)
                broadcast(length, owner, self.process_group)
                message = sent.message if is_own else sent.message.new_empty(int(length))
                broadcast(message, owner, self.process_group)
                received = serialization.Deserializer(message)
                buffers = sent.buffers if is_own else received.allocate_buffers(HOST)
                for buffer in buffers:
                    broadcast(buffer, owner, self.process_group)
                if keeps:
                    whole |= received.deserialize(buffers, HOST)
        return whole


def _listed(group: dict[str, Any]) -> dict[str, Any]:
    """The group with its parameters in a list. What is not valid is left for torch to refuse."""
    parameters = group.get("params") if isinstance(group, dict) else None
    if isinstance(parameters, Tensor | Iterator):
        group["params"] = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    return group


def _check_parameters(parameters: Iterable[object], needs_contiguous: bool) -> None:
    for each in parameters:
        if not isinstance(each, Tensor):
            raise TypeError(f"Expected tensors as parameters, but got a {type(each).__name__}.")
        if isinstance(each, DTensor):
            raise ValueError(
                "Expected whole parameters, but got a DTensor. After fully_shard, a plain "
                "optimizer's state is sharded already."
            )
        if each.layout != torch.strided:
            raise ValueError(f"Expected dense parameters, but got one of {each.layout}.")
        if needs_contiguous and not each.is_contiguous():  # DDP would give permuted gradients.
            raise ValueError(
                "With overlap_with_ddp, expected contiguous parameters, but got one with the "
                f"strides {each.stride()}."
            )


def _from_ddp_bucket(gradient: Tensor | None, parameter: Tensor) -> Tensor | None:
    """DDP slices a complex bucket's real view as if each element were one real number."""
    if gradient is None or gradient.dtype == parameter.dtype:
        return gradient
    parts = gradient.as_strided((gradient.numel(), 2), (2, 1), 2 * gradient.storage_offset())
    return torch.view_as_complex(parts).view(parameter.shape)


def _packs(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of at most `_PACK_BYTES`. A larger tensor goes alone."""
    pack: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if pack and size + tensor.nbytes > _PACK_BYTES:
            yield pack
            pack, size = [], 0
        pack.append(tensor)
        size += tensor.nbytes
    yield pack


def _flat_buffer(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """An empty buffer for all tensors, and a view of it for each, in that one's memory format."""
    buffer = tensors[0].new_empty(sum(each.numel() for each in tensors))
    parts = buffer.split([each.numel() for each in tensors])
    strides = [torch.empty_like(each, device="meta").stride() for each in tensors]
    layouts = zip(parts, tensors, strides, strict=True)
    return buffer, [part.as_strided(each.shape, stride) for part, each, stride in layouts]
