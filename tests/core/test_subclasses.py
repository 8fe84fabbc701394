from abc import ABC, ABCMeta
from typing import Generic, TypeVar

import pytest
from torch import nn

from inspan.core.subclasses import quiet_subclass, watches_subclasses


def with_a_hook(made):
    class Base(nn.Module):
        def __init_subclass__(cls, label):
            made.append(cls)

    class Layer(Base, label="layer"):
        pass

    return Layer


def with_a_metaclass(made, base=type):
    class Meta(base):
        def __new__(cls, name, bases, members, label):
            return super().__new__(cls, name, bases, members)

        def __init__(cls, name, bases, members, label):
            made.append(cls)

    class Layer(nn.Module, metaclass=Meta, label="layer"):
        pass

    return Layer


@pytest.mark.parametrize(
    "define", [with_a_hook, with_a_metaclass, lambda made: with_a_metaclass(made, ABCMeta)]
)
def test_a_class_learns_of_no_subclass(define):
    kind = define(made := [])
    assert watches_subclasses(kind)
    layer, subclass = kind(), quiet_subclass(kind, {"forward": lambda self, x: -x})
    layer.__class__ = subclass
    layer.__class__ = type("Further", (subclass,), {})  # as torch's wrappers do
    assert (layer(2), isinstance(layer, kind), made) == (-2, True, [kind])
    assert (subclass.__module__, subclass.__qualname__) == (kind.__module__, kind.__qualname__)


@pytest.mark.parametrize("bases", [(), (ABC,), (Generic[TypeVar("T")],)])
def test_ordinary_classes(bases):
    class Layer(nn.Module, *bases):
        pass

    layer = Layer()
    layer.__class__ = quiet_subclass(Layer, {"forward": lambda self, x: -x})
    assert (layer(2), type(type(layer))) == (-2, type(Layer))
