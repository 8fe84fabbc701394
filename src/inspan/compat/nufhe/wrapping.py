"""What nuFHE's keys and ciphertexts have in common."""

import copy
import io
from typing import Any, ClassVar, Generic, NoReturn, Self, TypeVar

from inspan import fhe
from inspan.compat.nufhe.parameters import NuFHEParameters
from inspan.core.out_of_memory import reports_out_of_memory
from inspan.fhe.io.atomic import Destination
from inspan.fhe.loading import Origin

Native = TypeVar("Native", fhe.SecretKey, fhe.CloudKey, fhe.EncryptedBits)


class Wrapper(Generic[Native]):
    """Holds a key or an array of `inspan.fhe`, and reads and writes the same files."""

    _NATIVE: ClassVar[Any]

    def __init__(self, native: Native) -> None:
        self._native: Native = native

    @property
    def params(self) -> NuFHEParameters:
        """The parameters of the key, as `empty_ciphertext` takes them."""
        return NuFHEParameters._of(self._native.parameters)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self._native!r}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{type(self).__name__} cannot be pickled. Use its dumps() and loads().")

    def __copy__(self) -> Self:
        return type(self)(copy.copy(self._native))

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def dump(self, file: Destination) -> None:
        """Writes to `file`, which is a path or an open binary file."""
        self._native.save(file)

    @reports_out_of_memory
    def dumps(self) -> bytes:
        """Returns the bytes that `dump` would write."""
        buffer = io.BytesIO()
        self.dump(buffer)
        return buffer.getvalue()

    @classmethod
    def load(cls, file: Origin, thr: object = None) -> Self:
        """Reads from `file`: a path, bytes or an open binary file. `thr` is not used."""
        return cls(fhe.load(file, cls._NATIVE))

    @classmethod
    def loads(cls, s: bytes, thr: object = None) -> Self:
        """Reads from `s`, the bytes that `dumps` returned. `thr` is not used."""
        return cls.load(s)


def unwrap(wrapper: object, kind: type[Wrapper[Native]]) -> Native:
    if not isinstance(wrapper, kind):
        raise TypeError(f"Expected a {kind.__name__}, but got {type(wrapper).__name__}.")
    return wrapper._native
