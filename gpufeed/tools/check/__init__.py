"""Read every sample of a pipeline, and say what a training run would meet."""
