"""Scoring several policies and rules on the same episodes."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxgae.api.evaluating import Contestant, config_of, evaluate_all
from jaxgae.api.measures import constraints_of
from jaxgae.config import ConfigSource
from jaxgae.core.errors import ConfigError, require
from jaxgae.core.types import EnvSource
from jaxgae.evaluation.pairing import COLUMNS, MEASURES, doubts_about_returns, paired_table
from jaxgae.evaluation.scores import Evaluation
from jaxgae.learners.constraints import Constraint
from jaxgae.policies.policy import Explore
from jaxgae.reports import plots, tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Prints as a table. `measure` is "return" or "reward_rate", and `evaluations` are by name.

    `table` has a dict for each contestant, in the order given: its `name`, its `mean` with the
    `half_width` of the 95% interval, its `gain` on the first with the paired `gain_half_width`,
    and whether that gain is `within_noise`. `info`, `info_half_width`, `info_gain` and
    `info_gain_half_width` hold the same by reported key, and `unmet` the constraints it breaks.
    """

    measure: str
    table: list[dict[str, Any]]
    evaluations: dict[str, Evaluation]
    _constraints: Sequence[Constraint] = ()

    def __repr__(self) -> str:
        episodes = min(len(own.returns) for own in self.evaluations.values())
        # A limit may be on another average of its key than the one that is reported.
        limited = {
            str(limit): [own.figures[limit.name].value for own in self.evaluations.values()]
            for limit in self._constraints
        }
        return tables.comparison(self.table, self.measure, episodes, limited)

    def to_pandas(self) -> Any:
        """Return the table as a DataFrame, with a column `info.KEY` for each reported figure."""
        rows = [
            {name: row[name] for name in ("name", *COLUMNS, "within_noise", "unmet")}
            | {f"info.{key}": value for key, value in row["info"].items()}
            for row in self.table
        ]
        return require("pandas", "notebook").DataFrame(rows)

    def plot(self) -> "Figure":
        """Draw each one's gain on the first, and its reported figures, with 95% intervals."""
        return plots.gains(self.table, self.measure)


def compare(
    policies: Mapping[str, Contestant],
    config: ConfigSource | None = None,
    *,
    env: EnvSource = None,
    seed: int = 0,
    measure: str | None = None,
    explore: Explore | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Score policies and rules, by name, on the same random episodes, each against the first.

    Over episodes i, gain = mean(x_i - first_i), with Student's interval on those differences.
    `measure` is "return" or "reward_rate"; by default the return, unless no episode ends. The
    other arguments are as in `evaluate`.

    >>> import jaxgae
    >>> rules = {"all": lambda offer, mask: 1, "short": lambda offer, mask: int(offer == 0)}
    >>> config = jaxgae.Config.load("job_selection", "eval.max_steps=300")
    >>> short = jaxgae.compare(rules, config).table[1]
    >>> round(short["gain"], 1), short["within_noise"]
    (0.9, False)
    """
    if not (isinstance(policies, Mapping) and policies):
        raise ConfigError('compare needs a dict by name, such as {"fifo": rule, "ppo": policy}')
    if measure not in (None, *MEASURES):
        raise ConfigError(f'measure must be "return" or "reward_rate", not {measure!r}')
    config = config_of(config, env)
    scored = evaluate_all([*policies.values()], config, env, explore, seed, None, progress)
    scores = dict(zip(map(str, policies), scored, strict=True))
    measure = measure or ("return" if any(own.ended.any() for own in scored) else "reward_rate")
    for doubt in doubts_about_returns(scores) if measure == "return" else ():
        warnings.warn(doubt, stacklevel=2)
    constraints = constraints_of(config)
    return Comparison(measure, paired_table(scores, measure, constraints), scores, constraints)
