"""The commands and their arguments. The trainer is imported late, so that `--help` is quick."""

import contextlib
import datetime
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

import jaxgae
from jaxgae.cli import explanation, process, recording, rule_tuning
from jaxgae.cli.options import WAYS, Episodes, EpisodeSeed, Exploring, Overrides, StepName
from jaxgae.cli.process import plain_messages
from jaxgae.reports import tables

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

ConfigName = Annotated[str, typer.Argument(help="A TOML file, or the name of a shipped config.")]
RunDir = Annotated[Path, typer.Argument(help="A run folder.")]
NewFolder = Annotated[Path | None, typer.Option(help="A new folder. By default, one under runs/.")]


@app.callback()
def main(
    distributed: Annotated[
        bool,
        typer.Option("--distributed", help="Share the run among the machines of a cluster job."),
    ] = False,
    coordinator: Annotated[
        str | None, typer.Option(help="HOST:PORT of process 0, to launch the machines by hand.")
    ] = None,
    num_processes: Annotated[int | None, typer.Option(min=1, help="With --coordinator.")] = None,
    process_id: Annotated[int | None, typer.Option(min=0, help="With --coordinator.")] = None,
) -> None:
    """Reinforcement learning in JAX for decisions that take time."""
    process.tune_cpu_backend()
    process.collect_garbage_less()
    process.keep_compiled_programs()
    if distributed or coordinator or num_processes or process_id is not None:
        with plain_messages():
            process.join_machines(coordinator, num_processes, process_id)


@app.command()
def train(config: ConfigName, overrides: Overrides = None, out: NewFolder = None) -> None:
    """Train a policy, evaluate it and write a run folder."""
    out = out or new_folder(config)
    with plain_messages(out):
        result = jaxgae.train(jaxgae.Config.load(config, *overrides or ()), out=out, progress=True)
    _finish(result.summary, out)


@app.command()
def resume(
    run_dir: RunDir,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[total_steps=N] [max_devices=N] [env.num_envs=N]")
    ] = None,
) -> None:
    """Continue a run from its last good checkpoint, or extend a finished one."""
    from jaxgae.config.sources import parse_override

    with plain_messages(run_dir):
        changes = dict(map(parse_override, overrides or ()))
        if others := changes.keys() - {"total_steps", "max_devices", "env.num_envs"}:
            raise jaxgae.ConfigError(
                f"resume can change total_steps, max_devices and env.num_envs, not {min(others)}"
            )
        changes = {key.removeprefix("env."): value for key, value in changes.items()}
        result = jaxgae.resume(run_dir, **changes, progress=True)
    _finish(result.summary, run_dir)


@app.command("eval")
def evaluate(
    run_dir: RunDir,
    overrides: Overrides = None,
    explore: Exploring = None,
    episodes: Episodes = None,
    seed: EpisodeSeed = 0,
    gif: Annotated[Path | None, typer.Option(help="Render an episode of the first seed.")] = None,
    step: StepName = None,
) -> None:
    """Score every seed of a run on fresh episodes."""
    from jaxgae.api.evaluation import config_of, evaluate_all
    from jaxgae.cli import contestants
    from jaxgae.evaluation.scores import summarize_scores
    from jaxgae.evaluation.verdicts import summarize_constraints

    with plain_messages():
        changes = contestants.evaluation_overrides(overrides or (), episodes)
        good, failures = contestants.policies_of(run_dir, step)
        config = config_of(run_dir, None, *changes)
        scored, constraints = evaluate_all(
            [*good.values()], config, None, WAYS[explore], seed, gif, True
        )
    scores = list(map(dict(zip(good, scored, strict=True)).get, range(len(failures))))
    seeds = range(config.seed, config.seed + len(failures))
    limits = summarize_constraints(constraints, scores)
    typer.echo(tables.seed_scores(seeds, summarize_scores(scores), failures, limits))


@app.command()
def compare(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="POLICY... [KEY=VALUE]...",
            help="Run folders, saved policies, rule:NAME or python:MODULE:NAME, then any settings.",
        ),
    ],
    config: Annotated[
        str | None, typer.Option(help="A config or run folder. By default, the first run.")
    ] = None,
    explore: Exploring = None,
    episodes: Episodes = None,
    seed: EpisodeSeed = 0,
    step: StepName = None,
    measure: Annotated[str | None, typer.Option(help="return or reward_rate.")] = None,
    out: Annotated[Path | None, typer.Option(help="An image of the gains to write.")] = None,
    scenario: Annotated[
        list[str] | None,
        typer.Option(help="NAME:KEY=VALUE,... with arguments of the environment. Give several."),
    ] = None,
) -> None:
    """Score policies and rules on the same episodes, each against the first."""
    from jaxgae.cli import contestants
    from jaxgae.reports import plots

    with plain_messages():
        players, settings = contestants.contest(names, config, episodes, step)
        if out:
            plots.check_kind(out)
        comparison = jaxgae.compare(
            players,
            settings,
            scenarios=contestants.scenarios_named(scenario or ()),
            seed=seed,
            measure=measure,
            explore=WAYS[explore],
            progress=True,
        )
        typer.echo(comparison)
        if out:
            plots.save(comparison.plot(), out)
            typer.echo(f"figure: {out}")


app.command()(recording.record)


@app.command()
def export(
    source: Annotated[Path, typer.Argument(help="A run folder or a saved policy.")],
    out: Annotated[Path, typer.Option(help="The ONNX file to write.")] = Path("policy.onnx"),
    step: StepName = None,
    seed_index: Annotated[int, typer.Option(min=0, help="Which of the run's seeds.")] = 0,
    explore: Exploring = None,
    member: Annotated[
        str | None, typer.Option(help="Whose policy, in a team with several kinds.")
    ] = None,
) -> None:
    """Write a policy as an ONNX file, which runs without JAX."""
    from jaxgae.cli import contestants

    with plain_messages():
        if out.suffix.lower() != ".onnx":
            raise jaxgae.ConfigError(f"--out must end in .onnx, and {out} does not")
        policy = contestants.policy_at(source, step, seed_index)
        way = policy._explore(WAYS[explore])
        policy.to_onnx(out, explore=way, member=member)
    typer.echo(f"{'a sampling' if way else 'a greedy'} policy: {out}")


@app.command()
def plot(
    run_dirs: Annotated[list[Path], typer.Argument(help="Run folders.")],
    metric: Annotated[
        str | None, typer.Option(help="A key of the log. By default the return, or else the rate.")
    ] = None,
    x: Annotated[str, typer.Option(help="step, time (simulated) or wall_time.")] = "step",
    out: Annotated[Path, typer.Option(help="The image to write.")] = Path("plot.png"),
) -> None:
    """Draw learning curves: each run's mean over its seeds, with a 95% band."""
    with plain_messages():
        jaxgae.plot(run_dirs, metric=metric, x=x, out=out)
    typer.echo(f"figure: {out}")


@app.command()
def sweep(
    config: ConfigName,
    grid: Annotated[
        list[str], typer.Argument(metavar="KEY=A,B,C...", help="Values to try for each key.")
    ],
    out: NewFolder = None,
    rank_by: Annotated[str | None, typer.Option(help="return or reward_rate.")] = None,
) -> None:
    """Train every combination of some settings, and rank them."""
    from jaxgae.config.sources import parse_axis, read_settings

    out = out or new_folder(config)
    with plain_messages(out):
        axes = list(map(parse_axis, grid))
        fixed = [text for text, (_, values) in zip(grid, axes, strict=True) if len(values) == 1]
        swept = {key: values for key, values in axes if len(values) != 1}
        if twice := [a for (a, _), (b, _) in itertools.combinations(axes, 2) if a == b]:
            raise jaxgae.ConfigError(f"{twice[0]} is given twice: list its values as KEY=A,B,C")
        ranked = jaxgae.sweep(
            read_settings(config, fixed), swept, out=out, rank_by=rank_by, progress=True
        )
    if jax.process_index() == 0:
        typer.echo(tables.ranking(ranked.ranked_by, ranked.table))
        typer.echo(f"sweep folder: {out}")
    if all(row["failed_seeds"] for row in ranked.table):
        raise typer.Exit(1)


app.command()(explanation.explain)
app.command()(rule_tuning.tune_rule)


@app.command()
def check(
    env_id: Annotated[str, typer.Argument(help="A config, or an id as in env.id.")],
    overrides: Overrides = None,
) -> None:
    """Try an environment with random actions, and say what is wrong with it."""
    from jaxgae.api.parts import Parts
    from jaxgae.api.plan import opened
    from jaxgae.config.sources import is_config
    from jaxgae.evaluation import check
    from jaxgae.problems import BUILT_IN

    with plain_messages():
        source = env_id if env_id not in BUILT_IN and is_config(env_id) else {"env": {"id": env_id}}
        config = jaxgae.Config.load(source, *overrides or ())

        @contextlib.contextmanager
        def build() -> Iterator[Any]:
            with opened([config], Parts()) as plan:
                yield plan.algorithm

        findings = check.check(build)
    labelled = {"": findings.facts, "warning: ": findings.warnings, "problem: ": findings.problems}
    for label, lines in labelled.items():
        for line in lines:
            typer.echo(label + line)
    if findings.problems:
        raise typer.Exit(1)
    count = len(findings.warnings)
    typer.echo(f"it runs, with {count} warning(s)" if count else "no problems found")


def new_folder(config: str) -> Path:
    return Path("runs", f"{Path(config).stem}-{datetime.datetime.now():%Y%m%d-%H%M%S}")


def _finish(summary: dict[str, Any], run_dir: Path) -> None:
    if jax.process_index() == 0:
        typer.echo(f"{tables.run_summary(summary)}\nrun folder: {run_dir}")
    if any(summary["failures"]):
        raise typer.Exit(1)
