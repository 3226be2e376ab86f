"""Opened data: the columns that sources produce and engines read."""
