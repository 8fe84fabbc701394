"""`jit`, which runs a function on signals and then computes its results.

The function runs anew in each call, so nothing that it reads can be stale. That is cheap beside the
bootstraps. Planning is not, and plans are cached by what was traced.
"""

import inspect
import sys
from collections.abc import Callable
from functools import update_wrapper, wraps
from typing import Any, Generic, ParamSpec, TypeVar, cast

import numpy as np

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.fhe.arrays.base import EncryptedArray
from inspan.fhe.arrays.storage import SignalList, is_tracing
from inspan.fhe.arrays.tracing import trees
from inspan.fhe.arrays.tracing.program import Program
from inspan.fhe.arrays.tracing.trace import Trace
from inspan.fhe.circuits.circuit import Circuit
from inspan.fhe.circuits.plan import Cost

_P = ParamSpec("_P")
_Result = TypeVar("_Result")


class Jitted(Generic[_P, _Result]):
    """A function under `jit`."""

    def __init__(self, function: Callable[_P, _Result]) -> None:
        update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__name__", "the function")

    def __repr__(self) -> str:
        return f"<fhe.jit of {self._function!r}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """As a decorator it has taken its function's name, so that is what `pickle` must find."""
        is_global = getattr(sys.modules.get(self.__module__), self._name, None) is self
        return self._name if is_global else (Jitted, (self._function,))

    def __get__(self, instance: object, owner: type | None = None) -> "Jitted[..., _Result]":
        bind = getattr(self._function, "__get__", None)
        return self if instance is None or bind is None else Jitted(bind(instance, owner))

    def __call__(self, /, *args: _P.args, **kwargs: _P.kwargs) -> _Result:
        return _run(self._name, lambda: self._function(*args, **kwargs))

    @reports_out_of_memory
    def cost(self, /, *args: _P.args, **kwargs: _P.kwargs) -> Cost:
        """Returns the `bootstraps` and the `depth` of a call, and needs no evaluator.

        Args:
            *args: The arguments of the call, encrypted or plain.
            **kwargs: Its keyword arguments.
        """
        trace = Trace(self._name)
        with trace.recording():
            results = _signals(trace, trees.arrays_in(self._function(*args, **kwargs)))
        if not results:
            raise TypeError(
                f"{self._name} returns nothing encrypted for these arguments. Encrypt those that "
                "will be encrypted in the call."
            )
        return Program(trace, results).cost()

    @reports_out_of_memory
    def circuit(self, /, *args: _P.args, **kwargs: _P.kwargs) -> Circuit:
        """Returns a call as a `Circuit`, with an input for each encrypted argument.

        Args:
            *args: The arguments of the call. Plain ones become part of the circuit. Of encrypted
                ones, only the shapes and types count.
            **kwargs: Its keyword arguments, whose inputs are in the order of the parameters.
        """
        if is_tracing():
            raise RuntimeError("Make a circuit outside of any function under fhe.jit.")
        # Copies are distinct inputs, even if the arguments were one array.
        args, kwargs = trees.replaced((args, kwargs), lambda array: array.copy())
        parameters = inspect.signature(self._function).parameters if kwargs else ()
        keywords = {name: kwargs[name] for name in (*parameters, *kwargs) if name in kwargs}
        trace = Trace(self._name)
        with trace.recording():
            inputs = _signals(trace, trees.arrays_in((args, keywords)))
            leaves = trees.leaves(self._function(*args, **kwargs))
            if not (inputs and leaves and all(isinstance(each, EncryptedArray) for each in leaves)):
                raise TypeError(
                    f"To be a circuit, {self._name} must take an encrypted argument, and return "
                    "only encrypted arrays."
                )
            results = _signals(trace, leaves)
        return Circuit(Program(trace, results).as_bristol(inputs))


def jit(function: Callable[_P, _Result]) -> Jitted[_P, _Result]:
    """Makes a function of encrypted arrays run as one circuit, which takes fewer bootstraps.

    Call the result inside `with evaluator:`, or on plain arrays. With the arguments of a call, its
    `cost` counts the bootstraps, and its `circuit` gives a `Circuit` to save.

    Args:
        function: It returns arrays, alone or in tuples, lists and dicts. It must not write to
            encrypted arrays other than those that it makes.

    >>> import numpy as np
    >>> from inspan import fhe
    >>> @fhe.jit
    ... def best(x, weights):
    ...     return np.argmax(x.astype(np.int32) @ weights)
    >>> x, weights = np.uint8([200, 7]), np.int8([[1, -1, 0], [0, 3, 50]])
    >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
    >>> with fhe.Evaluator(cloud):
    ...     int(secret.decrypt(best(secret.encrypt(x), weights))), int(best(x, weights))
    (2, 2)
    """
    if not callable(function):
        raise TypeError(f"Expected a function, but got {type(function).__name__}.")
    return Jitted(function)


def traced(name: str) -> Callable[[Callable[_P, Any]], Callable[_P, Any]]:
    """Makes one of our own functions a part of the caller's trace, or else a trace of its own.

    Either way its result is a new array in C order, so that views of it behave alike.
    """

    def decorate(function: Callable[_P, Any]) -> Callable[_P, Any]:
        @wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> Any:
            return _run(name, lambda: function(*args, **kwargs).copy())

        return call

    return decorate


@reports_out_of_memory
def _run(name: str, call: Callable[[], _Result]) -> _Result:
    if is_tracing():
        return call()
    trace = Trace(name)
    with trace.recording():
        returned = call()
        leaves = trees.arrays_in(returned)
        pending = {id(each): each for each in leaves if isinstance(each._lwe_list, SignalList)}
        results = _signals(trace, list(pending.values()))
    if not pending:
        return returned
    computed = {
        key: array._of(lwe_list, array.shape, array.dtype)
        for (key, array), lwe_list in zip(
            pending.items(), Program(trace, results).run(), strict=True
        )
    }
    return cast(_Result, trees.replaced(returned, lambda array: computed.get(id(array), array)))


def _signals(trace: Trace, arrays: list[EncryptedArray]) -> list[np.ndarray]:
    return [trace.signals(each._lwe_list, each._flat_indices()) for each in arrays]
