"""The arguments and options that several commands take."""

import enum
from typing import Annotated, Any

import typer

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as time.lam=0.9."),
]


class Explore(enum.StrEnum):
    GREEDY = "greedy"
    SAMPLE = "sample"
    RANDOM = "random"


WAYS: dict[Explore | None, Any] = {
    None: None,
    Explore.GREEDY: False,
    Explore.SAMPLE: True,
    Explore.RANDOM: "random",
}
Exploring = Annotated[
    Explore | None, typer.Option(help="By default greedy, or under constraints sample.")
]
Episodes = Annotated[int | None, typer.Option(min=1, help="In place of eval.episodes.")]
EpisodeSeed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Draws the episodes.")]
StepName = Annotated[
    str | None, typer.Option(help="best, or a checkpoint's step. By default, the last.")
]
