"""Formats with rows and columns, such as Parquet. Each file is a `Table`.

To open a table's tokens, we first scan it: one pass that finds where each row lies (`token_scan.py`). The result is
kept in the cache, or beside the data as an offline index.
"""
