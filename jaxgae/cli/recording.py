"""The command that records a policy or a rule."""

from pathlib import Path
from typing import Annotated

import typer

import jaxgae
from jaxgae.cli.options import WAYS, EpisodeSeed, Exploring, Overrides, StepName
from jaxgae.cli.process import plain_messages


def record(
    name: Annotated[
        str,
        typer.Argument(
            metavar="POLICY", help="A run folder, saved policy, rule:NAME or python:MODULE:NAME."
        ),
    ],
    overrides: Overrides = None,
    config: Annotated[
        str | None, typer.Option(help="A config or run folder. By default, the policy's run.")
    ] = None,
    explore: Exploring = None,
    episodes: Annotated[int, typer.Option(min=1, help="How many to keep.")] = 1,
    seed: EpisodeSeed = 0,
    step: StepName = None,
    seed_index: Annotated[int, typer.Option(min=0, help="Which of the run's seeds.")] = 0,
    out: Annotated[Path, typer.Option(help="The CSV file to write.")] = Path("recording.csv"),
    plot: Annotated[
        Path | None, typer.Option(help="The timeline to write. By default, a .png beside the CSV.")
    ] = None,
) -> None:
    """Write each decision of the first episodes that eval plays, as a table and a timeline."""
    from jaxgae.cli import contestants
    from jaxgae.reports import plots

    with plain_messages():
        if out.suffix.lower() != ".csv":
            raise jaxgae.ConfigError(f"--out must end in .csv, and {out} does not")
        plots.check_kind(plot := plot or out.with_suffix(".png"))
        changes = contestants.evaluation_overrides(overrides or (), None)
        policy, settings = contestants.single(name, changes, config, step, seed_index)
        recording = jaxgae.record(
            policy, settings, seed=seed, episodes=episodes, explore=WAYS[explore], progress=True
        )
        recording.to_csv(out)
        plots.save(recording.plot(), plot)
    typer.echo(f"{recording}\ntable: {out}\nfigure: {plot}")
