"""The `jaxgae` command."""

from jaxgae.cli.commands import app

__all__ = ["app"]
