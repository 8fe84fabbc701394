"""Data-flow analysis of a module's methods. It knows Python, and nothing of layers or kernels."""
