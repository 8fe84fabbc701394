"""Prints the milliseconds that Concrete takes for a NAND on one core.

Concrete needs NumPy 1, so this runs in an environment of its own.
"""

import statistics
import timeit

import numpy as np
from concrete import fhe

BATCH, REPEATS, FAILURE = 64, 5, 2.0**-64
BY_COUNT_OF_ONES = fhe.LookupTable([1, 1, 0, 0])


@fhe.compiler({"left": "encrypted", "right": "encrypted"})
def nand(left, right):
    return BY_COUNT_OF_ONES[left + right]


def main() -> None:
    bits, ones = np.random.default_rng(0).integers(0, 2, (2, BATCH)), np.ones(BATCH, int)
    options = {"p_error": FAILURE, "global_p_error": None, "loop_parallelize": False}
    circuit = nand.compile([tuple(bits), (ones, ones)], **options)
    operands = circuit.encrypt(*bits)
    if not np.array_equal(circuit.decrypt(circuit.run(*operands)), ~bits.all(0)):
        raise SystemExit("Concrete gave a wrong bit.")
    seconds = timeit.repeat(lambda: circuit.run(*operands), number=1, repeat=REPEATS)
    print(1000 * statistics.median(seconds) / BATCH)


if __name__ == "__main__":
    main()
