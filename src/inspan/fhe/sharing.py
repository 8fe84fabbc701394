"""Broadcasting a cloud key, a public key or ciphertexts from rank 0 of a job to the other ranks."""

import io
from typing import TypeVar, cast, overload

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.core.rank_check import RankDigests
from inspan.core.team import Group, Team
from inspan.fhe.arrays.bits_and_integers import EncryptedBits, EncryptedIntegers
from inspan.fhe.arrays.packed import Packed
from inspan.fhe.keys import CloudKey, PublicKey, SecretKey
from inspan.fhe.loading import load

Public = CloudKey | PublicKey | EncryptedBits | EncryptedIntegers | Packed
Shared = TypeVar("Shared", bound=Public)


@overload
def share(value: None, team: Team) -> Public: ...
@overload
def share(value: Shared | None, team: Team) -> Shared: ...
@reports_out_of_memory
def share(value: Public | None, team: Team) -> Public:
    """Returns the key or the array of rank 0, on every rank.

    Args:
        value: On rank 0, a cloud or public key, or an encrypted or packed array. A secret key is
            refused. The other ranks may pass None.
        team: The ranks, from `inspan.distributed.init()`. In one process, as with a `Pool`, `value`
            comes back as it is.

    >>> import inspan
    >>> from inspan import fhe
    >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
    >>> fhe.share(cloud, inspan.Pool("cpu")) is cloud
    True
    """
    if not isinstance(team, Team):
        raise TypeError(
            f"Expected a team, such as inspan.distributed.init(), but got {type(team).__name__}."
        )
    if not RankDigests(team).has_processes:
        return _checked(value)

    def offer(group: Group) -> bytes | None:
        if group.rank:
            return None
        _checked(value).save(file := io.BytesIO())
        return file.getvalue()

    content = team.run(offer)[0]
    assert content is not None
    return cast(Public, load(content))


def _checked(value: object) -> Public:
    if isinstance(value, SecretKey):
        raise TypeError(
            "A secret key is never sent. Share the cloud key, which keygen returns second."
        )
    if not isinstance(value, Public):
        raise TypeError(
            f"Expected a cloud key or an encrypted array on rank 0, but got {type(value).__name__}."
        )
    return value
