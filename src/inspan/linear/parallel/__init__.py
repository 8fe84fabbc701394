"""Tensor parallelism for `MLP`: a column-parallel layer, and then a row-parallel one."""
