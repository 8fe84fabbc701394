"""NumPy's element-wise choices, for encrypted arrays."""

from typing import overload

import numpy as np

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.fhe.arrays.bits_and_integers import (
    BitsOrIntegers,
    EncryptedBits,
    EncryptedIntegers,
    Number,
    compute,
)
from inspan.fhe.arrays.promotion import call_of
from inspan.fhe.scheme.plaintext import as_integers_or_booleans


@overload
def where(condition: Number, x: EncryptedBits, y: EncryptedBits) -> EncryptedBits: ...
@overload
def where(condition: Number, x: EncryptedIntegers, y: Number) -> EncryptedIntegers: ...
@overload
def where(condition: Number, x: Number, y: EncryptedIntegers) -> EncryptedIntegers: ...
@overload
def where(condition: Number, x: Number, y: Number) -> BitsOrIntegers: ...
@reports_out_of_memory
def where(condition: Number, x: Number, y: Number) -> BitsOrIntegers:
    call_of("where", (condition, x, y))  # refuses a bad call before any gate is spent
    if isinstance(condition, EncryptedIntegers):
        condition = condition != 0
    elif not isinstance(condition, EncryptedBits):
        condition = np.asarray(as_integers_or_booleans(condition) != 0)
    return compute("where", condition, x, y)[0]


@overload
def minimum(x: EncryptedBits, y: EncryptedBits) -> EncryptedBits: ...
@overload
def minimum(x: EncryptedIntegers, y: Number) -> EncryptedIntegers: ...
@overload
def minimum(x: Number, y: EncryptedIntegers) -> EncryptedIntegers: ...
@overload
def minimum(x: Number, y: Number) -> BitsOrIntegers: ...
def minimum(x: Number, y: Number) -> BitsOrIntegers:
    return compute("minimum", x, y)[0]


@overload
def maximum(x: EncryptedBits, y: EncryptedBits) -> EncryptedBits: ...
@overload
def maximum(x: EncryptedIntegers, y: Number) -> EncryptedIntegers: ...
@overload
def maximum(x: Number, y: EncryptedIntegers) -> EncryptedIntegers: ...
@overload
def maximum(x: Number, y: Number) -> BitsOrIntegers: ...
def maximum(x: Number, y: Number) -> BitsOrIntegers:
    return compute("maximum", x, y)[0]
