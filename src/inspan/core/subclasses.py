"""Subclassing users' classes at run time, without running their hooks or metaclasses."""

from abc import ABCMeta
from collections.abc import Mapping
from functools import cache
from typing import Any


class _Quiet:
    """It has no `__slots__`, or Python would refuse to give an instance the new class."""

    def __init_subclass__(cls) -> None:
        """It is first in the MRO, and so hides the hooks of the other bases."""


def watches_subclasses(kind: type) -> bool:
    """Whether subclassing it in the usual way would run its author's code."""
    bases = kind.__mro__[:-1]
    has_hook = any("__init_subclass__" in vars(base) for base in bases)
    return _Quiet not in bases and (has_hook or type(kind) not in (type, ABCMeta))


def quiet_subclass(kind: type, members: Mapping[str, Any], *mixins: type) -> Any:
    """A subclass with the name and module of `kind`, by which libraries know it.

    Neither `__init_subclass__` nor a metaclass's constructor runs, for it or for its subclasses.
    Those may need arguments, or put the subclass in a registry in place of the user's class.
    """
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    if not watches_subclasses(kind):
        return type(kind.__name__, (*mixins, kind), {**names, **members})
    bases = _Quiet, *mixins, kind
    return _quiet_metaclass(type(kind))(kind.__name__, bases, {**names, **members})


@cache
def _quiet_metaclass(metaclass: Any) -> Any:
    plain: Any = ABCMeta if issubclass(metaclass, ABCMeta) else type
    if metaclass is plain:
        return plain
    members = {"__new__": lambda *given: plain.__new__(*given), "__init__": type.__init__}
    return type(metaclass.__name__, (metaclass,), members)
