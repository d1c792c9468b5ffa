"""Showing a clustering: report.html, and tables and plots in a notebook."""
