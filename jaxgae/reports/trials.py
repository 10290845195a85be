"""A search among training settings as plain text."""

from collections.abc import Mapping
from typing import Any

from jaxgae.core.numbers import interval
from jaxgae.reports.searches import shown
from jaxgae.reports.tables import aligned, seed_faults

_MOST_ROWS = 10


def describe_tuning(found: Mapping[str, Any]) -> str:
    """Give the winner's fresh score, the best trials and the config's own, and any failure."""
    table, measure = found["table"], found["ranked_by"].replace("_", " ")
    lines = [["trial", *found["settings"], "steps", measure, ""]]
    for place, row in enumerate(table):
        if place < _MOST_ROWS or row["is_own"]:
            notes = "the config's own" * row["is_own"], "stopped early" * row["stopped"]
            lines.append(
                [
                    str(row["trial"]),
                    *map(shown, row["settings"].values()),
                    f"{row['steps']:,}",
                    interval(row["mean"], row["half_width"]),
                    ", ".join(filter(None, [*notes, seed_faults(row)])),
                ]
            )
    parts = [aligned(lines)]
    if len(table) >= len(lines):
        parts.append(f"and {len(table) - len(lines) + 1:,} more")
    if any(row["stopped"] for row in table):
        parts.append("each stage has other episodes, so only trials of one length compare")
    if failed := [row for row in table if row["failure"]]:
        reason = failed[0]["failure"].partition("\n")[0]
        parts.append(aligned([[f"{len(failed):,} failed, as trial {failed[0]['trial']}:", reason]]))
    if found["scores"]:
        score = f"{measure} {interval(found['mean'], found['half_width'])}"
        faults = f", but {faults}" if (faults := seed_faults(found)) else ""
        parts.append(
            f"the winner, trial {table[0]['trial']}, trained again: {score} "
            f"(95% interval over {len(found['scores'])} fresh seeds){faults}"
        )
    else:
        parts.append("the search was stopped before its winner was trained again")
    return "\n".join(parts)
