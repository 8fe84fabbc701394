"""A JAX key as the device's seed, also while it is traced."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from pennylane.devices import Device
from pennylane.measurements import CountsMP
from pennylane.tape import QuantumScript
from pennylane.workflow.interfaces.jax_jit import _result_shape_dtype_struct

from inspan.quantum.plugin.convert.parameters import is_tracer

_Execute = Callable[[Sequence[QuantumScript], np.random.Generator], tuple[Any, ...]]


def key_words(key: Any) -> Any:
    is_typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    with jax.ensure_compile_time_eval():
        words = jax.random.key_data(key) if is_typed else key
    return words.ravel() if is_tracer(words) else np.ravel(words)


class TracedSeed:
    """It gives the samples that the key's value would, so tracing changes nothing."""

    def __init__(self, words: Any) -> None:
        self._words = words
        self._used = 0  # how many tapes with shots have drawn their seed

    def call_back(self, execute: _Execute, tapes: Sequence[QuantumScript], device: Device) -> Any:
        """Runs `execute` on the tapes once their parameters and the key have values."""
        if any(type(m) is CountsMP and not m.all_outcomes for t in tapes for m in t.measurements):
            raise ValueError("With a traced key as the seed, qml.counts needs all_outcomes=True.")
        shapes = tuple(_result_shape_dtype_struct(tape, device) for tape in tapes)
        used, self._used = self._used, self._used + sum(bool(tape.shots) for tape in tapes)
        traced = [
            {at: value for at, value in enumerate(tape.get_parameters(False)) if is_tracer(value)}
            for tape in tapes
        ]

        def run(words: Any, numbers: Sequence[dict[int, Any]]) -> Any:
            rng = np.random.default_rng(np.asarray(words))
            rng.integers(2**63, size=used)
            bound = [
                tape.bind_new_parameters(list(map(np.asarray, own.values())), list(own))
                for tape, own in zip(tapes, numbers, strict=True)
            ]
            found = jax.tree.leaves(execute(bound, rng))
            wanted, structure = jax.tree.flatten(shapes)
            pairs = zip(found, wanted, strict=True)
            return structure.unflatten(np.asarray(each, shape.dtype) for each, shape in pairs)

        return jax.pure_callback(run, shapes, self._words, traced, vmap_method="sequential")
