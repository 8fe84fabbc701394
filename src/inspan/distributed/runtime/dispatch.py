"""The entry of every collective: finds the communicator, builds the `Call`, and runs it."""

import warnings
from collections.abc import Callable
from typing import Any

from inspan.core.out_of_memory import raise_if_out_of_memory
from inspan.distributed.runtime.arguments import Group
from inspan.distributed.runtime.communicator import Call, communicator_of
from inspan.distributed.runtime.work import Handle


def warn_not_in_group(name: str) -> None:
    warnings.warn(f"{name} does nothing here: this rank is not in that group.", stacklevel=4)


def submit(
    build_call: Callable[..., Call], group: Group, async_op: bool, *arguments: Any
) -> Handle | None:
    communicator = communicator_of(group)
    if communicator is None:
        warn_not_in_group(build_call.__name__)
        return None
    try:
        call = build_call(communicator, *arguments)
    except Exception as error:
        communicator.refuse(build_call.__name__, error, arguments)
        raise_if_out_of_memory(error)
        raise
    return communicator.run(call, async_op)
