"""Direct Parquet reads with Arrow, so that the rows never pass through the JVM.

Spark converts Parquet columns to rows and the rows back to Arrow columns, which takes longer than
the rest of a fit. A direct read is used only if it must return the same values with the same
credentials. Each module raises `UnsupportedScanError` otherwise, and Spark reads the rows.
"""


class UnsupportedScanError(Exception):
    """The reason why only Spark can read a DataFrame."""
