"""From a user's call to a back end."""

from inspan.linear.functional.layers import (
    gated_linear,
    layer,
    linear,
    run_group,
    run_layer,
    run_mlp,
)
from inspan.linear.functional.routes import (
    are_plain,
    autocasts,
    is_host_bound_in_training,
    is_host_bound_when_compiled,
    is_traced,
    needs_gradient,
)
from inspan.linear.functional.shapes import as_rows

__all__ = [
    "are_plain",
    "as_rows",
    "autocasts",
    "gated_linear",
    "is_host_bound_in_training",
    "is_host_bound_when_compiled",
    "is_traced",
    "layer",
    "linear",
    "needs_gradient",
    "run_group",
    "run_layer",
    "run_mlp",
]
