"""Divide a source's rows among the splits of a pipeline file."""
