"""What lowering adds for a density matrix, which on n wires is a state on 2n."""
