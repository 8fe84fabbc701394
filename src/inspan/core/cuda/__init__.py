"""Compiling CUDA kernels with NVRTC, and launching them through the driver API."""
