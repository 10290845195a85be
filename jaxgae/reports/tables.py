"""Numbers and tables as plain text."""

from collections.abc import Mapping, Sequence
from typing import Any


def interval(mean: float | None, spread: float | None, sign: str = "") -> str:
    if mean is None:
        return "none"
    return f"{mean:{sign}.5g}" + ("" if spread is None else f" +- {float(f'{spread:.2g}'):g}")


def aligned(lines: Sequence[Sequence[str]]) -> str:
    """A name with a line break or an escape code in it must not pass for more of the table."""
    cells = [[text if text.isprintable() else repr(text) for text in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def comparison(
    table: list[dict[str, Any]],
    measure: str,
    episodes: int,
    limited: Mapping[str, Sequence[float | None]],
) -> str:
    """`limited` has each row's value under the wording of each constraint."""
    keys = list(table[0]["info"])
    lines = [
        ["", measure.replace("_", " "), f"gain on {table[0]['name']}", "", *keys, *limited, ""]
    ]
    for index, row in enumerate(table):
        verdict = (
            "within noise" if row["within_noise"] else "better" if row["gain"] > 0 else "worse"
        )
        gain = [interval(row["gain"], row["gain_half_width"], "+"), verdict] if index else ["", ""]
        figures = [interval(row["info"][key], row["info_half_width"][key]) for key in keys]
        figures += [interval(values[index], None) for values in limited.values()]
        unmet = f"breaks the limit on {', '.join(row['unmet'])}" if row["unmet"] else ""
        lines.append(
            [row["name"], interval(row["mean"], row["half_width"]), *gain, *figures, unmet]
        )
    return f"{aligned(lines)}\n95% intervals over {episodes} episodes, the same ones for all"
