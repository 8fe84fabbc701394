"""Recording the classical part of a quantum function, under torch, autograd and NumPy."""
