"""Show what a pipeline delivers."""
