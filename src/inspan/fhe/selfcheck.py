"""Gates with known answers, for `inspan doctor`."""

import numpy as np

from inspan.core.team import Team
from inspan.fhe.evaluator import Evaluator
from inspan.fhe.keys import keygen
from inspan.fhe.parameters import INSECURE_FOR_TESTS
from inspan.fhe.scheme.encryption import phases

_COUNTS = 1, 100, 200, 500, 1000  # together these reach each kernel of an H100


def wrong_fraction(team: Team) -> float:
    """Returns the fraction of XOR gates that `team` gets wrong.

    The insecure keys run the same kernels as the default ones, for fewer CMUXes.
    """
    secret, cloud = keygen(INSECURE_FOR_TESTS, allow_insecure=True)
    evaluator, generator, wrong = Evaluator(cloud, team), np.random.default_rng(0), 0
    for count in _COUNTS:
        a, b = generator.random((2, count)) < 0.5
        result = evaluator.xor(secret.encrypt(a), secret.encrypt(b))
        found = phases(secret._lwe_key, result._lwe_list, result._indices) > 0
        wrong += int(np.count_nonzero(found != a ^ b))
    return wrong / sum(_COUNTS)
