"""From configs that share a compiled program to their results, from top to bottom."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxgae.adapters.simulators.driver import SimulatorDriver
from jaxgae.adapters.suites.brax import FromPhysics
from jaxgae.api.defaults import most_envs
from jaxgae.api.environments import make_shared_driver
from jaxgae.api.head_starts import give_head_start
from jaxgae.api.limits import check_memory, check_spaces, check_warmup
from jaxgae.api.parts import Parts
from jaxgae.api.plan import Plan, constraints_of, make_plan
from jaxgae.api.run_config import describe
from jaxgae.config import Config
from jaxgae.core import backend
from jaxgae.core.errors import ConfigError, require
from jaxgae.envs.jax_driver import JaxDriver
from jaxgae.evaluation.evaluator import Evaluator
from jaxgae.learners.algorithm import Algorithm
from jaxgae.models.actions import Exploration
from jaxgae.models.architecture import Architecture
from jaxgae.reports import logs
from jaxgae.storage.folder import RunFolder
from jaxgae.training import machines, resources
from jaxgae.training.interrupts import Interrupts
from jaxgae.training.journal import Journal
from jaxgae.training.judge import Judge
from jaxgae.training.loop import Run, Schedule
from jaxgae.training.results import Callback, Result
from jaxgae.training.runner import CompiledRunner, Restore, Runner, SimulatorRunner

_LOG_ROWS = 100


def train_afresh(
    configs: Sequence[Config],
    parts: Parts,
    folders: Sequence[RunFolder | None],
    callbacks: Sequence[Callback] = (),
    progress: bool | None = None,
    tolerant: bool = False,
) -> list[Result]:
    """The configs may differ only in their seed, their scalars and the environment's."""
    for config in configs:
        check_loggers(config, folders[0])
    folders = [folder if machines.is_writer() else None for folder in folders]
    with machines.together():
        for taken in filter(None, folders):
            taken.check_unused()
    with contextlib.ExitStack() as stack:
        interrupts = stack.enter_context(Interrupts(patient=machines.several()))
        plan = stack.enter_context(opened(configs, parts))
        configs, algorithm = plan.configs, plan.algorithm
        give_head_start(algorithm, configs[0], parts, machines.is_writer() and progress)
        journals = [new_journal(plan, folder, index) for index, folder in enumerate(folders)]
        with machines.together():
            for config, journal in zip(configs, journals, strict=True):
                stack.enter_context(_in_new_folder(journal, describe(config, parts)))
        threads = threads_for(configs[0].max_devices)
        run = compiled_run(configs[0], algorithm, journals, threads, None, tolerant)
        return run.train(callbacks, progress, interrupts)


@contextlib.contextmanager
def opened(
    configs: Sequence[Config], parts: Parts, stored: Architecture | None = None
) -> Iterator[Plan]:
    """Make a plan that fits in memory, and close its environments after."""
    first = configs[0]
    check_memory(first, len(configs))
    with contextlib.closing(make_shared_driver(first.env, parts.env, most_envs(first))) as driver:
        if stored is None:
            check_spaces(driver.spec)
            check_warmup(first, driver.spec)
        plan = make_plan(configs, parts, driver, stored)
        check_memory(plan.configs[0], len(configs), plan.algorithm.agent)
        yield plan


def new_journal(plan: Plan, folder: RunFolder | None, index: int = 0, **earlier: Any) -> Journal:
    """`index` is the place of the journal's config in the plan."""
    config, origins = plan.configs[index], plan.algorithm.starts
    count, scalars = config.num_seeds, plan.scalars[index]
    starts = [scalars.replace(weights=origins[i % len(origins)].weights) for i in range(count)]
    seeds = range(config.seed, config.seed + count)
    return Journal(seeds, range(index * count, (index + 1) * count), starts, folder, **earlier)


def threads_for(max_devices: int | None, cores: int | None = None) -> int:
    """Return how many threads may share the seeds, by default on this machine's cores."""
    cores = cores or resources.cores()
    return min(cores, max_devices or cores)


def compiled_run(
    config: Config,
    algorithm: Algorithm,
    journals: Sequence[Journal],
    threads: int,
    restore: Restore | None,
    tolerant: bool,
) -> Run:
    """Return a run whose first states are ready. After this, nothing is refused any more."""
    driver = algorithm.driver
    schedule = _schedule(config, algorithm.steps_per_iteration, journals[0].saved_step)
    seeds = [seed for journal in journals for seed in journal.seeds]
    runner: Runner
    if isinstance(driver, SimulatorDriver):
        runner = SimulatorRunner(algorithm, seeds, driver)
    else:
        profile = backend.profile()
        # Between machines, an idle one is worse than a wait.
        least_rows = 0 if machines.several() else profile.least_rows
        threads = threads if profile.threads_seeds else 1
        devices = jax.devices()[: config.max_devices]
        effort = 3 if isinstance(driver, JaxDriver) and isinstance(driver.bare, FromPhysics) else 1
        sizes = schedule.log_every, devices, least_rows, threads
        runner = CompiledRunner(algorithm, seeds, *sizes, effort)
    return Run(runner, schedule, journals, _judge(config, algorithm), restore, tolerant)


def check_loggers(config: Config, folder: RunFolder | None) -> None:
    for name in config.loggers:
        require(logs.PACKAGES[name], name)
        if folder is None:
            raise ConfigError(f"the {name} logger writes into the run folder: pass out=")


@contextlib.contextmanager
def tracking(journal: Journal, description: dict[str, Any]) -> Iterator[None]:
    assert journal.folder
    with contextlib.ExitStack() as stack:
        journal.trackers = [
            stack.enter_context(
                contextlib.closing(
                    logs.open_tracker(name, journal.folder.path, description, journal.rows)
                )
            )
            for name in set(description.get("loggers", ()))
        ]
        yield


@contextlib.contextmanager
def _in_new_folder(journal: Journal, description: dict[str, Any]) -> Iterator[None]:
    """A run that fails before it has learned leaves nothing.

    After SIGTERM its config stays, as a scheduler will come back to resume it.
    """
    if (folder := journal.folder) is None:
        yield
        return
    with folder.locked():
        folder.create(description)
        try:
            with tracking(journal, description):
                yield
        except (Exception, KeyboardInterrupt):
            if not (journal.rows or journal.saved_step):
                folder.abandon()
            raise


def _judge(config: Config, algorithm: Algorithm) -> Judge:
    limits, evaluator = (config.eval.episodes, config.eval.max_steps), None
    if config.eval.episodes != 0:
        way: Exploration = "sample" if config.constraints else "greedy"
        counted = algorithm.measures, config.eval.warmup_steps
        evaluator = Evaluator(algorithm.driver, algorithm.agent, *limits, way, *counted)
    return Judge(evaluator, constraints_of(config))


def _schedule(config: Config, steps_per_iteration: int, done: int) -> Schedule:
    def iterations(steps: int) -> int:
        return max(steps // steps_per_iteration, 1)

    longest = backend.profile().chunk_steps
    log_every = config.log_every or min(config.total_steps // _LOG_ROWS, longest)
    return Schedule(
        total=-(-(config.total_steps - done % steps_per_iteration) // steps_per_iteration),
        log_every=min(iterations(log_every), config.iterations),
        checkpoint_every=config.checkpoint_every and iterations(config.checkpoint_every),
        keep_checkpoints=config.keep_checkpoints,
        evaluate_every=config.eval.every and iterations(config.eval.every),
    )
