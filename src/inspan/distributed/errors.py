"""The exceptions of `inspan.distributed`."""

from inspan.core.errors import InspanError


class BackendError(InspanError, RuntimeError):
    """A back end is missing, or the launcher's variables do not tell a rank how to join."""


class MismatchError(InspanError, RuntimeError):
    """Ranks made calls that do not match. No data moved, and the group still works."""


class CommunicationError(InspanError, RuntimeError):
    """A rank died, or did not make a call within the timeout. The group is now unusable."""
