"""The one reader of CSV, Parquet and in-memory tables, and the encoding of their columns.

`read.read_table` is the way in. Every module but `options` imports pyarrow, so sources import them when they open.
"""
