"""From a plan to its results, for a new run, a resumed one and a sweep alike."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxgae.api.plan import Plan, constraints_of, opened
from jaxgae.api.resumption import Past
from jaxgae.api.run_config import describe
from jaxgae.api.trust import remember
from jaxgae.api.warm_starts import imitate, is_imitated
from jaxgae.config import Config
from jaxgae.core import backend
from jaxgae.core.errors import ConfigError, require
from jaxgae.evaluation.evaluator import Evaluator
from jaxgae.learners.algorithm import Algorithm
from jaxgae.learners.collector import PolicyActor
from jaxgae.reports import logs
from jaxgae.storage.folder import RunFolder
from jaxgae.training import machines, resources
from jaxgae.training.interrupts import Interrupts
from jaxgae.training.journal import Journal
from jaxgae.training.judge import Judge
from jaxgae.training.loop import Run, Schedule
from jaxgae.training.results import Callback, Result
from jaxgae.training.runner import CompiledRunner, Runner

_LOG_ROWS = 100
_stopped: list[Callable[[], Any]] = []


@dataclasses.dataclass
class Call:
    """What the runs of one `train`, `resume`, `sweep` or `tune` have in common.

    `results` gathers theirs by number, also of those that are stopped after they have learned.
    """

    callbacks: Sequence[Callback]
    progress: bool | None
    tolerant: bool = False
    interrupts: Interrupts = dataclasses.field(default_factory=Interrupts)
    results: dict[int, Result] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if callable(self.callbacks):
            raise ConfigError("callbacks must be a list: write callbacks=[function]")

    @contextlib.contextmanager
    def recoverable(self, outcome: Callable[[], Any]) -> Iterator[None]:
        """Take the signals. If an exception ends the call, leave its `outcome` to `recover`."""
        try:
            with self.interrupts:
                yield
        except BaseException as error:
            if self.results:
                _stopped[:] = [outcome]
                error.add_note("jaxgae.recover() returns what was trained so far")
            raise


def recover() -> Any:
    """Return the result so far of the last `train`, `resume`, `sweep` or `tune` that was stopped.

    It is as of the last log row. A call that had learned nothing yet does not count.

    >>> import contextlib, jaxgae
    >>> config = jaxgae.Config.load("job_selection", "total_steps=131072", "eval.max_steps=100")
    >>> with contextlib.suppress(ZeroDivisionError):
    ...     jaxgae.train(config, callbacks=[lambda report: 1 / 0])
    >>> jaxgae.recover().steps
    1024
    """
    if not _stopped:
        raise ConfigError("no run of this process was stopped after it had learned something")
    return _stopped[0]()


def launch(
    call: Call, plan: Plan, folders: Mapping[int, RunFolder | None], past: Past | None = None
) -> None:
    """Compile, train and evaluate. Each config has a number and a folder. A `past` has one."""
    config, algorithm, interrupts = plan.configs[0], plan.algorithm, call.interrupts
    journals = [_journal(plan, index, x, past) for index, x in enumerate(folders.values())]
    described = [
        (journal, past.description(own) if past else describe(own, plan.given.objects))
        for journal, own in zip(journals, plan.configs, strict=True)
        if journal.folder
    ]
    imitates = is_imitated(plan.parts.start_from)
    # A signal in the middle of importing a library could abort the process.
    prove = interrupts.held()(journals[0].prove)
    with contextlib.ExitStack() as stack:
        with machines.together():
            for journal, description in () if past else described:
                stack.enter_context(_in_new_folder(journal, description))
            for own in plan.configs if described and not past else ():
                remember(own)
            if imitates:
                prove()
        imitate(algorithm, config, plan.parts, machines.is_writer() and call.progress)
        for index, journal in enumerate(journals):
            journal.starts, journal.imitated = plan.seed_starts(index), imitates
        # What imitation has learned can be saved only once the run has its first state.
        with interrupts.held(imitates):
            seeds = [seed for journal in journals for seed in journal.seeds]
            runner = _runner(config, algorithm, seeds, *(past.hardware if past else ()))
            schedule = _schedule(config, algorithm.steps_per_iteration, journals[0].saved_step)
            restore = past.restore(config, algorithm) if past else None
            judge = _judge(config, algorithm)
            run = Run(runner, schedule, journals, judge, restore, prove, call.tolerant)
            # Nothing is refused from here on, so only now may an old folder change.
            with machines.together():
                for journal, description in described:
                    if past:
                        journal.rewind(description)
                    _open_trackers(stack, journal, description)
        try:
            run.train(call.callbacks, call.progress, interrupts)
        except BaseException:
            if run.steps or imitates:
                call.results |= zip(folders, _results(run, plan), strict=True)
            raise
        call.results |= zip(folders, _results(run, plan), strict=True)


def relaunch(call: Call, past: Past, folder: RunFolder | None, number: int = 0) -> None:
    check_loggers(past.config, folder)
    with opened([past.config], past.parts, past.architecture) as plan:
        launch(call, plan, {number: folder}, past)


def check_loggers(config: Config, folder: RunFolder | None) -> None:
    for name in config.loggers:
        require(logs.PACKAGES[name], name)
        if folder is None:
            raise ConfigError(f"the {name} logger writes into the run folder: pass out=")


def _results(run: Run, plan: Plan) -> list[Result]:
    # The origin has done its work, and would keep every earlier result alive.
    parts = dataclasses.replace(plan.given, start_from=None)
    known: dict[str, Any] = {"_objects": parts.objects, "_parts": parts, "_directory": os.getcwd()}
    return [
        dataclasses.replace(result, _config=config, **known)
        for result, config in zip(run.results(), plan.configs, strict=True)
    ]


def _journal(plan: Plan, index: int, folder: RunFolder | None, past: Past | None) -> Journal:
    config = plan.configs[index]
    seeds = range(config.seed, config.seed + config.num_seeds)
    slots = range(index * len(seeds), (index + 1) * len(seeds))
    folder, history = folder if machines.is_writer() else None, past.history if past else {}
    return Journal(seeds, slots, folder, **history)


def _runner(
    config: Config,
    algorithm: Algorithm,
    seeds: list[int],
    devices: int | None = None,
    cores: int | None = None,
) -> Runner:
    if not algorithm.driver.compiled:
        return Runner(algorithm, seeds)
    profile, cores = backend.profile(), cores or resources.cores()
    # Between machines, an idle one is worse than a wait.
    least_rows = 0 if machines.several() else profile.least_rows
    threads = min(cores, config.max_devices or cores) if profile.threads_seeds else 1
    used = jax.devices()[: devices or config.max_devices]
    return CompiledRunner(algorithm, seeds, used, least_rows, threads)


def _open_trackers(
    stack: contextlib.ExitStack, journal: Journal, description: dict[str, Any]
) -> None:
    assert journal.folder
    opened = (
        logs.open_tracker(name, journal.folder.path, description, journal.rows)
        for name in set(description.get("loggers", ()))
    )
    journal.trackers = [stack.enter_context(contextlib.closing(tracker)) for tracker in opened]


@contextlib.contextmanager
def _in_new_folder(journal: Journal, description: dict[str, Any]) -> Iterator[None]:
    """A run that fails before it has learned leaves nothing.

    After SIGTERM its config stays, as a scheduler will come back to resume it.
    """
    assert journal.folder
    with journal.folder.locked():
        journal.folder.create(description)
        try:
            yield
        except (Exception, KeyboardInterrupt):
            if not (journal.rows or any(journal.folder.checkpoints.iterdir())):
                journal.folder.abandon()
            raise


def _judge(config: Config, algorithm: Algorithm) -> Judge:
    section, evaluator = config.eval, None
    if section.episodes != 0:
        actor = PolicyActor(algorithm.agent, "sample" if config.constraints else "greedy")
        limits = section.episodes, section.max_steps, algorithm.measures, section.warmup_steps
        evaluator = Evaluator(algorithm.driver, actor, *limits)
    return Judge(evaluator, constraints_of(config), algorithm.measures)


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
