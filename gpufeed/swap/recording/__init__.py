"""Run a dataset's own code as written, and record what it asks of pixels so that our backends can do it for a batch.

The code draws for itself, and runs once. Each recorded operation has its final arguments. Any use of an image that is
not recorded makes its pixels at that moment, with the library's own code. So a gap here costs speed and nothing else.

`fetcher.py` is the way in. `pillow.py`, `vision.py`, `opencv.py` and `albumentations.py` list what is recorded.
"""
