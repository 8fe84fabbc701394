"""Tracing a function of encrypted arrays, and running it as a few large circuits."""
