"""The providers of GEMM kernels, and the autotuner that chooses among them."""
