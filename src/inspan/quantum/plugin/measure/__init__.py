"""PennyLane's measurements, analytic or with shots, from those of the engine."""
