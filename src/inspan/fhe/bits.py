"""Arrays of encrypted bits.

An array is a NumPy array of row numbers over shared `Rows`. Indexing, reshaping and broadcasting
happen to those numbers, and so follow NumPy's rules exactly.
"""

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from inspan.fhe import encryption, formats
from inspan.fhe.atomic import Destination
from inspan.fhe.identity import Identity
from inspan.fhe.parameters import Parameters
from inspan.fhe.plaintext import as_bits
from inspan.fhe.rows import Rows, check_count, pieces, room_for, settle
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

    def __setitem__(self, key: Any, value: Operand) -> None:
        (value,), _ = _encrypted([value], self._rows.identity)
        targets = np.asarray(self._numbers[key])
        sources = np.empty_like(targets)
        sources[...] = value._numbers
        # Of several values for one place, the last counts.
        targets, lasts = np.unique(targets.ravel()[::-1], return_index=True)
        sources = sources.ravel()[::-1][lasts]
        if value._rows is self._rows:  # they may overlap
            value, sources = _gathered([value], sources), np.arange(len(sources))
        self._rows.identity = self._rows.identity.joined(value._rows.identity, "the array")
        for piece in pieces(len(targets)):
            home = self._rows.home_of(targets[piece])
            self._rows.write(targets[piece], value._rows.read(sources[piece], home))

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
        self[...] = self & other
        return self

    def __ior__(self, other: Operand) -> Self:
        self[...] = self | other
        return self

    def __ixor__(self, other: Operand) -> Self:
        self[...] = self ^ other
        return self

    def _rearranged(self, numbers: np.ndarray) -> "EncryptedBits":
        """A view if NumPy made one, and otherwise a copy."""
        if np.may_share_memory(numbers, self._numbers):
            return EncryptedBits(self._rows, numbers)
        return _gathered([self], numbers)


def concatenate(arrays: Sequence[Operand], axis: int | None = 0) -> EncryptedBits:
    """As `numpy.concatenate`. Some of the arrays may be plain bits."""
    encrypted, numbers = _encrypted(arrays)
    return _gathered(encrypted, np.concatenate(numbers, axis))


def stack(arrays: Sequence[Operand], axis: int = 0) -> EncryptedBits:
    """As `numpy.stack`. Some of the arrays may be plain bits."""
    encrypted, numbers = _encrypted(arrays)
    return _gathered(encrypted, np.stack(numbers, axis))


def roll(bits: EncryptedBits, shift: Axes, axis: Axes | None = None) -> EncryptedBits:
    """As `numpy.roll`."""
    encrypted, (numbers,) = _encrypted([bits])
    return _gathered(encrypted, np.roll(numbers, shift, axis))


def _gate(symbol: str, gate: str, *operands: Operand) -> EncryptedBits:
    if not evaluators.get():
        raise RuntimeError(
            f"{symbol} on encrypted bits needs an evaluator. Use it inside "
            "`with fhe.Evaluator(cloud_key):`, in this same thread."
        )
    return evaluators.get()[-1]._apply(gate, *operands)


def _encrypted(
    arrays: Sequence[Operand], identity: Identity | None = None
) -> tuple[list[EncryptedBits], list[np.ndarray]]:
    """All as encrypted bits, and their row numbers if their rows were laid end to end."""
    arrays = list(arrays)
    for each in arrays:
        if isinstance(each, EncryptedBits):
            theirs = each._rows.identity
            identity = identity.joined(theirs, "the other bits") if identity else theirs
    if identity is None:
        raise TypeError("Expected at least one array of encrypted bits, but got none.")
    encrypted, numbers, start = [], [], 0
    for each in arrays:
        if not isinstance(each, EncryptedBits):
            bits = as_bits(each)
            each = EncryptedBits._of(
                encryption.trivial(identity.parameters, bits.ravel()), bits.shape
            )
        encrypted.append(each)
        numbers.append(each._numbers + start)
        start += len(each._rows)
    return encrypted, numbers


def _gathered(arrays: list[EncryptedBits], numbers: np.ndarray) -> EncryptedBits:
    """A new array, from numbers that count through the rows of all `arrays`."""
    check_count(numbers.size)
    identity = next((each for each in arrays if each.key_id), arrays[0])._rows.identity
    source = Rows(identity, [shard for each in arrays for shard in each._rows.shards])
    flat, shards = numbers.ravel(), []
    if numbers.size:
        shards.append(room_for(identity.parameters, numbers.size, source.home_of(flat)))
        for piece in pieces(numbers.size):
            shards[0][piece] = source.read(flat[piece], shards[0].device)
        settle(shards[0].device)
    seed = arrays[0]._rows.seed_of(flat) if len(arrays) == 1 else None
    return EncryptedBits._of(Rows(identity, shards, seed), numbers.shape)
