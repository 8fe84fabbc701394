"""The ranks of a job as a `Team`, on which the engines run."""
