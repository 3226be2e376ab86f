"""Choose how a loader runs, as a `Plan`, and explain that choice."""
