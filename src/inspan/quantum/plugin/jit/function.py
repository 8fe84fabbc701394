"""A function that is traced once for each kind of call, and replayed from then on."""

import sys
import textwrap
import traceback
import warnings
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

import pennylane as qml
import torch

from inspan.core.forks import ProcessLock
from inspan.core.plan_cache import PlanCache
from inspan.quantum.plugin.jit.replays import Replay, gradient_pattern, traced_call
from inspan.quantum.plugin.jit.signature import Arguments, Signature
from inspan.quantum.plugin.tracing.errors import GuardError, TracedValueError, UnreplayableError
from inspan.quantum.plugin.tracing.trace import active_trace
from inspan.quantum.scheduling.rank_check import is_rank_mismatch

# The cache holds between 5 and 128 kinds of call, by the size of their traces.
_CACHE_BYTES, _MIN_BYTES, _MAX_BYTES = 32 << 20, 256 << 10, 5 << 20
_MAX_REPLAYS = 4  # for one kind of call, as with a model in training mode and in evaluation mode
_MAX_MISSES = 8  # in a row, after which tracing has cost more than it can save

_NO_RESULT = object()
_tracing = ProcessLock(reentrant=True)  # PennyLane records the gates of all threads in one queue.


class _Specialisation:
    """What is known about the calls with one key."""

    def __init__(self, arguments: Arguments) -> None:
        self.statics = arguments.statics  # The key has the ids of some.
        self.replays: tuple[Replay, ...] = ()
        self.misses = 0
        self.plain: set[tuple[bool, ...]] = set()  # the patterns of gradients that cannot be traced

    def weight(self) -> int:
        return min(max(sum(each.nbytes for each in self.replays), _MIN_BYTES), _MAX_BYTES)


class JitFunction:
    __name__: str
    __wrapped__: Callable[..., Any]

    def __init__(
        self,
        function: Callable[..., Any],
        static_argnums: int | Iterable[int] = (),
        static_argnames: str | Iterable[str] = (),
    ) -> None:
        update_wrapper(self, function, updated=())
        self._signature = Signature(function, static_argnums, static_argnames)
        self._forget_traces()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # A replay is opaque to torch.compile.
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        if active_trace():
            return self.__wrapped__(*args, **kwargs)
        arguments = Arguments(self._signature, args, kwargs)
        known = self._cache.get(arguments.key) or _Specialisation(arguments)
        plain, miss = partial(self.__wrapped__, *args, **kwargs), None
        for replay in known.replays:
            try:
                replay.watches.check()
                result = replay.run(arguments.values)
            except GuardError as error:
                miss = miss or str(error)
            except Exception as error:
                if is_rank_mismatch(error):  # Another rank may not try again, and this would wait.
                    raise
                obstacle = _reason_of(error)
                break
            else:
                known.misses = self._new_objects = 0
                return result
        else:
            with _tracing():
                return self._run_anew(known, arguments, plain, miss)
        return self._run_plain(plain, obstacle)

    def __getattr__(self, name: str) -> Any:
        # TorchLayer and the optimisers read these of a QNode.
        if name in ("func", "device", "interface"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(f"A jitted function has no attribute {name!r}. Use its __wrapped__.")

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cache"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_traces()

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"

    def _forget_traces(self) -> None:
        self._cache = PlanCache(_CACHE_BYTES, _Specialisation.weight)
        self._warned: set[str] = set()
        self._new_objects = 0  # calls in a row with an object that no trace knows

    def _run_anew(
        self,
        known: _Specialisation,
        arguments: Arguments,
        plain: Callable[[], Any],
        miss: str | None,
    ) -> Any:
        pattern = gradient_pattern(arguments.values)
        # Within another quantum function, a trace that fails would leave its gates in the queue.
        if pattern in known.plain or qml.QueuingManager.recording():
            return plain()
        known.misses += 1
        self._new_objects += arguments.has_identities
        if arguments.has_identities and self._new_objects > _CACHE_BYTES // _MIN_BYTES:
            return self._run_plain(plain, "each call passes it a new object, such as an operator")
        outcome: Replay | Exception
        try:
            if known.misses > _MAX_MISSES:
                count = f"{_MAX_MISSES} times in a row"
                raise UnreplayableError(f"it needed a new trace {count}, the last since {miss}")
            result, outcome = traced_call(self.__wrapped__, arguments)
        except TracedValueError:
            raise
        except Exception as error:
            if is_rank_mismatch(error):
                raise
            result, outcome = _NO_RESULT, error
        if result is _NO_RESULT:
            result = plain()  # If the fault was the caller's, this raises it again.
        if isinstance(outcome, Replay):
            known.replays = (outcome, *known.replays[: _MAX_REPLAYS - 1])
        else:
            known.plain.add(pattern)
            self._warn(_reason_of(outcome))
        self._cache.add(arguments.key, known)
        return result

    def _run_plain(self, plain: Callable[[], Any], reason: str) -> Any:
        result = plain()
        self._warn(reason)
        return result

    def _warn(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            name = getattr(self, "__name__", "the function")
            warnings.warn(
                f"jit runs {name} as a plain QNode, since {reason}.", stacklevel=_caller_level()
            )


def _reason_of(error: Exception) -> str:
    if isinstance(error, UnreplayableError):
        return str(error)
    message = textwrap.shorten(str(error), 160).rstrip(".")
    return f"its trace raised {type(error).__name__}: {message}"


def _caller_level() -> int:
    """The `stacklevel` of the first frame outside this file, for a warning by its caller."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return 1 + next(level for level, file in enumerate(files) if file != __file__)
