"""The `jaxgae` command."""

import contextlib
import datetime
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxgae

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as time.lam=0.9."),
]


@app.callback()
def main() -> None:
    """Reinforcement learning in JAX for decisions that take time."""


@app.command()
def train(
    config: Annotated[str, typer.Argument(help="A TOML file, or the name of a shipped config.")],
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="A new run folder. By default, one under runs/.")
    ] = None,
) -> None:
    """Train a policy, evaluate it and write a run folder."""
    now = datetime.datetime.now()
    out = out or Path("runs", f"{Path(config).stem}-{now:%Y%m%d-%H%M%S}")
    with _plain_messages():
        settings = jaxgae.Config.load(config, *overrides or ())
        result = jaxgae.train(settings, out=out, progress=True)
    _print_summary(result.summary)
    typer.echo(f"run folder: {out}")


@contextlib.contextmanager
def _plain_messages() -> Iterator[None]:
    """Show expected errors and all warnings as a line of text."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"warning: {message}", err=True)
        try:
            yield
        except (jaxgae.ConfigError, jaxgae.TrainingError, OSError) as error:
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(2 if isinstance(error, jaxgae.ConfigError) else 1) from None


def _print_summary(summary: dict[str, Any]) -> None:
    scores = summary["eval"]
    for index, seed in enumerate(summary["seeds"]):
        parts = []
        for name in ("return", "reward_rate"):
            mean, error = scores[name][index], scores[f"{name}_se"][index]
            if mean is not None:
                spread = "" if error is None else f" +- {error:.2g}"
                parts.append(f"{name.replace('_', ' ')} {mean:.5g}{spread}")
        if scores["episodes"][index] and (cut := scores["cut_episodes"][index]):
            parts.append(f"{cut} episodes cut at eval.max_steps")
        typer.echo(f"seed {seed}: {', '.join(parts)}")
    typer.echo(
        f"{summary['steps']:,} steps a seed at {summary['steps_per_second']:,.0f} steps/s, "
        f"after {summary['compile_seconds']:.1f} s of compiling"
    )
