"""Checking the arguments of the device."""

from collections.abc import Sequence
from numbers import Integral, Number, Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from pennylane.math import get_interface

from inspan.quantum.plugin.convert.parameters import is_tracer
from inspan.quantum.scheduling.shard_limits import team_obstacle

if TYPE_CHECKING:
    from inspan.quantum.plugin.gradients.frameworks.jax_keys import TracedSeed

ShotsLike = int | Sequence[int | tuple[int, int]] | None
Seed = Literal["global"] | ArrayLike | np.random.Generator | np.random.SeedSequence | None

_DTYPES = {"complex128": torch.complex128, "complex64": torch.complex64}
# These choose how Lightning works, and have no counterpart here.
_IGNORED = ("mcmc", "kernel_name", "num_burnin", "use_async", "mpi_buf_size", "kokkos_args")


def check_wires(wires: Any) -> None:
    expected = "Expected wires to be a count or a list of labels"
    if isinstance(wires, Number) and not isinstance(wires, Integral):
        raise TypeError(f"{expected}, but got {wires}.")
    if isinstance(wires, Integral) and wires < 0:
        raise ValueError(f"{expected}, but got {wires}.")


def parse_dtype(c_dtype: Any) -> torch.dtype:
    try:
        is_torch = isinstance(c_dtype, torch.dtype)
        return _DTYPES[str(c_dtype).removeprefix("torch.") if is_torch else np.dtype(c_dtype).name]
    except (KeyError, TypeError):
        raise TypeError(
            f"Expected c_dtype to be numpy.complex128 or numpy.complex64, but got {c_dtype!r}."
        ) from None


def parse_batch_obs(batch_obs: Any) -> bool | int:
    if isinstance(batch_obs, bool | np.bool_):
        return bool(batch_obs)
    if isinstance(batch_obs, int | np.integer) and batch_obs >= 0:
        return int(batch_obs) or False
    raise ValueError(f"Expected batch_obs to be True, False or a count, but got {batch_obs!r}.")


def parse_shard(shard: Any, members: int) -> bool | None:
    if not isinstance(shard, bool | np.bool_ | None):
        raise TypeError(f"Expected shard to be True, False or None, but got {shard!r}.")
    if shard and (obstacle := team_obstacle(members)):
        raise ValueError(f"Cannot shard states: {obstacle}.")
    return None if shard is None else bool(shard)


def parse_seed(seed: Any) -> "np.random.Generator | TracedSeed":
    if isinstance(seed, str) and seed == "global":
        seed = np.random.randint(2**31 - 1)  # noqa: NPY002  (that is what "global" asks for)
    elif get_interface(seed) == "jax":
        from inspan.quantum.plugin.gradients.frameworks.jax_keys import TracedSeed, key_words

        if is_tracer(seed := key_words(seed)):
            return TracedSeed(seed)
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise ValueError(
            "Expected seed to be 'global', None, a natural number, a NumPy generator or a JAX "
            f"key, but got {seed!r}."
        ) from None


def parse_readout_prob(probability: Any) -> float:
    expected = "Expected readout_prob to be None or a number in [0, 1]"
    if not isinstance(probability, Real | None):
        raise TypeError(f"{expected}, but got {probability!r}.")
    if not 0 <= (chance := float(probability or 0)) <= 1:
        raise ValueError(f"{expected}, but got {probability}.")
    return chance


def check_lightning_options(device: str, options: dict[str, Any]) -> None:
    if options.get("mpi"):
        raise ValueError(
            f"Only qml.device({device!r}) takes mpi=True. To this class, pass "
            "devices=inspan.distributed.init() and shard=True."
        )
    if unknown := [name for name in options if name not in (*_IGNORED, "mpi")]:
        raise TypeError(f"{device} got an unexpected keyword argument {unknown[0]!r}.")
