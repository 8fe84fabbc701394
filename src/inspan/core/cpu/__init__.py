"""Compiling CPU kernels with Numba, their SIMD types, and the threads that run them."""
