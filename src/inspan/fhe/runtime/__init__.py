"""Running batches of gates on a team of devices."""
