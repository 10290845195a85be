"""Reading run folders back."""

import json

import chex

from jaxgae.storage import checkpoints
from jaxgae.storage.folder import RunFolder


def log(folder):
    """Return the rows without what the wall clock decides."""
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row | {"wall_time": None, "steps_per_second": None} for row in rows]


def steps_saved(folder):
    return sorted(int(path.name) for path in (folder / "checkpoints").iterdir() if not path.suffix)


def arrays(folder):
    return checkpoints.last_good(RunFolder(folder)).arrays


def assert_same_run(first, second):
    assert log(first) == log(second)
    chex.assert_trees_all_equal(arrays(first), arrays(second))
    scores = [json.loads((run / "summary.json").read_text())["eval"] for run in (first, second)]
    assert scores[0] == scores[1]
