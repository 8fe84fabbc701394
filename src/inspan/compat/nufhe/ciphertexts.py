"""nuFHE's ciphertexts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from inspan import fhe
from inspan.compat.nufhe.devices import as_thread
from inspan.compat.nufhe.parameters import NuFHEParameters
from inspan.compat.nufhe.wrapping import Wrapper, unwrap
from inspan.core.out_of_memory import reports_out_of_memory
from inspan.fhe.arrays.bits_and_integers import Operand as NativeOperand
from inspan.fhe.scheme.capacity import check_count
from inspan.fhe.scheme.encryption import trivial_false

Operand: TypeAlias = "LweSampleArray | ArrayLike"


class LweSampleArray(Wrapper[fhe.EncryptedBits]):
    """An array of encrypted bits. Indexing by integers and slices gives a view."""

    _NATIVE = fhe.EncryptedBits

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._native.shape

    def __len__(self) -> int:
        return len(self._native)

    def __iter__(self) -> Iterator["LweSampleArray"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> "LweSampleArray":
        # With an ellipsis, NumPy gives a view even of one element, which a gate can write to.
        parts = key if isinstance(key, tuple) else (key,)
        has_ellipsis = any(part is ... for part in parts)
        return LweSampleArray(self._native[parts if has_ellipsis else (*parts, ...)])

    def __setitem__(self, key: Any, value: "LweSampleArray") -> None:
        self._native[key] = unwrap(value, LweSampleArray)

    def __eq__(self, other: object) -> bool:
        """Compares the ciphertexts themselves. Two encryptions of one message are not equal."""
        return isinstance(other, LweSampleArray) and self._native._has_same_ciphertexts(
            other._native
        )

    def __bool__(self) -> NoReturn:
        raise TypeError("A ciphertext has no truth value that Python could see. Use gate_mux.")

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError("A ciphertext cannot serve as plain bits. Join several with concatenate.")

    def copy(self) -> "LweSampleArray":
        """Returns the same ciphertexts, in memory of their own."""
        return LweSampleArray(self._native.copy())

    def roll(self, shift: int, axis: int = -1) -> None:
        """Shifts the bits cyclically by `shift` places along `axis`, in place."""
        self._native._assign_result(fhe.roll(self._native, shift, axis))


def native_operand(operand: Operand) -> NativeOperand:
    return operand._native if isinstance(operand, LweSampleArray) else operand


def check_fit(shape: tuple[int, ...], destination: LweSampleArray) -> None:
    """Refuses a result of this shape before any gate is spent on it."""
    target = unwrap(destination, LweSampleArray)
    sizes = zip(shape[::-1], target.shape[::-1], strict=False)
    if any(size not in (1, room) for size, room in sizes) or math.prod(shape) > max(target.size, 1):
        raise ValueError(
            f"A result of shape {shape} does not fit a destination of shape {target.shape}."
        )


def deliver(result: fhe.EncryptedBits, destination: LweSampleArray | None) -> LweSampleArray:
    if destination is None:
        return LweSampleArray(result)
    destination._native._assign_result(result)
    return destination


@reports_out_of_memory
def empty_ciphertext(
    thr: object, params: NuFHEParameters, shape: int | Sequence[int]
) -> LweSampleArray:
    """Returns an array for gates to write to.

    It holds false until it is written to, and then belongs to the key of what was written.

    Args:
        thr: A context's `thread`, which names the devices.
        params: A key's `params`.
        shape: The length of each axis.
    """
    if not isinstance(params, NuFHEParameters):
        raise TypeError(f"Expected a key's params, but got {type(params).__name__}.")
    shape = np.broadcast_shapes(shape)
    check_count(math.prod(shape))
    lwe_list = trivial_false(params._native, math.prod(shape), as_thread(thr).devices[0])
    return LweSampleArray(fhe.EncryptedBits._of(lwe_list, shape))


def concatenate(
    arrays: Iterable[LweSampleArray], axis: int = 0, out: LweSampleArray | None = None
) -> LweSampleArray:
    """Joins ciphertexts as `numpy.concatenate` does, and returns the result.

    Args:
        arrays: Ciphertexts of one key.
        axis: The axis to join along.
        out: An array of the joined shape to write to, in place of a new one.
    """
    joined = fhe.concatenate([unwrap(each, LweSampleArray) for each in arrays], axis)
    if out is not None and (shape := unwrap(out, LweSampleArray).shape) != joined.shape:
        raise ValueError(f"The arrays join to shape {joined.shape}, but out has shape {shape}.")
    return deliver(joined, out)
