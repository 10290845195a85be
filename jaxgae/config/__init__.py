"""The settings of a run, and reading them from TOML files and overrides."""

from jaxgae.config.loading import ConfigSource, load_config
from jaxgae.config.schema import Config

__all__ = ["Config", "ConfigSource", "load_config"]
