"""The torch.distributed back end "inspan", through which torch's own functions reach ours."""

from functools import partial

from torch.distributed import Backend

from inspan.distributed.backend import creation, launch


def register(name: str, devices: list[str]) -> None:
    """Registers "inspan", which chooses its transport, or "ccl", which is "inspan" over oneCCL."""
    setattr(Backend, name.upper(), name)
    create = partial(creation.create_group, None if name == "inspan" else name)
    Backend.register_backend(name, create, extended_api=True, devices=devices)
    launch.extend_rendezvous()
