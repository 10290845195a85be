"""The command that tunes a rule."""

from pathlib import Path
from typing import Annotated

import typer

import jaxgae
from jaxgae.cli.process import plain_messages


def tune_rule(
    rule: Annotated[str, typer.Argument(help="python:MODULE:NAME.")],
    config: Annotated[str, typer.Argument(help="A config or a run folder.")],
    ranges: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME=RANGE... [KEY=VALUE]...",
            help="Ranges as 1:8, 0.5:2.0, 0.01:10:log or A,B,C, then any settings.",
        ),
    ],
    trials: Annotated[int, typer.Option(min=1, help="The most settings to try.")] = 100,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Draws trials and episodes.")] = 0,
    measure: Annotated[str | None, typer.Option(help="return or reward_rate.")] = None,
    out: Annotated[Path | None, typer.Option(help="An image of the search to write.")] = None,
) -> None:
    """Find the best values for a rule's parameters."""
    from jaxgae.api.environments import import_named
    from jaxgae.api.evaluation import config_of
    from jaxgae.api.search import parse_ranges
    from jaxgae.config.sources import parse_override
    from jaxgae.reports import plots

    with plain_messages():
        searched, fixed = parse_ranges(ranges)
        if keys := [name for name in searched if "." in name]:
            raise jaxgae.ConfigError(f"{keys[0]} is no parameter of the rule: give it one value")
        overrides = [text for text in fixed if "." in parse_override(text)[0]]
        held = dict(parse_override(text) for text in fixed if text not in overrides)
        if out:
            plots.check_kind(out)
        best = jaxgae.tune_rule(
            import_named(rule, "the rule"),
            searched | {name: [value] for name, value in held.items()},
            config_of(config, None, *overrides),
            trials=trials,
            seed=seed,
            measure=measure,
            progress=True,
        )
        typer.echo(best)
        if out:
            plots.save(best.plot(), out)
            typer.echo(f"figure: {out}")
