"""The intermediate representation: circuits, native gates and measurements, free of PennyLane."""
