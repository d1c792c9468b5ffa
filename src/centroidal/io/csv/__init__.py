"""Delimited text: format detection, tokenizing and verification."""
