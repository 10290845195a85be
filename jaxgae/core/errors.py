"""Errors that the command line shows as one message, without a traceback."""

import contextlib
import difflib
import importlib
import re
from collections.abc import Iterable, Iterator
from types import ModuleType


class ConfigError(ValueError):
    """The settings, a part, the environment or the run folder cannot be used as given.

    >>> import jaxgae
    >>> jaxgae.Config.load("cartpole", "time.gama=0.9")
    Traceback (most recent call last):
    jaxgae.core.errors.ConfigError: unknown key time.gama (did you mean time.gamma?)
    """


class TrainingError(RuntimeError):
    """A run met data on which it cannot continue.

    >>> import jaxgae
    >>> jaxgae.train(jaxgae.Config.load("cartpole", "time.objective=average"))
    Traceback (most recent call last):
    jaxgae.core.errors.TrainingError: with seed 0, environment ... gave a termination ...
    """


def nearest(word: str, known: Iterable[str]) -> str:
    """Return a hint at the known word that is most like `word`, or nothing."""
    by_lower_case = {name.lower(): name for name in known}
    match = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" (did you mean {by_lower_case[match[0]]}?)" if match else ""


def is_slip(first: str, second: str) -> bool:
    """Whether two names differ only in case and separators, by a letter left out, or by a swap.

    Another letter or digit makes another name, as in "cost" and "lost", or "late_1" and "late_2".
    """
    short, long = sorted((first.lower(), second.lower()), key=len)
    if re.sub(r"[-_ ]", "", short) == re.sub(r"[-_ ]", "", long):
        return True
    for at, letter in enumerate(long):
        before, following, after = long[:at], long[at + 1 : at + 2], long[at + 2 :]
        if letter.isalpha() and short == before + following + after:
            return True
        if (letter + following).isalpha() and short == before + following + letter + after:
            return True
    return False


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(f"{error.name} is not installed: pip install 'jaxgae[{extra}]'") from None


@contextlib.contextmanager
def blamed(part: str, form: str) -> Iterator[None]:
    """Name a user's part in whatever it raises while it is traced. `form` is how it is called."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0]
        advice = f"it is called as {form}"
        if type(error).__name__ == "InvalidRngError":
            advice = "it must be deterministic, since an update replays it: remove any dropout"
        raise ConfigError(f"{part} raised {type(error).__name__}: {reason} ({advice})") from error
