"""The command that searches training settings."""

from typing import Annotated

import typer

import jaxgae
from jaxgae.cli.commands import ConfigName, NewFolder, new_folder
from jaxgae.cli.process import plain_messages


def tune(
    config: ConfigName,
    ranges: Annotated[
        list[str],
        typer.Argument(
            metavar="KEY=RANGE... [KEY=VALUE]...",
            help="A range is LOW:HIGH, LOW:HIGH:log or choices A,B,C. One value is an override.",
        ),
    ],
    trials: Annotated[int, typer.Option(min=1, help="How many settings to try.")] = 40,
    out: NewFolder = None,
    rank_by: Annotated[str | None, typer.Option(help="return or reward_rate.")] = None,
) -> None:
    """Search training settings, stopping poor trials early, and train the winner again."""
    from jaxgae.api.search import parse_ranges
    from jaxgae.config.sources import read_settings

    out = out or new_folder(config)
    with plain_messages(out):
        searched, fixed = parse_ranges(ranges)
        if not searched:
            raise jaxgae.ConfigError("give a range to search, such as time.lam=0.5:1.0")
        settings = read_settings(config, fixed)
        best = jaxgae.tune(
            settings, searched, trials=trials, out=out, rank_by=rank_by, progress=True
        )
    typer.echo(f"{best}\nits run folders: {', '.join(map(str, best.run_dirs))}")
    if best.failed_seeds:
        raise typer.Exit(1)
