"""Checking that the processes of a team hold the same data.

Each computes a share of the work from its own copy of the inputs. If those copies differed, the
shares would join into a result that looks sound, and is wrong.

The comparison of ranks' collective calls is in `distributed/runtime/call_check.py`.
"""

import os
from collections.abc import Callable

from inspan.core.pool import Pool
from inspan.core.team import Team

_INTERPRETER = os.urandom(16).hex()


class RankDigests:
    """Compares a digest of the inputs across a team's processes."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._has_processes = False if team.size == 1 or isinstance(team, Pool) else None

    @property
    def has_processes(self) -> bool:
        """Whether the members are several processes. The first use is a collective call."""
        if self._has_processes is None:
            processes = self._team.run(lambda _: (_INTERPRETER, os.getpid()))
            self._has_processes = len(set(processes)) > 1
        return self._has_processes

    def differing_rank(self, digest: Callable[[], str]) -> int | None:
        """The first rank whose digest is not that of rank 0. Threads have nothing to compare."""
        if not self.has_processes:
            return None
        digests = self._team.run(lambda _: digest())
        return next((rank for rank, each in enumerate(digests) if each != digests[0]), None)
