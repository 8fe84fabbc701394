"""The torch.distributed back end "inspan", through which torch's own functions reach ours."""

from functools import partial

from torch.distributed import Backend, is_initialized

from inspan.distributed.backend import creation, launch

_registered: set[str] = set()


def prepare(name: str, devices: list[str]) -> None:
    """Runs when torch looks a name up: "inspan", or "ccl", which is "inspan" over oneCCL."""
    if name not in _registered:
        _registered.add(name)  # first, since registering looks the name up too
        create = partial(creation.create_group, None if name == "inspan" else name)
        Backend.register_backend(name, create, extended_api=True, devices=devices)
    if not is_initialized():
        launch.extend_rendezvous()
