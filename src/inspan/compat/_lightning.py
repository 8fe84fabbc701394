"""The PennyLane devices, with Lightning's `mpi=True`, which joins two parts of Inspan."""

from collections.abc import Hashable, Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from inspan import quantum
from inspan.core.devices import DeviceNames
from inspan.core.team import Team
from inspan.quantum.plugin.options import Seed, ShotsLike
from inspan.quantum.scheduling.shard_limits import team_obstacle


class QubitDevice(quantum.QubitDevice):
    __doc__ = (quantum.QubitDevice.__doc__ or "").replace(
        "lightning_options:",
        "mpi: True shards each state over the ranks of `inspan.distributed.init()`, if their\n"
        "            number is a power of two.\n"
        "        lightning_options:",
    )

    def __init__(
        self,
        wires: int | Iterable[Hashable] | None = None,
        *,
        devices: Team | DeviceNames | None = None,
        c_dtype: DTypeLike = np.complex128,
        batch_obs: bool | int = True,
        shard: bool | None = None,
        backend: Literal["reference"] | None = None,
        shots: ShotsLike = None,
        seed: Seed = "global",
        mpi: bool = False,
        **lightning_options: Any,
    ) -> None:
        if mpi:
            devices, shard = _on_ranks(devices, shard)
        super().__init__(
            wires,
            devices=devices,
            c_dtype=c_dtype,
            batch_obs=batch_obs,
            shard=shard,
            backend=backend,
            shots=shots,
            seed=seed,
            **lightning_options,
        )


class MixedDevice(quantum.MixedDevice):
    __doc__ = quantum.MixedDevice.__doc__

    def __init__(
        self, wires: int | Iterable[Hashable] | None = None, *, mpi: bool = False, **options: Any
    ) -> None:
        if mpi:
            team, shard = _on_ranks(options.get("devices"), options.get("shard"))
            options |= {"devices": team, "shard": shard}
        super().__init__(wires, **options)


def _on_ranks(devices: Team | DeviceNames | None, shard: bool | None) -> tuple[Team, bool | None]:
    if devices is not None and not isinstance(devices, Team):
        raise ValueError(
            f"With mpi=True each rank takes a device by itself, but got devices={devices!r}. "
            "Leave that out, or choose among them by $INSPAN_DEVICES."
        )
    from inspan import distributed

    team = devices or distributed.init()
    return team, True if shard is None and not team_obstacle(team.size) else shard
