"""Training models that mix real and complex parameters."""
