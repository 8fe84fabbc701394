"""The exceptions of `inspan.fhe`."""

from inspan.core.errors import InspanError


class FileFormatError(InspanError, ValueError):
    """A file is damaged, malformed, too new, or not of the kind that was expected."""


class KeyMismatchError(InspanError, ValueError):
    """Keys or ciphertexts that were used together do not belong to one secret key."""
