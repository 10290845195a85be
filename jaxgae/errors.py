"""Errors that the command line shows as one message, without a traceback."""


class ConfigError(ValueError):
    """The settings, the environment or the run folder cannot be used as given."""


class TrainingError(RuntimeError):
    """A run met data on which it cannot continue."""
