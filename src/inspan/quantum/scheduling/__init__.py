"""Partitioning jobs over a team, within its memory."""
