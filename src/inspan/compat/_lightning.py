"""`qml.device("inspan.qubit")`, with Lightning's `mpi=True`, which joins two parts of Inspan."""

from typing import Any

from inspan import quantum
from inspan.core.team import Team


class QubitDevice(quantum.QubitDevice):
    __doc__ = quantum.QubitDevice.__doc__

    def __init__(self, wires: Any = None, *, mpi: bool = False, **options: Any) -> None:
        if mpi:
            devices = options.get("devices")
            if devices is not None and not isinstance(devices, Team):
                raise ValueError(
                    f"With mpi=True each rank takes a device by itself, but got devices={devices!r}"
                    ". Leave that out, or choose among them by $INSPAN_DEVICES."
                )
            from inspan import distributed

            options = {"shard": True, **options, "devices": devices or distributed.init()}
        super().__init__(wires, **options)
