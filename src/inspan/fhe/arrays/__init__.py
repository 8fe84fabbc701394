"""Arrays of encrypted bits and integers that behave as NumPy's do."""
