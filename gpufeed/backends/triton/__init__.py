"""The fused passes on a GPU. One launch runs a pass of every sample, whatever its size and its steps."""
