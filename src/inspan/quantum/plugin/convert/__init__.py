"""From PennyLane's tapes, operators and parameters to the engine's jobs."""
