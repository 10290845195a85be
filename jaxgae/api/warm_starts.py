"""Starting a run from a policy's or another run's weights, or by imitating a rule or a log."""

import dataclasses
import os
import warnings
from collections.abc import Callable

import jax
import numpy as np

from jaxgae.api.limits import check_actions
from jaxgae.api.logged_decisions import is_log, read_log
from jaxgae.api.parts import Parts
from jaxgae.config import Config
from jaxgae.core import spaces
from jaxgae.core.backend import compiler_options
from jaxgae.core.errors import ConfigError
from jaxgae.core.keys import key_shape
from jaxgae.core.programs import Program
from jaxgae.core.records import misfit
from jaxgae.core.spec import Spec
from jaxgae.learners.algorithm import Algorithm
from jaxgae.learners.faults import raise_fault
from jaxgae.learners.optimizer import Optimizer
from jaxgae.learners.ppo.imitation import Cloning, Imitation
from jaxgae.models.agent import Agent, Weights
from jaxgae.models.kinds import check_same_kinds, kinds_of
from jaxgae.policies.policy import Policy, read_policy
from jaxgae.policies.rules import rule_for
from jaxgae.policies.serialization import ForeignFile
from jaxgae.reports.progress import wait_display
from jaxgae.storage import checkpoints
from jaxgae.storage.folder import RunFolder
from jaxgae.training.results import Report

_STEPS, _LEAST_ROLLOUTS = 2**16, 16
_LEARNING_RATE, _LEAST_GRADIENT_STEPS = 5e-3, 2048
_POOR_AGREEMENT = 0.8
# With one of these changed, the same parameters would be another policy.
_SAME_FOR_ANY_MODEL = (
    *("previous", "squash", "normalize_observations", "compress"),
    *("own_clocks", "critic", "critic_only", "counts", "sets", "choose_from"),
)
_SAME_FOR_OURS = ("hidden", "activation", "shared", "memory", "set_hidden")


def is_imitated(origin: object) -> bool:
    return callable(origin) or is_log(origin)


def starting_policies(parts: Parts) -> list[Policy]:
    """Return the policies that the seeds take in turn: a run gives one for each good seed."""
    origin = parts.start_from
    if origin is None or is_imitated(origin):  # That needs the algorithm to be built.
        return []
    if isinstance(origin, Policy):
        return [origin]
    if isinstance(origin, Report):
        return list(map(origin.policy, _good_seeds(origin._failures)))
    if not isinstance(origin, str | os.PathLike):
        raise ConfigError(
            "start_from must be a policy, its file, a result, a run folder, a rule, a recording, a "
            f"DataFrame or a CSV file, not a {type(origin).__name__}"
        )
    try:
        if not (folder := RunFolder(origin)).path.exists():
            raise ConfigError(f"{folder.path} does not exist")
        if folder.path.is_file():
            return [read_policy(folder.path, parts.network, parts.model)]
        checkpoint = checkpoints.last_good(folder)
        good = _good_seeds(checkpoint.failures)
        return [checkpoint.policy(index, parts.network, parts.model) for index in good]
    except ForeignFile:
        raise ConfigError(
            f"start_from: {origin} is no saved policy, and its name does not end in .csv. If it "
            "holds logged decisions, save it as CSV, or read it with pandas and pass the DataFrame"
        ) from None
    except ConfigError as error:
        raise ConfigError(f"start_from: {error}") from None


def weights_for(agent: Agent, spec: Spec, policy: Policy) -> Weights:
    """Return a policy's weights, if they mean the same to this agent."""
    theirs = policy._agent.fitted_to(agent.observation_space)
    check_same_kinds(kinds_of(theirs), agent, "start_from")
    pairs = {
        "observation space": (theirs.observation_space, agent.observation_space),
        "action space": (theirs.actions.space, agent.actions.space),
    }
    for name, (old, new) in pairs.items():
        if not spaces.interchangeable(old, new):
            raise ConfigError(f"start_from has the {name} {old}, but the environment has {new}")
    check_actions(theirs.actions.space, theirs.architecture, spec, "start_from")
    if theirs.encoder.layouts != agent.encoder.layouts:
        raise ConfigError(f"start_from was trained with network.images as {theirs.encoder.layouts}")
    for name in _SAME_FOR_ANY_MODEL + _SAME_FOR_OURS * (not agent.has_own_model):
        old, new = getattr(theirs.architecture, name), getattr(agent.architecture, name)
        if old != new:
            raise ConfigError(f"start_from was trained with {name} = {old}, but this run has {new}")
    if fault := misfit(policy._weights, jax.eval_shape(agent.init, key_shape())):
        raise ConfigError(
            f"start_from needs the [network], network= and model= that it was trained with: {fault}"
        )
    return policy._weights


def imitate(algorithm: Algorithm, config: Config, parts: Parts, progress: bool | None) -> None:
    """If `start_from` is a rule or a log, give every seed the weights of its imitation."""
    if not is_imitated(parts.start_from):
        return
    teacher = "the rule" if callable(parts.start_from) else "the log"
    each = algorithm.steps_per_iteration
    rollouts = -(-(config.learner.imitation_steps or max(_STEPS, _LEAST_ROLLOUTS * each)) // each)
    pupil = _pupil(algorithm, parts, rollouts)
    init: Callable = pupil.init
    if pupil.driver.compiled:
        init = Program(init, pupil.init_identity, compiler_options=compiler_options(0))
    state = init(jax.random.key(0), pupil.starts[0])
    with wait_display(f"imitating {teacher}", progress) as show:
        for done in range(rollouts):
            state, metrics = pupil.step(state)
            steps = done * algorithm.settings.rollout_steps
            raise_fault(np.asarray(metrics["fault"]), steps, f"while imitating {teacher}")
            show((done + 1) / rollouts)
    if (agreement := float(metrics["agreement"])) < _POOR_AGREEMENT:
        doubt = "unless those rest on chance or on what is not observed, " * (teacher == "the log")
        warnings.warn(
            f"after imitation the policy agrees with {teacher} on only {agreement:.0%} of its "
            f"decisions: {doubt}raise learner.imitation_steps, or widen network.hidden",
            stacklevel=4,
        )
    algorithm.starts = [algorithm.starts[0].replace(weights=jax.device_get(state.weights))]


def _pupil(algorithm: Algorithm, parts: Parts, rollouts: int) -> Algorithm:
    """Imitation is supervised, so it takes many more and larger steps than PPO may."""
    settings = algorithm.settings
    epochs = -(-_LEAST_GRADIENT_STEPS // (rollouts * settings.minibatches))
    settings = dataclasses.replace(
        settings,
        epochs=max(epochs, 4),
        learning_rate_schedule="linear",
        restarts=False,
        common_noise=False,
    )
    setup = dataclasses.replace(
        algorithm.learner.setup, settings=settings, optimizer=Optimizer(), measures={}, warm=False
    )
    start = algorithm.starts[0]
    hyper = start.hyperparameters.replace(
        learning_rate=np.float32(_LEARNING_RATE),
        iterations=np.float32(rollouts),
        target_kl=None,
        value_clip=None,
    )
    driver, origin = algorithm.driver, parts.start_from
    learner = (
        Imitation(setup, driver, rule_for(origin, driver.spec), parts.transform)
        if callable(origin)
        else Cloning(setup, driver, read_log(origin, driver.spec, setup.agent), parts.transform)
    )
    return Algorithm(driver, learner, [start.replace(hyperparameters=hyper)], in_python=True)


def _good_seeds(failures: list[str | None]) -> list[int]:
    return [index for index, failure in enumerate(failures) if not failure] or [0]
