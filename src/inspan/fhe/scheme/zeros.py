"""Ciphertexts of zero that any server has. Adding one changes a sum's mask, but not its value.

A row of the key switch key's top level encrypts 0 or 1/base, so base times it encrypts zero. Each
tag takes its own pair of an even row and an odd one.
"""

import numpy as np
import torch

from inspan.fhe.scheme.evaluation_keys import EvaluationKeys
from inspan.fhe.scheme.identity import Identity
from inspan.fhe.scheme.lwe_list import LweList


class Zeros:
    """The zeros of one cloud key, on the host. They are made when they are first needed."""

    def __init__(self, key: EvaluationKeys) -> None:
        self._key = key
        self._words = np.zeros((0, key.parameters.lwe_size), np.int32)

    def first(self, count: int) -> LweList:
        """Returns those of the tags from 1 to `count`."""
        parameters, words = self._key.parameters, self._words
        if len(words) < count:
            half = parameters.extracted_dimension // 2
            odd, even = np.divmod(np.arange(count), half)
            rows = self._key.key_switch_rows(2 * min(count, half))
            pairs = rows[2 * even] + rows[2 * odd + 1]
            words = self._words = (pairs * np.uint32(parameters.key_switch.base)).view(np.int32)
        return LweList(Identity(parameters, None), [torch.from_numpy(words[:count])])
