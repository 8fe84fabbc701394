"""From a circuit to a program of fused steps. All of it is pure, and needs no device."""
