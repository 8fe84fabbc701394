"""`Packed`, the small form in which encrypted arrays travel."""

import math
from typing import NoReturn

import numpy as np

from inspan.fhe.io import saving
from inspan.fhe.io.atomic import Destination
from inspan.fhe.io.saving import Saveable
from inspan.fhe.scheme.identity import Identified, Identity
from inspan.fhe.scheme.plaintext import width_of


class Packed(Saveable, Identified):
    """Encrypted bits or integers in GLWE samples, whose file takes about 6 bytes a bit.

    It comes from `PublicKey.encrypt`, `Evaluator.pack` or `load`, and never changes. The secret key
    decrypts it as it is. To compute on it, call `Evaluator.unpack`.
    """

    def __init__(
        self, identity: Identity, samples: np.ndarray, shape: tuple[int, ...], dtype: np.dtype
    ) -> None:
        self._identity, self._samples, self._shape, self._dtype = identity, samples, shape, dtype
        self._bit_count = math.prod(shape) * width_of(dtype)

    @property
    def dtype(self) -> np.dtype:
        """The NumPy type of the plain values, which is `bool` for bits."""
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis. The bits of an integer are not an axis."""
        return self._shape

    def save(self, file: Destination) -> None:
        """Writes the values to `file`, from which `fhe.load` reads them.

        Args:
            file: A path, which is written atomically, or an open binary file.
        """
        saving.save_packed(file, self._identity, self._samples, self.shape, self.dtype)

    def __repr__(self) -> str:
        return f"<Packed {self.dtype} of shape {self.shape}, {self._identity}>"

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError(
            "Packed values can only be saved, decrypted or unpacked. To compute on them, call "
            "evaluator.unpack first."
        )

    # Python's defaults would make `if packed` and `packed == 5` quietly wrong.
    __array__ = __bool__ = __eq__ = __getitem__ = _refuse
    __hash__ = object.__hash__
