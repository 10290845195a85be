"""Which of a run's checkpoints is meant by a step: the last, a number, or a seed's best."""

import numbers
from typing import Literal, TypeAlias

from jaxgae.core.errors import ConfigError
from jaxgae.storage import checkpoints, store
from jaxgae.storage.folder import Row, RunFolder

Step: TypeAlias = int | Literal["best"] | None

NO_BEST = "has no best policy, since it was not evaluated while it trained: set eval.every"


def best_rows(rows: list[Row]) -> dict[int, Row]:
    """Return, by seed, the row of the log that marks its best evaluation."""
    return {row["seed"]: row for row in rows if row.get("eval.best")}


def chosen(folder: RunFolder, step: Step, seed_index: int = 0) -> checkpoints.Checkpoint:
    if step is None:
        return checkpoints.last_good(folder)
    if isinstance(step, numbers.Integral) and not isinstance(step, bool):
        return checkpoints.at(folder, int(step))
    if step != "best":
        raise ConfigError(f'step must be a whole number or "best", not {step!r}')
    config = folder.read_config()
    if not 0 <= seed_index < (count := config["num_seeds"]):
        raise ConfigError(f"seed_index is {seed_index}, but the run has {count} seed(s)")
    # The log is written first, so its last row may be waiting for its checkpoint.
    newest = max((int(path.name) for path in store.checkpoints(folder)), default=0)
    if not (row := best_rows(folder.read_metrics(newest)).get(config["seed"] + seed_index)):
        raise ConfigError(f"{folder.path} {NO_BEST}")
    return checkpoints.at(folder, row["step"])
