"""The command that explains a policy."""

from pathlib import Path
from typing import Annotated

import typer

import jaxgae
from jaxgae.cli.options import Episodes, EpisodeSeed, Overrides, StepName
from jaxgae.cli.process import plain_messages


def explain(
    source: Annotated[
        str, typer.Argument(help="A run folder, a saved policy, rule:NAME or python:MODULE:NAME.")
    ],
    overrides: Overrides = None,
    against: Annotated[
        str | None, typer.Option(help="Today's rule, as rule:NAME or python:MODULE:NAME.")
    ] = None,
    leaves: Annotated[int, typer.Option(help="The most leaves that the tree may have.")] = 12,
    config: Annotated[
        str | None, typer.Option(help="A config or run folder. By default, the run.")
    ] = None,
    episodes: Episodes = None,
    seed: EpisodeSeed = 0,
    step: StepName = None,
    seed_index: Annotated[int, typer.Option(min=0, help="Which of the run's seeds.")] = 0,
    out: Annotated[Path | None, typer.Option(help="An image of the tree to write.")] = None,
) -> None:
    """Print a small decision tree that acts like a policy, and how much of its gain that keeps."""
    from jaxgae.cli import contestants
    from jaxgae.reports import plots

    with plain_messages():
        changes = contestants.evaluation_overrides(overrides or (), episodes)
        policy, settings = contestants.single(source, changes, config, step, seed_index)
        rule = None
        if against is not None:
            run = source if Path(source).is_dir() else None
            rule, _ = contestants.single(against, changes, config or run, None, 0)
        if out:
            plots.check_kind(out)
        story = jaxgae.explain(
            policy, settings, against=rule, leaves=leaves, seed=seed, progress=True
        )
        typer.echo(story)
        if out:
            plots.save(story.plot(), out)
            typer.echo(f"figure: {out}")
