"""Cost, internal and external scores, and the choice of k."""
