"""A pipeline's work, done sample by sample as users of the stock loader do it. No gpufeed kernel is involved.

A new source, step or output setting needs nothing here. A step that has a torchvision v2 class's name and arguments is
found by that name. `choice.py` tries each baseline on a batch, and leaves it out with a note if it lacks a step, fails,
or gives batches of another form than ours.

Parsing tables and annotations happens once, before any clock runs, so the baselines take that from the source.
"""
