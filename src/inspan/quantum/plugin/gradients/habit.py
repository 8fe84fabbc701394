"""Guessing what will follow a forward pass, so that it can be computed in the same go."""

from enum import IntEnum


class Sequel(IntEnum):
    NOTHING = 0
    GRADIENT = 1
    JACOBIAN = 2


class Habit:
    """What has followed a function's last two forward passes. A wrong guess only costs time."""

    def __init__(self) -> None:
        self._earlier = self._latest = Sequel.NOTHING

    def begin(self) -> Sequel:
        """Starts a forward pass, and returns what to expect after it."""
        expected = min(self._earlier, self._latest)
        self._earlier, self._latest = self._latest, Sequel.NOTHING
        return expected

    def note(self, sequel: Sequel) -> None:
        self._latest = max(self._latest, sequel)
