"""One state across the members of a team. `exchanges.py` explains the method."""
