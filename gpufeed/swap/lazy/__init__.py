"""Run a dataset's own code, and hand it values whose decoding and transforms are put off.

A value that reaches the sample is made by our backends. One that anything looks at is made at once, by the calls that
the user's code has made. So no guess about that code can give a wrong batch.
"""
