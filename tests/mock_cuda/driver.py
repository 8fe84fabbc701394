"""The CUDA driver on the mock GPUs. Every handle belongs to the context that it was made in.

Nothing is compiled. A kernel reads the tensors that its source declares `const`, and writes the
others. Of an address inside a record, it is taken to read one byte.
"""

import ctypes
import re
import struct
from pathlib import Path
from types import SimpleNamespace
from weakref import WeakValueDictionary

import torch
from cuda.bindings import driver as cuda

from inspan.core.cuda.background import compiler
from inspan.core.cuda.launch import Kernel
from tests.mock_cuda import runtime, tensors
from tests.mock_cuda.machine import Region, machine

_handles = [None]
_packed = WeakValueDictionary()  # the buffers of prepared launches, by address


def _context():
    if (index := machine.thread.contexts[-1]) is None:
        machine.fail("The driver is called with no current context.")
    machine.touch(index)
    return index


def _new(**fields):
    with machine.lock:
        _handles.append(SimpleNamespace(index=_context(), **fields))
        return [len(_handles) - 1]


def _own(handle, kind):
    if (found := _handles[int(handle)]).index != _context():
        machine.fail(f"A {kind} of cuda:{found.index} is used in the context of cuda:{_context()}.")
    return found


def _queue(stream):
    """Stream 0 is the default stream of whichever context is current."""
    if (queue := machine.queue(_context(), int(stream))).index != _context():
        machine.fail(f"Work for {queue} is queued in the context of cuda:{_context()}.")
    return queue


def _at(address, nbytes, is_write):
    with machine.lock:
        for storage in machine.storages:
            if 0 <= (start := address - storage.data_ptr()) < storage.nbytes():
                return [(storage.memory, Region(start, (nbytes,), (1,)), is_write)]
    return []


def _get_function(module, name):
    text, name = _own(module, "module").text, name.decode()
    declared = re.search(rf"__global__[^;{{]*?\b{name}\(([^)]*)\)", text)
    parameters = declared[1].split(",") if declared else []
    writes = {at for at, each in enumerate(parameters) if "*" in each and "const" not in each}
    return _new(name=name, writes=writes)


def _launch(function, stream, parameters):
    kernel, queue = _own(function, "kernel"), _queue(stream)
    packed = _packed.get(int(parameters))
    arguments, uses = [machine.thread.record] if packed is None else packed.arguments, []
    for at, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor):
            uses += tensors.uses([argument], at in kernel.writes)
        elif not isinstance(argument, int | None):
            record = argument if isinstance(argument, bytes) else argument.tobytes()
            words = struct.unpack_from(f"{len(record) // 8}Q", record)
            uses += [use for word in words if word >> 20 for use in _at(word, 1, False)]
    _perform(kernel.name, queue, uses)
    with tensors.unwatched():
        machine.kernels.get(kernel.name, lambda *_: None)(*arguments)


def _perform(name, queue, uses):
    for memory, _, _ in uses:
        if memory.queue.index not in (None, queue.index):
            machine.fail(f"{name} on {queue} got memory of {memory.queue.device}.")
    machine.perform(name, queue, uses)


def _copy(target, source, nbytes, stream):
    _perform("copy_", _queue(stream), _at(target, nbytes, True) + _at(source, nbytes, False))
    ctypes.memmove(target, source, nbytes)


def _add_node(graph, after, count, node):
    _own(node.func, "kernel")
    _own(graph, "graph").nodes.append((int(node.func), int(node.kernelParams)))
    return _new()


def _launch_graph(graph, stream):
    for function, parameters in _own(graph, "graph").nodes:
        _launch(function, stream, parameters)


def _record_event(event, stream):
    _own(event, "event").event.record(runtime.Stream(queue=_queue(stream)))


def _attribute(value):
    """Answers a question about a kernel."""
    return lambda function: _own(function, "kernel") and [value]


def _set_context(context):
    machine.thread.contexts[-1] = context - 1


def _pop_context():
    machine.thread.contexts.pop()


# Each returns its results as a list, if it has any. A context's handle is its device's index + 1.
_FUNCTIONS = {
    "cuCtxGetCurrent": lambda: [0 if (top := machine.thread.contexts[-1]) is None else top + 1],
    "cuCtxPopCurrent": _pop_context,
    "cuCtxPushCurrent": lambda context: machine.thread.contexts.append(context - 1),
    "cuCtxSetCurrent": _set_context,
    "cuDeviceGet": lambda index: [index],
    "cuDeviceGetAttribute": lambda attribute, device: [227 << 10],  # only shared memory is asked
    "cuDevicePrimaryCtxRetain": lambda index: machine.touch(index) or [index + 1],
    "cuDriverGetVersion": lambda: [13000],
    "cuEventCreate": lambda flags: _new(event=runtime.Event()),
    "cuEventDestroy": lambda event: None,
    "cuEventRecord": _record_event,
    "cuEventSynchronize": lambda event: _handles[event].event.synchronize(),
    "cuFuncGetAttribute": lambda attribute, function: _attribute(0)(function),
    "cuFuncSetAttribute": lambda function, *_: _attribute(0)(function),
    "cuGetErrorString": lambda status: [b"an illegal memory access was encountered"],
    "cuGraphAddDependencies": lambda *_: None,
    "cuGraphAddDependencies_v2": lambda *_: None,
    "cuGraphAddKernelNode": _add_node,
    "cuGraphCreate": lambda flags: _new(nodes=[]),
    "cuGraphDestroy": lambda graph: None,
    "cuGraphExecDestroy": lambda graph: None,
    "cuGraphInstantiate": lambda graph, flags: _new(nodes=_own(graph, "graph").nodes),
    "cuGraphLaunch": _launch_graph,
    "cuLaunchKernel": lambda function, *rest: _launch(function, *rest[-3:-1]),
    "cuLaunchKernelEx": lambda config, function, at, _: _launch(function, config.hStream, at),
    "cuMemcpyDtoDAsync": _copy,
    "cuModuleGetFunction": _get_function,
    "cuModuleLoadData": lambda code: _new(text=Path(code).read_text()),
    "cuOccupancyMaxActiveBlocksPerMultiprocessor": lambda function, *_: _attribute(1)(function),
    "cuStreamIsCapturing": lambda stream: _queue(stream) and [False],
    "cuStreamWaitEvent": lambda stream, event, _: _queue(stream).wait(_handles[event].event.clock),
    "cuThreadExchangeStreamCaptureMode": lambda mode: [mode],
}


def _with_status(function):
    def call(*arguments):
        try:
            return cuda.CUresult.CUDA_SUCCESS, *(function(*arguments) or ())
        except torch.AcceleratorError:
            return (cuda.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS,)

    return call


def install(patch):
    for name, function in _FUNCTIONS.items():
        patch.setattr(cuda, name, _with_status(function), raising=False)
    patch.setattr(compiler, "code", lambda source, architecture: source.path)
    # The real driver knows the sizes of a kernel's parameters from its code. This one is told.
    prepare, launch = Kernel.prepare, Kernel.launch

    def telling_prepare(kernel, *arguments, **grid):
        prepared = prepare(kernel, *arguments, **grid)
        packed = _packed[prepared.parameters] = prepared.memory[0]
        packed.arguments = arguments
        return prepared

    def telling_launch(kernel, record, *grid, **named):
        machine.thread.record = record
        launch(kernel, record, *grid, **named)

    patch.setattr(Kernel, "prepare", telling_prepare)
    patch.setattr(Kernel, "launch", telling_launch)
