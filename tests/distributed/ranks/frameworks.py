"""Other people's training code on the back end "inspan", against one process's result."""

import logging
import os
import shutil
import tempfile
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as td
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import inspan.distributed as dist

STARTS_THROUGH_TORCH = True
STEPS, ROWS = 3, 12


class Mixed(nn.Module):
    def __init__(self, inner=torch.complex128):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(4, 6, dtype=torch.float64)
        self.inner = nn.Linear(6, 6, dtype=inner)
        self.last = nn.Linear(6, 1, dtype=torch.float64)
        self.inner_dtype = inner

    def forward(self, x):
        """The loss, as a mean over the rows."""
        hidden = self.inner(self.first(x).tanh().to(self.inner_dtype)).abs()
        return (self.last(hidden) - x[:, :1]).square().mean()


def batches(device):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(STEPS, ROWS, 4, dtype=torch.float64, generator=generator).to(device)


def share(world):
    return batches(world.device)[:, world.rank :: world.size]


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.05)


def train(model, steps, optimizer=None):
    optimizer = optimizer or adam(model)
    for batch in steps:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()


def assert_as_one_process(state, inner=torch.complex128):
    train(alone := Mixed(inner), batches("cpu"))
    whole = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}
    torch.testing.assert_close(whole, alone.state_dict(), check_device=False)
    assert not alone.inner.weight.allclose(Mixed(inner).inner.weight)


@contextmanager
def shared_folder(world):
    td.broadcast_object_list(box := [tempfile.mkdtemp() if world.rank == 0 else None])
    yield box[0]
    td.barrier()
    if world.rank == 0:
        shutil.rmtree(box[0])


def mesh_of(world):
    return init_device_mesh(world.device.type, (world.size,))


def check_ddp(world):
    for options in {}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}:
        model = Mixed().to(world.device)
        train(DistributedDataParallel(model, bucket_cap_mb=1e-4, **options), share(world))
        assert_as_one_process(model.state_dict())


def check_ddp_with_uneven_inputs(world):
    """Only rank 0 makes the last step, and takes all of its batch."""
    wrapped = DistributedDataParallel(model := Mixed().to(world.device))
    with wrapped.join(divide_by_initial_world_size=False):
        train(wrapped, [*share(world)[:-1], *batches(world.device)[-1:][: world.rank == 0]])
    assert_as_one_process(model.state_dict())


def check_ddp_with_a_hook(world):
    for hook in default_hooks.allreduce_hook, dist.allreduce_hook:
        wrapped = DistributedDataParallel(model := Mixed().to(world.device))
        wrapped.register_comm_hook(None, hook)
        train(wrapped, share(world))
        assert_as_one_process(model.state_dict())


def check_compiled_ddp(world):
    wrapped = DistributedDataParallel(model := Mixed().to(world.device))
    counters = torch._dynamo.utils.counters
    train(torch.compile(wrapped, backend="aot_eager"), share(world))
    assert counters["stats"]["unique_graphs"]
    assert_as_one_process(model.state_dict())


def check_ddp_whose_ranks_disagree_raises(world):
    group = td.new_group()
    wrapped = DistributedDataParallel(Mixed(torch.float64).to(world.device), process_group=group)
    loss = wrapped(share(world)[0])
    with pytest.raises(RuntimeError, match="do not match"):
        td.barrier(group) if world.rank else loss.backward()


def check_fsdp2(world):
    """Torch's `fully_shard` takes only real parameters, and ours any."""
    for shard, inner in (fully_shard, torch.float64), (dist.fully_shard, torch.complex128):
        model, mesh = Mixed(inner).to(world.device), mesh_of(world)
        for module in model.inner, model:
            shard(module, mesh=mesh)
        train(model, share(world))
        assert_as_one_process(model.state_dict(), inner)


def check_dtensor(world):
    mesh, model = mesh_of(world), Mixed().to(world.device)
    z = model.inner.weight.detach()
    rows = distribute_tensor(z, mesh, [Shard(0)])
    columns = rows.redistribute(mesh, [Shard(1)])
    assert columns.to_local().equal(z.chunk(world.size, 1)[world.rank])
    product = columns @ rows
    assert product.placements == (Partial(),)
    torch.testing.assert_close(product.redistribute(mesh, [Shard(0)]).full_tensor(), z @ z)
    for name, parameter in list(model.named_parameters()):
        placement = Shard(0) if name.startswith("inner") else Replicate()
        module, attribute = name.split(".")
        spread = nn.Parameter(distribute_tensor(parameter.detach(), mesh, [placement]))
        setattr(getattr(model, module), attribute, spread)
    train(model, [distribute_tensor(each, mesh, [Shard(0)]) for each in batches(world.device)])
    assert_as_one_process(model.state_dict())


def check_distributed_checkpoints(world):
    def fresh():
        wrapped = DistributedDataParallel(Mixed().to(world.device))
        return wrapped, adam(wrapped)

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def save_in_the_background(state, checkpoint_id):
        apart = td.new_group()
        checkpoint.async_save(state, checkpoint_id=checkpoint_id, process_group=apart).result()

    for save in checkpoint.save, save_in_the_background:
        with shared_folder(world) as folder:
            model, optimizer = fresh()
            train(model, share(world)[:1], optimizer)
            save(state_of(model, optimizer), checkpoint_id=folder)
            model, optimizer = fresh()
            checkpoint.load(state := state_of(model, optimizer), checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        train(model, share(world)[1:], optimizer)
        assert_as_one_process(model.module.state_dict())


def as_if_under_torchrun(world):
    """Both frameworks read these variables, and then adopt the group that exists."""
    place = {"RANK": world.rank, "LOCAL_RANK": world.rank, "WORLD_SIZE": world.size}
    place |= {"LOCAL_WORLD_SIZE": world.size, "TORCHELASTIC_RUN_ID": "0", "GROUP_RANK": 0}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
    if world.device.type == "cuda":  # the ranks may share it
        place["LOCAL_RANK"] = world.device.index
    return mock.patch.dict(os.environ, {name: str(value) for name, value in place.items()})


def check_lightning(world):
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Mixed()

        def training_step(self, batch):
            self.log("rank", float(self.global_rank), sync_dist=True)
            return self.model(batch)

        def configure_optimizers(self):
            return adam(self)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    extras = "logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"
    quiet = dict.fromkeys(extras, False)
    on_gpu = world.device.type == "cuda"
    with as_if_under_torchrun(world), warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(
            accelerator=world.device.type,
            **{"devices": [world.device.index], "num_nodes": world.size}
            if on_gpu
            else {"devices": world.size},
            strategy=DDPStrategy(process_group_backend="inspan"),
            max_epochs=1,
            use_distributed_sampler=False,
            **quiet,
        )
        trainer.fit(task := Task(), DataLoader(share(world), None))
    assert_as_one_process(task.model.state_dict())
    assert trainer.callback_metrics["rank"] == (world.size - 1) / 2
    table = torch.arange(9.0, device=world.device).view(3, 3)
    assert trainer.strategy.reduce(table.clone()[:, 0], reduce_op="sum").equal(
        world.size * table[:, 0]
    )


def check_accelerate(world):
    from accelerate import Accelerator

    with as_if_under_torchrun(world):
        accelerator = Accelerator(cpu=world.device.type == "cpu")
    assert accelerator.num_processes == world.size
    loader = DataLoader(TensorDataset(batches("cpu").flatten(0, 1)), ROWS // world.size)
    model, optimizer, loader = accelerator.prepare(model := Mixed(), adam(model), loader)
    for (batch,) in loader:
        optimizer.zero_grad()
        accelerator.backward(model(batch))
        optimizer.step()
    assert_as_one_process(accelerator.unwrap_model(model).state_dict())
    gathered = accelerator.gather(torch.tensor([1j * world.rank], device=accelerator.device))
    assert gathered.tolist() == [1j * rank for rank in range(world.size)]
