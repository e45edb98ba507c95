"""The ``stretto`` command."""

from stretto.cli.app import main

__all__ = ["main"]
