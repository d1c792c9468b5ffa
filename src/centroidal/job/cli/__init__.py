"""The `centroidal` command."""

from centroidal.job.cli.commands import main

__all__ = ["main"]
