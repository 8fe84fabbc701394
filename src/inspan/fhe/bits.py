"""Arrays of encrypted bits.

An array is a NumPy array of row numbers over shared `Rows`. Indexing, reshaping and broadcasting
happen to those numbers, and so follow NumPy's rules exactly.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from itertools import accumulate
from typing import Any, NoReturn, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from inspan.core.devices import HOST
from inspan.fhe import formats
from inspan.fhe.atomic import Destination
from inspan.fhe.identity import Identity
from inspan.fhe.parameters import Parameters
from inspan.fhe.rows import Rows, check_count, pieces, put, room_for, settle
from inspan.fhe.saveable import Saveable

Operand: TypeAlias = "EncryptedBits | ArrayLike"
Axes = int | Sequence[int]


class Gates(Protocol):
    def _apply(self, gate: str, *operands: Operand) -> "EncryptedBits": ...


# Those of the enclosing `with` blocks in this thread or task, the innermost last.
evaluators: ContextVar[tuple[Gates, ...]] = ContextVar("evaluators", default=())


class EncryptedBits(Saveable):
    """An array of encrypted bits, from `SecretKey.encrypt`, a gate or `load`.

    It has NumPy's shapes, indexing and broadcasting. Slices are views, and can be assigned to.
    Inside `with evaluator:`, the operators `&`, `|`, `^`, `~`, `==` and `!=` are gates.
    """

    __array_ufunc__ = None  # so that `array & bits` comes here

    def __init__(self, rows: Rows, numbers: np.ndarray) -> None:
        if not isinstance(rows, Rows):
            raise TypeError("Encrypted bits come from SecretKey.encrypt, a gate or fhe.load.")
        self._rows = rows
        self._numbers = numbers

    @classmethod
    def _of(cls, rows: Rows, shape: tuple[int, ...]) -> Self:
        return cls(rows, np.arange(len(rows)).reshape(shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._numbers.shape)

    @property
    def ndim(self) -> int:
        return self._numbers.ndim

    @property
    def size(self) -> int:
        return self._numbers.size

    @property
    def parameters(self) -> Parameters:
        return self._rows.identity.parameters

    @property
    def key_id(self) -> str | None:
        return self._rows.identity.key_id

    @property
    def T(self) -> "EncryptedBits":
        return self.transpose()

    def __repr__(self) -> str:
        return f"<EncryptedBits of shape {self.shape}, {self._rows.identity}>"

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator["EncryptedBits"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> "EncryptedBits":
        return self._rearranged(np.asarray(self._numbers[key]))

    def __setitem__(self, key: Any, value: "EncryptedBits") -> None:
        identity = _common_identity([self, value])
        targets = np.asarray(self._numbers[key])
        sources = np.empty_like(targets)
        sources[...] = value._numbers
        # Of several values for one place, the last counts.
        targets, lasts = np.unique(targets.ravel()[::-1], return_index=True)
        sources = sources.ravel()[::-1][lasts]
        if value._rows is self._rows:  # they may overlap
            value, sources = _gathered([value], sources), np.arange(len(sources))
        self._rows.identity = identity
        try:
            self._rows.write(targets, value._rows, sources)
        except KeyboardInterrupt:  # half an assignment would look like a whole one
            self._rows.write(targets, value._rows, sources)
            raise

    def reshape(self, *shape: Any) -> "EncryptedBits":
        return self._rearranged(self._numbers.reshape(*shape))

    def transpose(self, *axes: Any) -> "EncryptedBits":
        return self._rearranged(self._numbers.transpose(*axes))

    def copy(self) -> "EncryptedBits":
        return _gathered([self], self._numbers)

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> "EncryptedBits":
        return self.copy()

    def save(self, file: Destination) -> None:
        """Writes to a path, atomically, or to an open binary file. `fhe.load` reads it."""
        formats.save_bits(file, self._rows, self._numbers)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "Encrypted bits have no truth value that Python could see. Use &, | and ~ for "
            "'and', 'or' and 'not', and Evaluator.mux for 'if'; or decrypt them."
        )

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError(
            "Encrypted bits cannot become a NumPy array, or serve as plain bits or as an index. "
            "Join them with fhe.stack or fhe.concatenate, or decrypt them."
        )

    def __array_function__(self, function: Any, *details: object) -> NoReturn:
        raise TypeError(
            f"numpy.{function.__name__} does not take encrypted bits. Use their own methods, "
            "fhe.concatenate, fhe.stack or fhe.roll."
        )

    def __invert__(self) -> "EncryptedBits":
        return _gate("~", "not", self)

    def __and__(self, other: Operand) -> "EncryptedBits":
        return _gate("&", "and", self, other)

    def __or__(self, other: Operand) -> "EncryptedBits":
        return _gate("|", "or", self, other)

    def __xor__(self, other: Operand) -> "EncryptedBits":
        return _gate("^", "xor", self, other)

    def __eq__(self, other: Operand) -> "EncryptedBits":  # type: ignore[override]
        return _gate("==", "xnor", self, other)

    def __ne__(self, other: Operand) -> "EncryptedBits":  # type: ignore[override]
        return _gate("!=", "xor", self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __iand__(self, other: Operand) -> Self:
        return self._become(self & other)

    def __ior__(self, other: Operand) -> Self:
        return self._become(self | other)

    def __ixor__(self, other: Operand) -> Self:
        return self._become(self ^ other)

    def _become(self, result: "EncryptedBits") -> Self:
        """Assigns a gate's new result. A whole array takes its rows over, on their devices."""
        if result.shape == self.shape and self._rows.is_all(self._numbers.ravel()):
            self._rows.take_over(result._rows)
        else:
            self[...] = result
        return self

    def _has_samples_of(self, other: "EncryptedBits") -> bool:
        ours, theirs = self._numbers.ravel(), other._numbers.ravel()
        return (self.shape, self.parameters) == (other.shape, other.parameters) and all(
            np.array_equal(self._rows.read(ours[p], HOST), other._rows.read(theirs[p], HOST))
            for p in pieces(self.size)
        )

    def _rearranged(self, numbers: np.ndarray) -> "EncryptedBits":
        """A view if NumPy made one, and otherwise a copy."""
        if np.may_share_memory(numbers, self._numbers):
            return EncryptedBits(self._rows, numbers)
        return _gathered([self], numbers)


def concatenate(arrays: Iterable[EncryptedBits], axis: int | None = 0) -> EncryptedBits:
    """As `numpy.concatenate`."""
    arrays = list(arrays)
    return _gathered(arrays, np.concatenate(_end_to_end(arrays), axis))


def stack(arrays: Iterable[EncryptedBits], axis: int = 0) -> EncryptedBits:
    """As `numpy.stack`."""
    arrays = list(arrays)
    return _gathered(arrays, np.stack(_end_to_end(arrays), axis))


def roll(bits: EncryptedBits, shift: Axes, axis: Axes | None = None) -> EncryptedBits:
    """As `numpy.roll`."""
    return _gathered([bits], np.roll(_end_to_end([bits])[0], shift, axis))


def _gate(symbol: str, gate: str, *operands: Operand) -> EncryptedBits:
    if not evaluators.get():
        raise RuntimeError(
            f"{symbol} on encrypted bits needs an evaluator. Use it inside "
            "`with fhe.Evaluator(cloud_key):`, in this same thread."
        )
    return evaluators.get()[-1]._apply(gate, *operands)


def _common_identity(arrays: Sequence[object]) -> Identity:
    identity = None
    for each in arrays:
        if not isinstance(each, EncryptedBits):
            raise TypeError(
                f"Expected encrypted bits, but got {type(each).__name__}. Encrypt plain bits "
                "first; or if anyone may read them, make them a constant with an evaluator."
            )
        theirs = each._rows.identity
        identity = identity.joined(theirs, "the other bits") if identity else theirs
    if identity is None:
        raise ValueError("Expected at least one array of encrypted bits, but got none.")
    return identity


def _end_to_end(arrays: list[EncryptedBits]) -> list[np.ndarray]:
    """Their row numbers, if their rows were laid end to end."""
    _common_identity(arrays)
    starts = accumulate((len(each._rows) for each in arrays), initial=0)
    return [each._numbers + start for each, start in zip(arrays, starts, strict=False)]


def _gathered(arrays: list[EncryptedBits], numbers: np.ndarray) -> EncryptedBits:
    """A new array, from numbers that count through the rows of all `arrays`."""
    check_count(numbers.size)
    identity = _common_identity(arrays)
    source = Rows(identity, [shard for each in arrays for shard in each._rows.shards])
    flat, shards = numbers.ravel(), []
    if numbers.size:
        shards.append(room_for(identity.parameters, numbers.size, source.home_of(flat)))
        for piece in pieces(numbers.size):
            put(shards[0], piece, source.read(flat[piece], shards[0].device))
        settle(shards[0].device)
    seed = arrays[0]._rows.seed_of(flat) if len(arrays) == 1 else None
    return EncryptedBits._of(Rows(identity, shards, seed), numbers.shape)
