"""A pipeline's work, done sample by sample as users of the stock loader do it. No gpufeed kernel is involved.

Parsing tables and annotations happens once, before any clock runs, so the baselines take that from the source.
"""
