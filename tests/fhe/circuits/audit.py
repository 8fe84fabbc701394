"""What a finished plan's steps say of its noise, with no help from the planner."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from inspan.fhe.circuits.plan import Action

INPUT, UNTAGGED = -1, 0


class Audited(NamedTuple):
    """One bootstrap's sum."""

    coherent: list  # the weights of wires that might all be one ciphertext
    independent: list  # those of wires that have a tag which no other in the sum has
    margin: float
    on_inputs: int  # the signed total of the weights of the circuit's own inputs


def audit(plan):
    """Returns a list for each level."""
    tags, levels = np.full(plan.wires, INPUT), []
    for step in (*plan.steps, plan.outputs):
        if step.action is Action.BOOTSTRAP:
            rows = zip(tags[step.sources].tolist(), step.weights.tolist(), step.eighths.tolist())  # noqa: B905
            levels.append([_audited(*row) for row in rows])
        else:  # a copy of a tagged wire could meet the original
            assert (tags[step.sources][step.weights != 0] <= UNTAGGED).all()
            assert not step.tags.any()
        assert step.tags.max(initial=0) <= plan.zeros
        if step is not plan.outputs:
            tags[step.targets] = step.tags
    return levels


def _audited(tags, weights, eighths):
    terms = [(tag, weight) for tag, weight in zip(tags, weights, strict=True) if weight]
    counts, phases = Counter(tag for tag, _ in terms), {eighths % 4}
    coherent, independent = [], []
    for tag, weight in terms:
        (independent if tag > UNTAGGED and counts[tag] == 1 else coherent).append(weight)
        phases = {(phase + sign * weight) % 4 for phase in phases for sign in (-1, 1)}
    margin = min(min(phase, 4 - phase) for phase in phases) / 8
    return Audited(coherent, independent, margin, sum(w for tag, w in terms if tag == INPUT))
