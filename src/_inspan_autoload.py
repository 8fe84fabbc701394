"""Tells torch.distributed of the back end "inspan". Every `import torch` ends by running this.

It stands outside the package, so that it costs nothing and a broken Inspan cannot break torch.
"""

import sys
from contextlib import suppress

_DEVICES = ["cpu", "cuda", "xpu"]


class _Name:
    """A constant of torch's `Backend` that registers its back end when it is first read.

    Registering at once would affect other programs: with any plug-in, torch gives a group such as
    "cpu:gloo" no default back end, and it would call "ccl" available where oneCCL is missing.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> str:
        from inspan.distributed.backend import prepare

        prepare(self._name, _DEVICES)
        return self._name


def announce() -> None:
    with suppress(Exception):  # torch may lack `distributed`, or have changed
        backend = sys.modules["torch.distributed"].Backend
        if "INSPAN" not in vars(backend):
            backend.backend_capability["inspan"] = _DEVICES
            backend.backend_list.append("inspan")
            backend.INSPAN = _Name("inspan")
        if "CCL" not in vars(backend):
            backend.CCL = _Name("ccl")
