"""File systems, table readers and writers."""
