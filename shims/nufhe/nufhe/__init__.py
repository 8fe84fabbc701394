"""`nufhe`, as Inspan provides it."""

from importlib.util import find_spec

if find_spec("inspan") is None:
    raise ImportError("This nufhe needs Inspan. In Inspan's folder, run: pip install '.[fhe]'")

from inspan.compat.nufhe import *  # noqa: F403
from inspan.compat.nufhe import __all__ as __all__
