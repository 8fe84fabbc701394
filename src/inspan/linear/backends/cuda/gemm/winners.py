"""The autotuner's results: a candidate's name for each bucket of sizes, in memory and on disk."""

from collections.abc import Iterable

import inspan
from inspan.core import disk_cache
from inspan.linear.backends.cuda.gemm import cublaslt
from inspan.linear.backends.cuda.problem import Candidate, Problem, ceil_div

_BUCKET_BITS = 3  # values of M share a choice if they round up to the same leading bits

_names: dict[str, str] = {}  # so that a read-only disk cache does not cause repeated tuning


def bucket_of(problem: Problem) -> str:
    """The key under which a winner is stored. Problems with nearly the same M share it."""
    unit = 1 << max(problem.rows.bit_length() - _BUCKET_BITS, 0)
    x, weight = (
        (layout.transposed, layout.aligned, layout.batch_stride > 0)
        for layout in (problem.x, problem.weight)
    )
    rounded = problem._replace(rows=ceil_div(problem.rows, unit) * unit, leading=None)
    card = problem.context.name, problem.context.multiprocessors
    description = rounded._asdict() | {"context": card, "x": x, "weight": weight}
    return repr(("gemm", inspan.__version__, cublaslt.version(), description))


def load(bucket: str) -> None:
    """Reads what an earlier process has stored."""
    if bucket not in _names and (name := disk_cache.load(bucket)):
        _names.setdefault(bucket, name.decode())


def is_decided(bucket: str) -> bool:
    return bucket in _names


def decide(bucket: str, candidate: Candidate, was_timed: bool) -> None:
    """The first decision stands. One that was not timed holds for this process only."""
    name = f"{candidate.provider}:{candidate.variant}"
    _names.setdefault(bucket, name)
    if was_timed:
        disk_cache.store(bucket, name.encode())


def find(bucket: str, candidates: Iterable[Candidate]) -> Candidate:
    """The bucket's winner, or else its provider's first candidate, or else the favourite.

    For another M in the bucket, cuBLASLt may not offer the algorithm that won.
    """
    provider, _, variant = _names[bucket].partition(":")
    others = []
    for candidate in candidates:
        if candidate.provider == provider and candidate.variant == variant:
            return candidate
        others.append(candidate)
    return next((each for each in others if each.provider == provider), others[0])
