"""`cache=True` for a Dataset whose own code has to run."""
