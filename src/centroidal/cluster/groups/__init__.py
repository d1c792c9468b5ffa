"""One clustering for each value of a column."""
