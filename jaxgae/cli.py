"""The `jaxgae` command."""

import contextlib
import datetime
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

import jaxgae

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_MOST_CPU_DEVICES = 8

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as time.lam=0.9."),
]


@app.callback()
def main() -> None:
    """Reinforcement learning in JAX for decisions that take time."""
    _use_every_core()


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


@app.command()
def check(
    env_id: Annotated[str, typer.Argument(help="As env.id in a config.")],
    overrides: Overrides = None,
) -> None:
    """Try an environment with random actions, and say what is wrong with it."""
    from jaxgae.run import checking

    with _plain_messages():
        config = jaxgae.Config.load({"env": {"id": env_id}}, *overrides or ())
    findings = checking.check(lambda: jaxgae.make_algorithm(config))
    labelled = {"": findings.facts, "warning: ": findings.warnings, "problem: ": findings.problems}
    for label, lines in labelled.items():
        for line in lines:
            typer.echo(label + line)
    if findings.problems:
        raise typer.Exit(1)
    typer.echo("no problems found")


def _use_every_core() -> None:
    """Give JAX a CPU device for each core: XLA's own threads gain little on small networks."""
    chosen = jax.config.values["jax_num_cpu_devices"] >= 0
    if not chosen and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        # A container may see far more cores than it may use, and devices wait for each other.
        jax.config.update("jax_num_cpu_devices", min(cores or 1, _MOST_CPU_DEVICES))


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
