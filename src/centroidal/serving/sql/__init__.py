"""Exporting a model as one SQL expression."""
