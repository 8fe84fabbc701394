"""Concrete's side of `benchmarks.applications`, which runs this with a work's name and its file.

It compiles the work and prints its bootstraps. Then, for each line that it reads, it runs once and
prints the processor's seconds. Concrete needs NumPy 1, so this has an environment of its own.
"""

import sys
import time

import numpy as np
from concrete import fhe

FAILURE = 2.0**-64


def digits(data):
    shift, most = int(data["shift"]), int(data["most"])

    def classify(images):
        sums = images @ data["weights"] + data["biases"]
        # Dropping the low bits first makes the look-up narrower, and changes no result.
        sums = fhe.truncate_bit_pattern(sums, lsbs_to_remove=shift)
        hidden = fhe.univariate(lambda x: np.clip(x >> shift, 0, most))(sums)
        return argmax(hidden @ data["output_weights"] + data["output_biases"])

    return classify


def argmax(scores):
    """Concrete has none. The lowest four bits carry the index, with the earliest winning a tie."""
    keys = scores * 16 + (15 - np.arange(scores.shape[-1]))
    best = keys[:, 0]
    for column in range(1, scores.shape[-1]):
        best = best + fhe.relu(keys[:, column] - best)
    return 15 - fhe.bits(best)[0:4]


def sort(data):
    """Concrete has none, so this is the same network as Inspan's."""

    def network(values):
        values = [values[:, place] for place in range(values.shape[-1])]
        for low, high in data["pairs"]:
            excess = fhe.relu(values[low] - values[high])
            values[low], values[high] = values[low] - excess, values[high] + excess
        return np.concatenate(tuple(each.reshape(-1, 1) for each in values), axis=1)

    return network


def lookup(data):
    table = fhe.LookupTable(data["table"].tolist())
    return lambda index: table[index]


def main(name: str, path: str) -> None:
    data = {key: value.astype(np.int64) for key, value in np.load(path).items()}
    function = {"digits": digits, "sort": sort, "lookup": lookup}[name](data)
    compiler = fhe.Compiler(lambda x: function(x), {"x": "encrypted"})
    options = {"p_error": FAILURE, "global_p_error": None, "loop_parallelize": False}
    circuit = compiler.compile(list(data["examples"]), **options)
    question = circuit.encrypt(data["inputs"])
    print(circuit.programmable_bootstrap_count, flush=True)
    for _ in sys.stdin:
        start = time.process_time()
        answer = circuit.run(question)
        seconds = time.process_time() - start
        if not np.array_equal(circuit.decrypt(answer), data["expected"]):
            raise SystemExit("Concrete gave a wrong answer.")
        print(seconds, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
