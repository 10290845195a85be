"""The keys of a step's `info` that have a meaning of their own."""

import functools
import re

# Under this key, a step that is made of several has their "info" and "duration".
HELD = "held"
# Under this one, a step that reported a figure several times has their number and the last of them:
# {"mean": {key: count}, "last": {key: value}}.
REPEATED = "repeated_reports"
# The key that RLlib uses.
DEFAULT_DURATION_KEY = "d_ts"

_WORD_EDGE = r"(^|$|_|(?<=[a-z])(?=[A-Z]))"
_TIME_WORDS = (
    "dt|tau|now|time(?!_?(limit|out|o$))|timestamp|clock|duration|elapsed|sojourn|delta_?t"
    "|seconds|minutes|hours|days"
)


@functools.lru_cache(1024)
def sounds_like_time(key: object) -> bool:
    """Whether a key of `info` may be a duration or a clock. "reward/air_time" is a payment."""
    return bool(re.match(f"(?!reward).*{_WORD_EDGE}(?i:{_TIME_WORDS}){_WORD_EDGE}", str(key)))
