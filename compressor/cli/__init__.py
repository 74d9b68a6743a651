"""The command line."""

from compressor.cli.commands import main

__all__ = ["main"]
