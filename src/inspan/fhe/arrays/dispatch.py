"""The table through which NumPy's functions reach ours, and the errors for all others."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

_Function = TypeVar("_Function", bound=Callable[..., Any])

_implementations: dict[object, tuple[Callable[..., Any], inspect.Signature]] = {}


def implements(*functions: object) -> Callable[[_Function], _Function]:
    """Registers a function that has NumPy's names and order for the arguments that it takes."""

    def register(ours: _Function) -> _Function:
        _implementations.update(dict.fromkeys(functions, (ours, inspect.signature(ours))))
        return ours

    return register


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function not in _implementations:
        raise _unsupported(function.__name__)
    ours, signature = _implementations[function]
    kwargs = {key: value for key, value in kwargs.items() if key != "out" or value is not None}
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        advice = " If a is plain, write a = a + b in place of a += b." if "out" in kwargs else ""
        raise TypeError(
            f"On encrypted arrays, numpy.{function.__name__} takes only "
            f"({', '.join(signature.parameters)}): {error}.{advice}"
        ) from None
    return ours(*args, **kwargs)


class UfuncHook:
    """The `__array_ufunc__` of a class, which is None on its instances.

    Ufuncs look it up on the class. The operators of masked arrays ask the instance, and leave
    `masked + encrypted` to our reflected operator only if they find None.
    """

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any] | None:
        return _call_ufunc if instance is None else None


def _call_ufunc(array: object, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if method != "__call__":
        raise _unsupported(f"{ufunc.__name__}.{method}")
    return call(ufunc, inputs, kwargs)


def _unsupported(name: str) -> TypeError:
    return TypeError(
        f"numpy.{name} does not take encrypted bits or integers. docs/fhe-integers.md lists the "
        "functions that do."
    )
