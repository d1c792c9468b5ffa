"""k-medoids: CLARA on samples, then refinement on all rows."""
