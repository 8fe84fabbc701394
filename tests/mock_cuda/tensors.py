"""Tensors on the mock GPUs. They are host tensors, whose storage has a `Memory` as its label."""

import threading
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.mock_cuda.machine import HOST, Region, machine

_FACTORIES = "arange empty empty_strided eye full linspace ones rand randint randn randperm zeros"
_LIKES = "empty full ones rand randint randn zeros"
_RETURN_TO_HOST = {"_local_scalar_dense", "allclose", "equal", "is_nonzero", "item"}
_SIZED_BY_DATA = {"_unique2", "bincount", "masked_select", "nonzero", "unique_consecutive"}
_TAKE_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
_REAL = torch._C.TensorBase


@contextmanager
def unwatched():
    """Inside, all tensors are the host tensors that they really are, as for a kernel's own code."""
    thread = machine.thread
    previous, thread.is_unwatched = thread.is_unwatched, True
    try:
        yield
    finally:
        thread.is_unwatched = previous


def _is_watched():
    return machine.count and not machine.thread.is_unwatched


def _storage(tensor):
    return _REAL.untyped_storage(tensor) if torch._C._has_storage(tensor) else None


def memory_of(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return getattr(_storage(tensor), "memory", None) if _is_watched() else None


def _index(tensor):
    """The index of its GPU, or None on the host."""
    return memory.queue.index if (memory := memory_of(tensor)) else None


def _target(device):
    is_gpu = isinstance(device, int) or torch.device(device).type == "cuda"
    return machine.index_of(device) if is_gpu else None


def uses(tensors, is_write):
    """What `Machine.perform` takes, for those of the tensors that a GPU can reach."""
    found = []
    for tensor in tensors:
        if (memory := memory_of(tensor)) and tensor.numel():
            size = tensor.itemsize
            strides = *(size * stride for stride in tensor.stride()), 1
            region = Region(size * tensor.storage_offset(), (*tensor.shape, size), strides)
            found.append((memory, region, is_write))
    return found


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_floating(tensor):
    """C++ makes temporaries "on the same device", which is really the host. Their use tells."""
    return getattr(_storage(tensor), "is_floating", False) and not memory_of(tensor)


class _Watcher(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not _is_watched():
            return function(*args, **kwargs)
        with unwatched():
            result = function(*args, **kwargs)
        if function.__name__.startswith("_foreach_"):  # Each position may have its own device.
            for at in range(len(args[0])):
                own = [each[at] if isinstance(each, list) else each for each in args]
                _account_for(function, own, kwargs, [result[at]] if result else [])
        else:
            _account_for(function, args, kwargs, _tensors(result))
        return result


def _account_for(function, args, kwargs, results):
    name, inputs = function.overloadpacket.__name__, _tensors((args, kwargs))
    results = [each for each in results if not each.is_meta]
    new = [each for each in results if all(_storage(each) is not _storage(old) for old in inputs)]
    if not any(map(memory_of, inputs)):
        if all(_is_floating(each) for each in inputs):
            for storage in filter(lambda each: each is not None, map(_storage, new)):
                storage.is_floating = True
        return
    if not new and (function.is_view or torch.Tag.inplace_view in function.tags):
        return
    if name == "copy_" and not any(map(_is_floating, args[:2])):
        _copy(*args, **kwargs)
        return
    schema = function._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    written = _tensors(
        [given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
    )
    read = [] if name.startswith("new_") or name.endswith("_like") else inputs
    index = _common_index(name, inputs, written)
    if index is not None:
        for tensor in (each for each in (*new, *inputs) if each is not None):
            if not memory_of(tensor) and (_is_floating(tensor) or any(tensor is n for n in new)):
                machine.allocate(_storage(tensor), index)
        if machine.thread.contexts[-1] is None and index == 0:
            machine.thread.contexts[-1] = 0
    if "empty" not in name:
        queue = machine.current_queue(index)
        machine.perform(name, queue, uses([*written, *new], True) + uses(read, False))
        if name in _RETURN_TO_HOST | _SIZED_BY_DATA:
            machine.synchronize(queue)


def _common_index(name, inputs, written):
    """Torch's rule: the host may give only scalars that are read, and indices."""
    exempt = inputs[1:-1] if "put" in name else inputs[1:]
    exempt = [each for each in exempt if name in _TAKE_HOST_INDICES]
    exempt += [each for each in inputs if not each.dim() and all(each is not w for w in written)]
    indices = {
        _index(each)
        for each in inputs
        if _index(each) is not None or not (_is_floating(each) or any(each is e for e in exempt))
    }
    if len(indices) > 1:
        names = sorted(str(machine.current_queue(index).device) for index in indices)
        machine.fail(f"{name} got tensors on {' and '.join(names)}.")
    return next(iter(indices), None)


def _copy(destination, source, non_blocking=False):
    """As torch's: between GPUs it runs on the source's stream, and the other waits for it."""
    there, here = (machine.current_queue(_index(each)) for each in (destination, source))
    queue = there if here is HOST else here
    name = "copy_" if here is there else f"{here.device} to {there.device}"
    if HOST not in (here, there):
        here.wait(machine.mark(there))
    machine.perform(name, queue, uses([destination], True) + uses([source], False))
    if HOST not in (here, there):
        there.wait(machine.mark(here))
    elif pinned := non_blocking and memory_of(source if here is HOST else destination):
        pinned.recorded.add(queue)
    elif not (non_blocking and here is HOST):
        machine.synchronize(queue)


def _factory(original, is_like=False):
    def make(*args, device=None, pin_memory=False, **kwargs):
        if not _is_watched() or kwargs.get("out") is not None:
            return original(*args, device=device, pin_memory=pin_memory, **kwargs)
        index = _target(device) if device is not None else _index(args[0]) if is_like else None
        with unwatched():
            tensor = original(*args, device=device if index is None else "cpu", **kwargs)
        if index is not None or pin_memory:
            machine.allocate(_storage(tensor), index)
            if "empty" not in original.__name__:
                machine.perform(
                    original.__name__, machine.current_queue(index), uses([tensor], True)
                )
        return tensor

    return make


def _from_data(original):
    def make(data, *args, device=None, **kwargs):
        if (
            not _is_watched()
            or device is None
            or not (_target(device) is not None or _is_gpu(data))
        ):
            return original(data, *args, device=device, **kwargs)
        wants_grad = kwargs.pop("requires_grad", False)
        tensor = original(data, *args, **kwargs).to(device)
        return tensor.requires_grad_() if wants_grad else tensor

    return make


def _is_gpu(data):
    return isinstance(data, Tensor) and _index(data) is not None


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device, non_blocking):
        ctx.device = tensor.device
        is_pinned = non_blocking and device.type == "cpu"
        moved = torch.empty_like(tensor, device=device, pin_memory=is_pinned)
        return moved.copy_(tensor, non_blocking)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.device), None, None


def _to(tensor, *args, copy=False, **kwargs):
    if not _is_watched():
        return _REAL.to(tensor, *args, copy=copy, **kwargs)
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    if device is None or device.type == "meta":
        return _REAL.to(tensor, *args, copy=copy, **kwargs)
    if _target(device) != _index(tensor):
        tensor, copy = _Move.apply(tensor, device, non_blocking), False
    options = {"copy": copy, "memory_format": layout or torch.preserve_format}
    return _REAL.to(tensor, "cpu", dtype or tensor.dtype, **options)


def _numpy(tensor, *, force=False):
    if _is_gpu(tensor) and not force:
        machine.fail(f"NumPy got a tensor on {tensor.device}.")
    return _on_host(_REAL.numpy, tensor, force=force)


def _on_host(method, tensor, **options):
    if memory_of(tensor):
        machine.perform(method.__name__, HOST, uses([tensor := tensor.cpu()], False))
    with unwatched():
        return method(tensor, **options)


def _record_stream(tensor, stream):
    memory_of(tensor).recorded.add(stream.queue)


def _device(tensor):
    return memory.queue.device if (memory := memory_of(tensor)) else _REAL.device.__get__(tensor)


@contextmanager
def watching():
    """A mode's own `with` would set flags for the whole process."""
    torch._C._push_on_torch_dispatch_stack(_Watcher())
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def install(patch):
    patch.setattr(threading.Thread, "run", watching()(threading.Thread.run))
    for name in _FACTORIES.split():
        patch.setattr(torch, name, _factory(getattr(torch, name)))
    for name in (f"{each}_like" for each in _LIKES.split()):
        patch.setattr(torch, name, _factory(getattr(torch, name), is_like=True))
    for name in "tensor", "as_tensor", "asarray":
        patch.setattr(torch, name, _from_data(getattr(torch, name)))
    members = {
        "cpu": lambda tensor: tensor.to("cpu"),
        "cuda": lambda tensor, device="cuda", **options: tensor.to(device, **options),
        "device": property(_device),
        "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
        "is_cuda": property(_is_gpu),
        "is_pinned": lambda tensor: bool(memory_of(tensor)) and not _is_gpu(tensor),
        "new_tensor": lambda tensor, data, **options: torch.tensor(
            data, **{"dtype": tensor.dtype, "device": tensor.device} | options
        ),
        "numpy": _numpy,
        "pin_memory": lambda it: torch.empty_like(it, pin_memory=True).copy_(it),
        "record_stream": _record_stream,
        "to": _to,
        "tolist": lambda tensor: _on_host(_REAL.tolist, tensor),
        "__repr__": unwatched()(Tensor.__repr__),
    }
    for name in "new_empty", "new_full", "new_ones", "new_zeros":
        members[name] = _factory(getattr(_REAL, name), is_like=True)
    for name, member in members.items():
        patch.setattr(Tensor, name, member, raising=False)
    patch.setattr(
        torch._C._dynamo.guards,
        "_empty_strided_cuda",
        lambda sizes, strides, dtype: torch.empty_strided(
            sizes, strides, dtype=dtype, device="cuda"
        ),
    )
