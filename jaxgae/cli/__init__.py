"""The `jaxgae` command."""

from jaxgae.cli import tuning
from jaxgae.cli.commands import app

app.command()(tuning.tune)

__all__ = ["app"]
