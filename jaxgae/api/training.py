"""Training and resuming."""

import contextlib
import os
from collections.abc import Sequence

from jaxgae.api.defaults import most_envs
from jaxgae.api.environments import make_driver
from jaxgae.api.launch import Call, check_loggers, launch, relaunch
from jaxgae.api.parts import Origin, Parts
from jaxgae.api.plan import make_plan, opened
from jaxgae.api.resumption import past_of_folder, past_of_result
from jaxgae.api.warm_starts import imitate
from jaxgae.config import Config, ConfigSource
from jaxgae.core.types import EnvSource
from jaxgae.learners.algorithm import Algorithm
from jaxgae.learners.learner import LearnerFactory
from jaxgae.learners.optimizer import OptimizerFactory
from jaxgae.learners.ppo.loss import Loss
from jaxgae.learners.trajectory import Transform
from jaxgae.models.modules import Module
from jaxgae.reports.progress import show_trends
from jaxgae.storage.folder import RunFolder
from jaxgae.training import machines
from jaxgae.training.results import Callback, Result


def train(
    config: ConfigSource | None = None,
    *,
    env: EnvSource = None,
    network: Module = None,
    model: Module = None,
    optimizer: OptimizerFactory | None = None,
    loss: Loss | None = None,
    transform: Transform | None = None,
    learner: LearnerFactory | None = None,
    start_from: Origin | None = None,
    out: str | os.PathLike[str] | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool | None = None,
) -> Result:
    """Train `num_seeds` policies, then evaluate each: greedily, or under constraints by sampling.

    If Ctrl-C or an error stops it, `recover` returns the result so far.

    Args:
        config: A TOML path, a shipped config's name, a nested dict or a `Config`. It may also name
            any of the parts from `env` to `start_from`; a keyword takes the place of the name.
            Whatever it leaves out is chosen to suit the environment, so with `env` none is needed.
        env: A JAX, gymnax, Gymnasium, vector or PettingZoo environment, or a factory of one.
        network: A Flax module from encoded observations [N, ...] to features [N, F], in place of
            the built-in CNN and MLP.
        model: A Flax module in place of the whole actor-critic, from inputs to a dict of "policy",
            "value", any "memory" and further outputs.
        optimizer: A function from a learning rate to an Optax optimiser, such as `optax.lion`.
        loss: A function from a minibatch to (total, {name: scalar}); see `default_loss`.
        transform: A pure function that rewrites each rollout's `Trajectory` inside the update.
        learner: A subclass of `Learner`, in place of PPO.
        start_from: A policy, its file, a result or a run folder, whose weights take the place
            of random ones. A `rule(observation, action_mask) -> action` is imitated first, and so
            is a recording, or a DataFrame or CSV file of logged observations and actions.
        out: A new or empty folder for the run's files. With None, nothing is written.
        callbacks: Called with a report after every chunk; one that returns True stops the run.
        progress: Whether to show progress. By default, only in a terminal or a notebook.

    >>> import jaxgae
    >>> config = jaxgae.Config.load("job_selection", "total_steps=65536", "eval.max_steps=100")
    >>> jaxgae.train(config).policy().act([0, 1, 2])[0]
    array([1, 0, 0])
    """
    parts = Parts(env, network, model, optimizer, loss, transform, learner, start_from)
    folder = None if out is None else RunFolder(out)
    config = Config.load({} if config is None else config)
    check_loggers(config, folder)
    with machines.together():
        if folder and machines.is_writer():
            folder.check_unused()
    call = Call(callbacks, progress)
    with call.recoverable(lambda: call.results[0]), opened([config], parts) as plan:
        launch(call, plan, {0: folder})
    show_trends(call.results[0].summary, machines.is_writer() and progress)
    return call.results[0]


def resume(
    run_dir: str | os.PathLike[str] | Result,
    *,
    env: EnvSource = None,
    network: Module = None,
    model: Module = None,
    optimizer: OptimizerFactory | None = None,
    loss: Loss | None = None,
    transform: Transform | None = None,
    learner: LearnerFactory | None = None,
    start_from: Origin | None = None,
    total_steps: int | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool | None = None,
    max_devices: int | None = None,
    num_envs: int | None = None,
) -> Result:
    """Continue a run folder or a result, to its end or to a new `total_steps`.

    A folder goes on from its last good checkpoint, and so does a result that has one.
    Parts that the run's config names are imported again, if they are your own. A result knows
    those that `train` had as objects, and a folder needs them again; `start_from` is needed only
    if there is no checkpoint yet.
    `max_devices` and `num_envs` replace the config's; with a new `num_envs`, episodes restart.
    The other arguments are as in `train`.

    >>> import jaxgae
    >>> config = jaxgae.Config.load("job_selection", "total_steps=65536", "eval.max_steps=100")
    >>> stopped = jaxgae.train(config, callbacks=[lambda report: True])
    >>> stopped.steps, jaxgae.resume(stopped).steps
    (512, 65536)
    """
    parts = Parts(env, network, model, optimizer, loss, transform, learner, start_from)
    changes = {"total_steps": total_steps, "max_devices": max_devices, "env.num_envs": num_envs}
    changes = {key: value for key, value in changes.items() if value is not None}
    call = Call(callbacks, progress)
    with call.recoverable(lambda: call.results[0]), contextlib.ExitStack() as stack:
        source = run_dir
        if isinstance(source, Result):
            parts, source = parts.beside(source._parts or Parts()), source.run_dir or source
        if isinstance(source, Result):
            folder, past = None, past_of_result(source, parts, changes)
        else:
            folder = RunFolder(source)
            past = stack.enter_context(past_of_folder(folder, parts, changes))
        relaunch(call, past, folder)
    show_trends(call.results[0].summary, machines.is_writer() and progress)
    return call.results[0]


def make_algorithm(
    config: ConfigSource | None = None,
    *,
    env: EnvSource = None,
    network: Module = None,
    model: Module = None,
    optimizer: OptimizerFactory | None = None,
    loss: Loss | None = None,
    transform: Transform | None = None,
    learner: LearnerFactory | None = None,
    start_from: Origin | None = None,
) -> Algorithm:
    """Return the pure core: `init(key) -> state`, `step(state) -> (state, metrics)` and `policy`.

    The arguments are as in `train`.

    >>> import jax, jaxgae
    >>> algorithm = jaxgae.make_algorithm("job_selection")
    >>> state, metrics = jax.jit(algorithm.step)(algorithm.init(jax.random.key(0)))
    >>> algorithm.policy(state).probabilities(0).shape
    (2,)
    """
    parts = Parts(env, network, model, optimizer, loss, transform, learner, start_from)
    config = Config.load({} if config is None else config)
    driver = make_driver(config.env, env, most_envs=most_envs(config))
    plan = make_plan([config], parts, driver)
    if not plan.parts.are_built_in:
        plan.algorithm.rehearse()
    imitate(plan.algorithm, plan.configs[0], plan.parts, None)
    return plan.algorithm
