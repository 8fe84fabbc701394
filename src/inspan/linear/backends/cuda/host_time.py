"""Whether the host or the GPU limits a call. Only the order of magnitude matters here."""

from inspan.core.cuda.driver import Context

# A GEMM that is shorter than this ends before the host has queued the next one.
CALL_SECONDS = 20e-6
# The same for a layer that records a gradient, whose backward pass is a Python function.
RECORDED_CALL_SECONDS = 40e-6

# For each multiprocessor: multiply-adds and bytes in a second.
_DATACENTRE_RATES = {80: (1.2e12, 15e9), 90: (2.7e12, 25e9), 100: (5e12, 45e9), 103: (5e12, 45e9)}
_GEFORCE_RATES = 0.6e12, 9e9


def gemm_seconds(context: Context, rows: int, inner: int, columns: int) -> float:
    """The GPU's time for a GEMM in half precision, by the roofline model."""
    arithmetic, bandwidth = _DATACENTRE_RATES.get(context.architecture, _GEFORCE_RATES)
    traffic = 2 * ((rows + columns) * inner + rows * columns)
    return max(rows * inner * columns / arithmetic, traffic / bandwidth) / context.multiprocessors
