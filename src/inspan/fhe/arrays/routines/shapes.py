"""NumPy's functions that only rearrange or describe an array. They need no evaluator."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from inspan.fhe.arrays import joining
from inspan.fhe.arrays.dispatch import implements
from inspan.fhe.arrays.routines.operands import Array


def _rearranging(function: Callable[..., Any]) -> Callable[..., Array]:
    def rearranged(a: Array, *args: Any, **kwargs: Any) -> Array:
        return a._rearranged(np.asarray(function(a._indices, *args, **kwargs)))

    return rearranged


for _function in np.transpose, np.moveaxis, np.swapaxes, np.squeeze, np.expand_dims, np.flip:
    implements(_function)(_rearranging(_function))

implements(np.concatenate)(joining.concatenate)
implements(np.stack)(joining.stack)
implements(np.roll)(lambda a, shift, axis=None: joining.roll(a, shift, axis))
implements(np.reshape)(lambda a, shape: a.reshape(shape))
implements(np.ravel)(
    lambda a: a.reshape(-1) if a._indices.flags.c_contiguous else a.copy().reshape(-1)
)
implements(np.copy)(lambda a: a.copy())
implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(lambda a, axis=None: np.size(a._indices, axis))


@implements(np.astype)
def _astype(x: Array, dtype: DTypeLike) -> Array:
    return x.astype(dtype)
