"""The one cache for plans: what is derived from a job's structure, and holds none of its data."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import wraps
from itertools import count
from typing import Any, Generic, ParamSpec, TypeVar

from inspan.core.forks import ProcessLock

_Plan = TypeVar("_Plan")
_P = ParamSpec("_P")

_clock = count()


@dataclass(slots=True)
class _Entry(Generic[_Plan]):
    plan: _Plan
    weight: int
    last_use: int


class PlanCache(Generic[_Plan]):
    """Keeps the most recently used plans, up to a total weight. A look-up takes no lock.

    The newest plan always stays, so one that outweighs the capacity has the cache to itself.
    """

    def __init__(self, capacity: int, weigh: Callable[[_Plan], int] = lambda _: 1) -> None:
        self._capacity = capacity
        self._weigh = weigh
        self._entries: dict[Hashable, _Entry[_Plan]] = {}
        self._weight = 0
        self._lock = ProcessLock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> _Plan | None:
        if (entry := self._entries.get(key)) is None:
            return None
        entry.last_use = next(_clock)
        return entry.plan

    def add(self, key: Hashable, plan: _Plan) -> _Plan:
        """Returns the plan that is kept, which is another thread's if that came first."""
        new = _Entry(plan, self._weigh(plan), next(_clock))
        with self._lock():
            if (entry := self._entries.setdefault(key, new)) is new:
                self._weight += new.weight
                if self._weight > self._capacity:
                    self._evict(keep=new)
        return entry.plan

    def clear(self) -> None:
        with self._lock():
            self._entries, self._weight = {}, 0

    def _evict(self, keep: _Entry[_Plan]) -> None:
        """Frees an eighth of the capacity at once, so that few insertions pay for the sort."""
        self._weight = sum(entry.weight for entry in self._entries.values())
        for key, entry in sorted(self._entries.items(), key=lambda item: item[1].last_use):
            if self._weight <= self._capacity - self._capacity // 8:
                break
            if entry is not keep:
                del self._entries[key]
                self._weight -= entry.weight


def cached_plans(
    capacity: int,
    weigh: Callable[[Any], int] = lambda _: 1,
    key: Callable[..., Hashable] = lambda *arguments: arguments,
) -> Callable[[Callable[_P, _Plan]], Callable[_P, _Plan]]:
    """Gives a function a `PlanCache` of its own, so that equal keys get the same object."""

    def decorate(build: Callable[_P, _Plan]) -> Callable[_P, _Plan]:
        cache = PlanCache[_Plan](capacity, weigh)

        @wraps(build)
        def lookup(*args: _P.args, **kwargs: _P.kwargs) -> _Plan:
            own = key(*args, **kwargs)
            plan = cache.get(own)
            return cache.add(own, build(*args, **kwargs)) if plan is None else plan

        return lookup

    return decorate
