"""Subclassing users' classes at run time, without running their hooks or metaclasses."""

import sys
from abc import ABCMeta
from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Any

_ABSENT = object()


class _Quiet:
    """It has no `__slots__`, or Python would refuse to give an instance the new class."""

    def __init_subclass__(cls) -> None:
        """It is first in the MRO, and so hides the hooks of the other bases."""


def watches_subclasses(kind: type) -> bool:
    """Whether subclassing it in the usual way would run its author's code."""
    bases = kind.__mro__[:-1]
    has_hook = any("__init_subclass__" in vars(base) for base in bases)
    return _Quiet not in bases and (has_hook or type(kind) not in (type, ABCMeta))


def is_sharded(kind: type) -> bool:
    """Whether FSDP2 made the class. No program has one before it imports FSDP2."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and issubclass(kind, getattr(fsdp, "FSDPModule", ()))


def once_for_each_class(make: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """As `functools.cache`, which would take a stand-in for its original."""
    by_identity = cache(lambda kind, _: make(kind))
    return wraps(make)(lambda kind: by_identity(kind, id(kind)))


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


def stand_in(kind: type, members: Mapping[str, Any]) -> Any:
    """A quiet subclass that other code can take for `kind`.

    It equals `kind` as a dictionary's key, has the same instances, and passes on writes to the
    class's attributes. Libraries look up a model's blocks in those ways.

    FSDP2 keeps its subclasses in such a dictionary, and gives them to other modules. So the one
    that it makes of a stand-in has `kind` for its base.
    """
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    bases = (_Quiet, kind) if watches_subclasses(kind) else (kind,)
    metaclass = _stand_in_metaclass(_quiet_metaclass(type(kind)))
    subclass = metaclass(kind.__name__, bases, {**names, **members, "_overwritten_attributes": {}})
    type.__setattr__(subclass, "_stands_for", kind)
    return subclass


@cache
def _stand_in_metaclass(metaclass: Any) -> Any:
    def meant(kind: Any) -> Any:
        return vars(kind).get("_stands_for", kind)

    class StandIn(metaclass):  # type: ignore[misc]
        def __new__(cls, name: str, bases: tuple[type, ...], members: Any, **options: Any) -> Any:
            if is_sharded(bases[0]) and meant(bases[-1]) is not bases[-1]:
                return type(name, tuple(map(meant, bases)), members)
            return super().__new__(cls, name, bases, members, **options)

        def __eq__(cls, other: object) -> bool:
            return isinstance(other, type) and meant(cls) is meant(other)

        def __hash__(cls) -> int:
            return type.__hash__(meant(cls))

        def __instancecheck__(cls, instance: object) -> bool:
            return bool(metaclass.__instancecheck__(meant(cls), instance))

        def __setattr__(cls, name: str, value: object) -> None:
            if meant(cls) is cls or name in vars(cls):
                super().__setattr__(name, value)
            else:
                cls._overwritten_attributes.setdefault(name, vars(meant(cls)).get(name, _ABSENT))
                setattr(meant(cls), name, value)

        def __delattr__(cls, name: str) -> None:
            """Undoes the writes, as it would in any subclass. `mock.patch` relies on that."""
            if meant(cls) is cls or name not in cls._overwritten_attributes:
                super().__delattr__(name)
            elif (before := cls._overwritten_attributes.pop(name)) is _ABSENT:
                delattr(meant(cls), name)
            else:
                setattr(meant(cls), name, before)

    return StandIn


@cache
def _quiet_metaclass(metaclass: Any) -> Any:
    plain: Any = ABCMeta if issubclass(metaclass, ABCMeta) else type
    if metaclass is plain:
        return plain
    members = {"__new__": lambda *given: plain.__new__(*given), "__init__": type.__init__}
    return type(metaclass.__name__, (metaclass,), members)
