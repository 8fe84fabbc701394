"""Density matrices on one member: their channels, their readout and their checkpoints."""
