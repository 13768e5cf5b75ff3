"""Parquet and Arrow, which pyarrow decodes. Start with parquet.py, and then arrow.py.

arrow_columns.py has what the two readers share. parquet_sizes.py and arrow_sizes.py parse the sizes that
pyarrow does not show, so that memory is reserved and limits are checked before anything is decompressed.
"""
