"""k-means: a search on the sample, then Lloyd iterations on all rows."""
