"""Scores, rankings and comparisons as plain text."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxgae.core.numbers import interval, number
from jaxgae.evaluation.scores import half_width, mean_and_half_width

_SCORES, _SIDES = ("return", "reward_rate"), ("at_least", "at_most")
_VERDICTS = {"met": "met", "undecided": "undecided", "broken": "NOT met"}
_MISSES = {"broken": "breaks the limit on", "undecided": "may break the limit on"}


def aligned(lines: Sequence[Sequence[str]]) -> str:
    """A name with a line break or an escape code in it must not pass for more of the table."""
    cells = [[text if text.isprintable() else repr(text) for text in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def run_summary(summary: dict[str, Any]) -> str:
    seeds, failures = summary["seeds"], summary["failures"]
    lines = [seed_scores(seeds, summary["eval"], failures, summary.get("constraints", {}))]
    if best := summary.get("best"):
        steps = ", ".join(f"{step:,}" if step else "none" for step in best["step"])
        lines.append(f"at the best step ({steps}), on fresh episodes:")
        lines.append(seed_scores(seeds, best, failures, best.get("constraints", {})))
    lines.append(
        f"{summary['steps']:,} steps a seed at {summary['steps_per_second']:,.0f} steps/s, "
        f"after {summary['compile_seconds']:.1f} s of compiling"
    )
    return "\n".join(lines)


def seed_scores(
    seeds: Sequence[int], scores: dict[str, Any], failures: Sequence[Any], limits: dict[str, Any]
) -> str:
    figures = {name.replace("_", " "): (scores[name], scores[f"{name}_se"]) for name in _SCORES}
    figures |= {f"info.{key}": (x, scores["info_se"][key]) for key, x in scores["info"].items()}
    lines = []
    for index, (seed, failure) in enumerate(zip(seeds, failures, strict=True)):
        ended, cut = scores["episodes"][index], scores["cut_episodes"][index]
        if failure or ended is None:
            lines.append(
                f"seed {seed} " + (f"failed: {failure}" if failure else "was not evaluated")
            )
            continue
        parts = _described(
            {k: (x[index], half_width(se[index], ended + cut)) for k, (x, se) in figures.items()}
        )
        if reason := scores["unscored"][index]:
            parts.append(f"no score, as it {reason}")
        elif ended and cut:
            parts.append(f"{cut:,} episodes cut at eval.max_steps")
        played = f"95% intervals over {ended + cut:,} episodes"
        lines.append(f"seed {seed}: {', '.join(parts)} ({played})")
        for key, limit in limits.items():
            bounds = [
                f"{side.replace('_', ' ')} {number(limit[side], 6)}"
                for side in _SIDES
                if side in limit
            ]
            found = interval(limit["value"][index], limit["half_width"][index])
            verdict = _VERDICTS[limit["verdict"][index]]
            per = f" per {limit['per']}" if limit["per"] else ""
            lines.append(f"  {key} {' and '.join(bounds)}{per}: {verdict}, at {found}")
    if (count := sum(ended is not None for ended in scores["episodes"])) > 1:
        parts = _described({name: mean_and_half_width(x) for name, (x, _) in figures.items()})
        lines.append(f"mean: {', '.join(parts)} (95% intervals over {count} seeds)")
    return "\n".join(lines)


def ranking(ranked_by: str, table: list[dict[str, Any]]) -> str:
    """A point that leaves a key alone has a blank there."""
    keys = list(dict.fromkeys(key for row in table for key in row["settings"]))
    lines = [["folder", *keys, ranked_by, ""]]
    for row in table:
        values = [str(row["settings"].get(key, "")) for key in keys]
        score = interval(row["mean"], row["half_width"])
        lines.append([row["folder"], *values, score, seed_faults(row)])
    lines = lines if table[0]["folder"] else [line[1:] for line in lines]
    return aligned(lines)


def seed_faults(row: Mapping[str, Any]) -> str:
    faults = {
        "failed": row["failed_seeds"],
        "missed a constraint": row["broken_seeds"],
        "left a constraint undecided": row["unmet_seeds"] - row["broken_seeds"],
    }
    return ", ".join(f"{count} seed(s) {fault}" for fault, count in faults.items() if count)


def comparison(
    table: list[dict[str, Any]],
    measure: str,
    episodes: int,
    limited: Mapping[str, Sequence[float | None]],
    shares: Collection[str] = (),
) -> str:
    """`limited` has each row's value under the wording of each constraint.

    The figures that are `shares` are shown with their paired change.
    """
    keys, first = list(table[0]["info"]), table[0]["name"]
    titles = [title for key in keys for title in [key, "change"][: 1 + (key in shares)]]
    lines = [["", "", measure.replace("_", " "), f"gain on {first}", "", *titles, *limited, ""]]
    for index, row in enumerate(table):
        is_first = row["name"] == first
        verdict = (
            "within noise" if row["within_noise"] else "better" if row["gain"] > 0 else "worse"
        )
        is_paired = not is_first and row["gain"] is not None
        gain = (
            [interval(row["gain"], row["gain_half_width"], "+"), verdict]
            if is_paired
            else ["", row["unscored"] or ""]
        )
        figures = []
        for key in keys:
            figures.append(interval(row["info"][key], row["info_half_width"][key]))
            change = interval(row["info_gain"][key], row["info_gain_half_width"][key], "+")
            figures += ["" if is_first else change] * (key in shares)
        figures += [number(values[index]) for values in limited.values()]
        unmet = ", ".join(f"{_MISSES[row['verdicts'][key]]} {key}" for key in row["unmet"])
        names = row.get("scenario", "") * is_first, row["name"]
        lines.append([*names, interval(row["mean"], row["half_width"]), *gain, *figures, unmet])
    played = f"at least {episodes:,} episodes, the same ones for all in a scenario"
    if "scenario" not in table[0]:
        lines = [line[1:] for line in lines]
        played = f"{episodes:,} episodes, the same ones for all"
    return f"{aligned(lines)}\n95% intervals over {played}"


def _described(intervals: dict[str, tuple[float | None, float | None]]) -> list[str]:
    return [f"{name} {interval(*pair)}" for name, pair in intervals.items() if pair[0] is not None]
