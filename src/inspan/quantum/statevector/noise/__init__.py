"""Channels on state vectors, where each shot follows a trajectory of its own."""
