"""`nufhe.operators_integer`, as Inspan provides it."""

from inspan.compat.nufhe.operators_integer import *  # noqa: F403
from inspan.compat.nufhe.operators_integer import __all__ as __all__
