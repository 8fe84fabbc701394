"""The device's derivatives under autograd, torch and JAX."""
