"""Compiled numerical kernels on one block of points: distances, nearest centers and sums."""
