"""NumPy's own functions on encrypted arrays. Importing a module registers its functions.

Each is written once, in operations on whole arrays, and runs as a trace even outside of `jit`.
"""

from inspan.fhe.arrays.routines import (  # noqa: F401
    elementwise,
    indexing,
    products,
    reductions,
    shapes,
    sorting,
)
