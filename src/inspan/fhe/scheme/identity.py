"""The parameters and key id that tie ciphertexts to their keys."""

from typing import NamedTuple, Self

from inspan.fhe.errors import KeyMismatchError
from inspan.fhe.parameters import Parameters

KEY_ID_BYTES = 16


class Identity(NamedTuple):
    """A key id is random, so it reveals nothing about the key. Trivial ciphertexts have none."""

    parameters: Parameters
    key_id: str | None

    def __str__(self) -> str:
        return f"key {self.key_id or 'none'}, {self.parameters.name} parameters"

    def merged(self, other: "Identity", whose: str) -> "Identity":
        """Returns the identity that both share. `whose` names the owner of `self` in the error."""
        if self.parameters == other.parameters:
            if other.key_id in (None, self.key_id):
                return self
            if self.key_id is None:
                return other
        raise KeyMismatchError(
            f"These bits belong to another key ({other}) than {whose} ({self}). "
            "Use keys and bits that stem from one call of keygen."
        )


class Identified:
    """A key or a packed array. It never changes, so it is its own copy."""

    _identity: Identity

    @property
    def parameters(self) -> Parameters:
        """The parameter set that the secret key was made with."""
        return self._identity.parameters

    @property
    def key_id(self) -> str:
        """A random identifier in hex, which a secret key shares with its keys and ciphertexts."""
        return str(self._identity.key_id)

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__
