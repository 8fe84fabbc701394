"""NumPy's element-wise choices, for encrypted arrays."""

from typing import cast, overload

import numpy as np

from inspan.core.out_of_memory import reports_out_of_memory
from inspan.fhe.arrays.base import EncryptedArray
from inspan.fhe.arrays.bits_and_integers import (
    BitsOrIntegers,
    EncryptedBits,
    EncryptedIntegers,
    compute,
)
from inspan.fhe.arrays.numpy_methods import Number
from inspan.fhe.arrays.promotion import call_of
from inspan.fhe.arrays.storage import is_tracing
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
    """Chooses element by element as `numpy.where` does, inside `with evaluator:`.

    The operands broadcast. Any of them may be plain, as long as one is encrypted.

    Args:
        condition: Bits, or integers that count as true where they are not 0.
        x: The result where `condition` is true.
        y: The result elsewhere.

    >>> import numpy as np
    >>> from inspan import fhe
    >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
    >>> x = secret.encrypt(np.array([-5, 3], np.int8))
    >>> with fhe.Evaluator(cloud):
    ...     secret.decrypt(fhe.where(x < 0, 0, x))
    array([0, 3], dtype=int8)
    """
    if _is_plain_run(condition, x, y):
        return _plain("where", condition, x, y)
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
    """Returns the smaller of each pair as `numpy.minimum` does, inside `with evaluator:`.

    Args:
        x: Encrypted or plain values.
        y: Values that broadcast with `x`. At least one of the two is encrypted.

    >>> import numpy as np
    >>> from inspan import fhe
    >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
    >>> x = secret.encrypt(np.array([200, 7], np.uint8))
    >>> with fhe.Evaluator(cloud):
    ...     secret.decrypt(fhe.minimum(x, 100))
    array([100,   7], dtype=uint8)
    """
    return _plain("minimum", x, y) if _is_plain_run(x, y) else compute("minimum", x, y)[0]


@overload
def maximum(x: EncryptedBits, y: EncryptedBits) -> EncryptedBits: ...
@overload
def maximum(x: EncryptedIntegers, y: Number) -> EncryptedIntegers: ...
@overload
def maximum(x: Number, y: EncryptedIntegers) -> EncryptedIntegers: ...
@overload
def maximum(x: Number, y: Number) -> BitsOrIntegers: ...
def maximum(x: Number, y: Number) -> BitsOrIntegers:
    """Returns the larger of each pair as `numpy.maximum` does, inside `with evaluator:`.

    Args:
        x: Encrypted or plain values.
        y: Values that broadcast with `x`. At least one of the two is encrypted.

    >>> import numpy as np
    >>> from inspan import fhe
    >>> secret, cloud = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)
    >>> x = secret.encrypt(np.array([200, 7], np.uint8))
    >>> with fhe.Evaluator(cloud):
    ...     secret.decrypt(fhe.maximum(x, 100))
    array([200, 100], dtype=uint8)
    """
    return _plain("maximum", x, y) if _is_plain_run(x, y) else compute("maximum", x, y)[0]


def _is_plain_run(*values: Number) -> bool:
    """A function under `jit` also runs on plain arrays."""
    return is_tracing() and not any(isinstance(each, EncryptedArray) for each in values)


def _plain(name: str, *values: Number) -> BitsOrIntegers:
    return cast(BitsOrIntegers, getattr(np, name)(*values))
