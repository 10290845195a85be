"""From configs that share a compiled program to their results."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax

from jaxgae.api.stored import describe
from jaxgae.build.algorithms import build_algorithm, hyperparameters_of
from jaxgae.build.environments import make_envs
from jaxgae.build.sizes import check_memory
from jaxgae.config import Config, load_config
from jaxgae.envs.host.batch import HostEnvs
from jaxgae.errors import ConfigError, require
from jaxgae.learn.algorithm import Algorithm
from jaxgae.learn.trajectory import Transform
from jaxgae.run import hosts, trackers
from jaxgae.run.evaluation import Evaluator
from jaxgae.run.folder import RunFolder
from jaxgae.run.host_runner import HostRunner
from jaxgae.run.journal import Journal
from jaxgae.run.loop import Run
from jaxgae.run.results import Callback, Result
from jaxgae.run.runner import Runner
from jaxgae.run.schedule import Schedule

_LOG_ROWS = 100
_LONGEST_CHUNK_STEPS = 2**18
# With less of each minibatch, CPU devices lose more by waiting for each other than they gain.
LEAST_CPU_ROWS = 256


@dataclasses.dataclass(frozen=True)
class Launch:
    """What a caller gives besides configs and folders."""

    env: Any
    network: nn.Module | None
    transform: Transform | None
    callbacks: Sequence[Callback] = ()
    progress: bool | None = None

    def fresh(
        self, configs: Sequence[Config], folders: Sequence[RunFolder | None], tolerant: bool = False
    ) -> list[Result]:
        """Train from the start. The configs may differ only in their seed and scalars."""
        for config in configs:
            check_loggers(config, folders[0])
        folders = [folder if hosts.is_writer() else None for folder in folders]
        with hosts.together():
            for taken in filter(None, folders):
                taken.check_unused()
        with self.algorithm(configs[0], len(configs)) as algorithm, contextlib.ExitStack() as stack:
            configs = [fitted(config, algorithm.envs.num_envs) for config in configs]
            journals = list(map(new_journal, configs, folders, range(len(configs))))
            with hosts.together():
                for config, journal in zip(configs, journals, strict=True):
                    if folder := journal.folder:
                        own = self.env is not None, self.transform is not None
                        stack.enter_context(folder.locked())
                        folder.create(description := describe(config, *own))
                        stack.enter_context(_abandoned_if_empty(journal, folder))
                        stack.enter_context(tracking(journal, description))
            return self.run(configs[0], algorithm, journals, tolerant=tolerant)

    @contextlib.contextmanager
    def algorithm(self, config: Config, copies: int = 1) -> Iterator[Algorithm]:
        check_memory(config, copies)
        with contextlib.closing(make_envs(config.env, self.env)) as envs:
            if envs.on_host and hosts.several():
                raise ConfigError("several hosts can share only a JAX environment")
            config = fitted(config, envs.num_envs)
            algorithm = build_algorithm(config, envs, self.network, self.transform)
            check_memory(config, copies, algorithm.agent)
            yield algorithm

    def run(
        self,
        config: Config,
        algorithm: Algorithm,
        journals: Sequence[Journal],
        restore: Callable | None = None,
        begin: Callable[[], None] | None = None,
        tolerant: bool = False,
    ) -> list[Result]:
        """`begin` is called once the states are ready, when nothing can be refused any more."""
        schedule = _schedule(config, algorithm.steps_per_iteration)
        seeds = [seed for journal in journals for seed in journal.seeds]
        runner: Runner | HostRunner
        if isinstance(algorithm.envs, HostEnvs):
            runner = HostRunner(algorithm, seeds, algorithm.envs)
        else:
            on_one_cpu = jax.default_backend() == "cpu" and not hosts.several()
            devices, least = jax.devices()[: config.max_devices], LEAST_CPU_ROWS * on_one_cpu
            runner = Runner(algorithm, seeds, schedule.log_every, devices, least)
        run = Run(runner, schedule, journals, restore, tolerant)
        if begin:
            with hosts.together():
                begin()
        run.train(self.callbacks, self.progress)
        limits = config.eval.episodes, config.eval.max_steps
        return run.finish(Evaluator(algorithm.envs, algorithm.agent, *limits))


def fitted(config: Config, num_envs: int) -> Config:
    """A ready-made vector environment brings its own size."""
    return load_config(config, [f"env.num_envs={num_envs}"])


def new_journal(
    config: Config, folder: RunFolder | None, index: int = 0, **earlier: Any
) -> Journal:
    count = config.num_seeds
    seeds = range(config.seed, config.seed + count)
    slots = range(index * count, (index + 1) * count)
    return Journal(seeds, slots, hyperparameters_of(config), folder, **earlier)


def check_loggers(config: Config, folder: RunFolder | None) -> None:
    for name in config.loggers:
        require(trackers.PACKAGES[name], name)
        if folder is None:
            raise ConfigError(f"the {name} logger writes into the run folder: pass out=")


@contextlib.contextmanager
def tracking(journal: Journal, description: dict[str, Any]) -> Iterator[None]:
    assert journal.folder
    with contextlib.ExitStack() as stack:
        journal.trackers = [
            stack.enter_context(
                contextlib.closing(
                    trackers.open_tracker(name, journal.folder.path, description, journal.rows)
                )
            )
            for name in set(description.get("loggers", ()))
        ]
        yield


@contextlib.contextmanager
def _abandoned_if_empty(journal: Journal, folder: RunFolder) -> Iterator[None]:
    """After SIGTERM the config stays, as a scheduler will come back to resume it."""
    try:
        yield
    except (Exception, KeyboardInterrupt):
        if not (journal.rows or journal.saved_step):
            folder.abandon()
        raise


def _schedule(config: Config, steps_per_iteration: int) -> Schedule:
    def iterations(steps: int) -> int:
        return max(steps // steps_per_iteration, 1)

    log_every = config.log_every or min(config.total_steps // _LOG_ROWS, _LONGEST_CHUNK_STEPS)
    return Schedule(
        total=config.iterations,
        log_every=min(iterations(log_every), config.iterations),
        checkpoint_every=config.checkpoint_every and iterations(config.checkpoint_every),
        keep_checkpoints=config.keep_checkpoints,
    )
