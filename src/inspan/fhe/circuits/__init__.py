"""The circuit compiler under integer operations and Bristol files, and its executor."""
