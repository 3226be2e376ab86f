"""Recognise a data set, and write a pipeline for it."""
