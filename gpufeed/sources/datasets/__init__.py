"""A user's own Dataset as the source of a Pipeline."""
