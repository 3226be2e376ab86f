"""Sound files: what their headers say, and their samples at a given rate."""
