"""The settings of a run, and reading them from TOML files and overrides."""

from jaxgae.config.schema import Config
from jaxgae.config.sources import ConfigSource

__all__ = ["Config", "ConfigSource"]
