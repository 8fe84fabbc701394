"""Replaying launches as a CUDA graph, and ordering the streams that share its buffers."""

import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from inspan.core.cuda.driver import Context, bindings, call, context_of
from inspan.core.cuda.launch import Launch
from inspan.core.errors import DeviceError


class Graph:
    """Some launches in a row. A call queues them all on the current stream, for the price of one.

    It is built node by node. A stream capture would fail if another thread synchronized the device
    meanwhile, and would make that thread fail too.
    """

    def __init__(self, device: torch.device, launches: Sequence[Launch]) -> None:
        self._context, self._launches = context_of(device), launches
        with self._context.loading():
            (graph,) = call("cuGraphCreate", 0)
            try:
                last: list[Any] = []
                for launch in launches:
                    last = [_add_node(graph, launch, last)]
                (self._handle,) = call("cuGraphInstantiate", graph, 0)
            finally:
                call("cuGraphDestroy", graph)
        _on_release(self, self._context, ["cuGraphExecDestroy"], self._handle)

    def __call__(self) -> None:
        self._context.run(call, "cuGraphLaunch", self._handle, self._context.stream())


class StreamFence:
    """Makes the uses of some memory follow one another, whichever streams they are on.

    It also holds `guarded` until the last use has ended. Torch's allocator would otherwise give
    that memory to new work on the stream that it came from.
    """

    def __init__(self, device: torch.device, guarded: object) -> None:
        self._context = context_of(device)
        self._stream: int | None = None
        with self._context:
            (self._event,) = call("cuEventCreate", bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING)
        releases = ["cuEventSynchronize", "cuEventDestroy"]
        _on_release(self, self._context, releases, self._event, guarded)

    def enter(self) -> None:
        """Makes the current stream wait for the last use. The host does not wait."""
        stream = self._context.stream()
        if self._stream not in (None, stream):
            self._context.run(call, "cuStreamWaitEvent", stream, self._event, 0)

    def leave(self) -> None:
        """Ends a use with all that the current stream has queued."""
        self._stream = self._context.stream()
        self._context.run(call, "cuEventRecord", self._event, self._stream)

    def wait(self) -> None:
        """Makes the host wait for the last use."""
        self._context.run(call, "cuEventSynchronize", self._event)


def _node_of(launch: Launch) -> Any:
    node = bindings().CUDA_KERNEL_NODE_PARAMS()
    node.func, node.kernelParams = launch.kernel.function, launch.parameters
    node.gridDimX, node.gridDimY, node.gridDimZ = launch.blocks, 1, 1
    node.blockDimX, node.blockDimY, node.blockDimZ = launch.threads, 1, 1
    node.sharedMemBytes = launch.shared_bytes
    return node


def _add_node(graph: Any, launch: Launch, after: list[Any]) -> Any:
    if not (after and launch.kernel.starts_early):
        return call("cuGraphAddKernelNode", graph, after, len(after), _node_of(launch))[0]
    cuda = bindings()
    edge = cuda.CUgraphEdgeData()
    edge.from_port = cuda.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    edge.type = int(cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    (node,) = call("cuGraphAddKernelNode", graph, [], 0, _node_of(launch))
    suffix = "_v2" * hasattr(cuda, "cuGraphAddDependencies_v2")  # CUDA 13 dropped it
    call("cuGraphAddDependencies" + suffix, graph, after, [node], [edge], 1)
    return node


def _on_release(
    owner: object, context: Context, functions: list[str], handle: Any, held: object = None
) -> None:
    """Calls the driver's `functions` on `handle` when `owner` dies, and only then drops `held`."""
    process = os.getpid()

    def release(held: object) -> None:
        if os.getpid() == process:  # A forked child cannot use its parent's CUDA.
            with suppress(DeviceError), context.loading():  # A lost device has nothing to free.
                for function in functions:
                    call(function, handle)

    weakref.finalize(owner, release, held).atexit = False
