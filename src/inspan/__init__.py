"""Inspan puts heavy numerical work on every device you have.

Its parts are the PennyLane devices "inspan.qubit" and "inspan.mixed", `inspan.linear`,
`inspan.fhe` and `inspan.distributed`. This module holds what they share: teams of devices, and
the errors.
"""

from inspan.core.errors import DeviceError, InspanError, MissingExtraError, OutOfMemoryError
from inspan.core.pool import Pool
from inspan.core.team import Group, Team

__version__ = "0.1.0"

__all__ = [
    "DeviceError",
    "Group",
    "InspanError",
    "MissingExtraError",
    "OutOfMemoryError",
    "Pool",
    "Team",
]
