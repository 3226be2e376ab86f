"""The one reader of CSV, JSON Lines, Parquet and in-memory tables, and the encoding of their columns.

`read.read_table` is the way in. Most of its modules import pyarrow, so sources import them when they open.
"""
