"""Collecting and learning, joined into one pure step for any learner."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxgae.adapters.simulators.driver import SimulatorDriver
from jaxgae.core import backend, collectives
from jaxgae.core.types import EnvParameters, Key, Metrics, PerEnv, Statistics
from jaxgae.envs.driver import Driver
from jaxgae.envs.jax_driver import KeyBits
from jaxgae.learners.collector import collector_for
from jaxgae.learners.faults import first_fault, first_stray
from jaxgae.learners.learner import Learner
from jaxgae.learners.measures import figure_metrics, initial_figures
from jaxgae.learners.metrics import episode_metrics, initial_totals
from jaxgae.learners.state import Start, State
from jaxgae.learners.transition import Rollout
from jaxgae.models.agent import Agent, Weights
from jaxgae.policies.policy import Policy


class Algorithm:
    """`init(key) -> state` and `step(state) -> (state, metrics)`: pure, to jit, scan or vmap.

    A run's seeds take `starts` in turn, and `init` takes the first unless it is given one.
    `vmappable` is False where a user's function may call the host in ways that vmap refuses.
    """

    def __init__(
        self,
        driver: Driver,
        learner: Learner,
        starts: Sequence[Start],
        vmappable: bool,
        as_policy: Callable[[Agent, Weights], Policy] = Policy,
    ) -> None:
        self.driver, self.learner, self.starts, self.vmappable = driver, learner, starts, vmappable
        self.agent, self.settings = learner.setup.agent, learner.setup.settings
        self.measures, self._as_policy = learner.setup.measures, as_policy
        # With simulators `step` runs in Python, around this one compiled piece.
        options = None if driver.compiled else backend.compiler_options(1)
        self._compiled_learn = jax.jit(self._learn, compiler_options=options)

    @property
    def steps_per_iteration(self) -> int:
        """The number of environment steps that one `step` takes."""
        return self.settings.rollout_steps * self.driver.num_envs

    @property
    def rows_per_iteration(self) -> int:
        """The same, counting each member of a team."""
        return self.steps_per_iteration * (self.driver.spec.members or 1)

    def init(self, key: Key, start: Start | None = None) -> State:
        """Return the state before any learning."""
        start = self.starts[0] if start is None else start
        weights_key, env_key, key = jax.random.split(key, 3)
        weights = jax.tree.map(jnp.asarray, start.weights) or jax.jit(self.agent.init)(weights_key)
        if self.settings.warmup_steps:
            warmup_key, key = jax.random.split(key)
            weights = self._warmed_up(weights, start.env_parameters, warmup_key)
        position = self.learner.setup.collector.start(start.env_parameters, env_key)
        if not (start.weights or self.settings.warmup_steps):
            seen = position.context.observation, position.context.observed
            weights = weights.replace(
                statistics=self.agent.encoder.provisional(weights.statistics, *seen)
            )
        hyper = jax.tree.map(jnp.float32, start.hyperparameters)
        state = State(
            params=weights.params,
            optimizer=self.learner.setup.optimizer.init(weights.params, hyper),
            units=weights.units,
            shared=None,
            per_environment=None,
            hyperparameters=hyper,
            env_parameters=jax.tree.map(jnp.asarray, start.env_parameters),
            statistics=weights.statistics,
            position=position,
            episode_totals=self._no_totals(),
            iteration=jnp.int32(0),
            key=key,
        )
        return self.learner.init(state)

    def step(self, state: State) -> tuple[State, Metrics]:
        """Collect one rollout and learn from it."""
        collect_key, learn_key, key = _three_keys(state.key)
        position, rollout = self.learner.collect(state.replace(key=collect_key))
        state = state.replace(position=position, key=key)
        state, metrics, due = self._compiled_learn(state, rollout, learn_key)
        if not self.settings.restarts:
            return state, metrics
        if isinstance(self.driver, SimulatorDriver):
            due = self.driver.sharing.as_on_first(due)
            return self.restart_episodes(state) if due else state, metrics
        env_key, key = jax.random.split(state.key)
        # Under vmap both branches get every argument, which JAX would take for a key's reuse.
        state, bits = state.replace(key=key), KeyBits.of(env_key)
        fresh = jax.lax.cond(
            due,
            lambda: self._restarted(state, bits.keys()).of_environments,
            lambda: state.of_environments,
        )
        return state.replace(**fresh), metrics

    def policy(self, state: State) -> Policy:
        """Return the policy of one state, as `train` and `load_policy` give it."""
        if state.iteration.ndim:
            raise ValueError(
                f"this is a batch of states of shape {state.iteration.shape}: "
                "pick one with jax.tree.map(lambda x: x[i], states)"
            )
        return self._as_policy(self.agent, state.weights)

    def restart_episodes(self, state: State) -> State:
        """Reset every environment, and keep all that has been learned."""
        env_key, key = jax.random.split(state.key)
        return self._restarted(state.replace(key=key), env_key)

    def _restarted(self, state: State, key: Key) -> State:
        position = self.learner.setup.collector.start(state.env_parameters, key)
        fresh = position, self._no_totals()
        if collectives.devices() > 1:
            own = collectives.numbering(len(state.position.context.first))
            fresh = jax.tree.map(lambda x: x[own], fresh)
        state = state.replace(position=fresh[0], episode_totals=fresh[1])
        return state.replace(per_environment=self.learner.init(state).per_environment)

    def _learn(self, state: State, rollout: Rollout, key: Key) -> tuple[State, Metrics, jax.Array]:
        hyper = state.hyperparameters.scheduled(self.settings, state.iteration)
        learned, metrics = self.learner.learn(
            state.replace(hyperparameters=hyper, key=key), rollout
        )
        totals, progress = episode_metrics(state.episode_totals, rollout)
        carried, figures = figure_metrics(self.measures, state.episode_totals, rollout)
        state = learned.replace(
            # Only now may the statistics move: the update had to see what the rollout saw.
            statistics=self._observed(state.statistics, rollout),
            hyperparameters=state.hyperparameters,
            episode_totals=totals | carried,
            iteration=state.iteration + 1,
            key=state.key,
        )
        fault = first_fault(self.agent, rollout, self.settings.objective != "average")
        metrics = {
            **progress,
            **figures,
            **metrics,
            "parameter_norm": jnp.linalg.norm(ravel_pytree(state.params)[0]),
            "learning_rate": hyper.learning_rate,
            "stray_part": first_stray(self.agent.observation_space, rollout),
            "fault": jnp.where(fault[0] >= 0, fault, metrics.get("fault", fault)),
        }
        return state, metrics, is_restart_due(rollout, totals["episode_steps"], state.iteration)

    def _no_totals(self) -> Metrics:
        count = self.driver.num_envs
        return initial_totals(count) | initial_figures(self.measures, count)

    def _warmed_up(self, weights: Weights, parameters: EnvParameters, key: Key) -> Weights:
        """Start the observation statistics from random actions, which never feed an update."""
        start_key, key = jax.random.split(key)
        collector = collector_for(self.driver, self.agent, self.settings.warmup_steps, "random")
        _, rollout = collector(weights, parameters, collector.start(parameters, start_key), key)
        return weights.replace(statistics=self._observed(weights.statistics, rollout))

    def _observed(self, statistics: Statistics, rollout: Rollout) -> Statistics:
        seen = rollout.context.observation, rollout.context.observed
        return self.agent.encoder.updated(statistics, *seen)


@jax.jit
def _three_keys(key: Key) -> tuple[Key, ...]:
    """Compiled for simulators: unpacking keys in Python takes as long as several steps."""
    return tuple(jax.random.split(key, 3))


# An episode is too old at a share of all steps so far, and at least a number of them. So restarts
# grow rare, and long episodes are played to their end for most of a run.
_WHILE_WORSENING, _IN_ANY_CASE = (0.1, 256), (0.2, 1024)
_STANDARD_ERRORS = 3


def is_restart_due(rollout: Rollout, ages: PerEnv, iterations: jax.Array) -> jax.Array:
    """`ages` are the steps of each episode, and `iterations` the rollouts, with this one."""
    steps, oldest = (
        iterations.astype(jnp.float32) * len(rollout.done),
        -collectives.least(-ages.max()),
    )
    soon, late = (
        oldest >= jnp.maximum(share * steps, least)
        for share, least in (_WHILE_WORSENING, _IN_ANY_CASE)
    )
    # A trap, such as a machine that stays broken, is bad without getting worse.
    return late | (soon & _is_worsening(rollout))


def _is_worsening(rollout: Rollout) -> jax.Array:
    """Whether the second half earned clearly less than its share of time would suggest."""
    rewards, durations = rollout.total_reward, rollout.timestep.duration
    earned, elapsed = collectives.total((rewards.sum(), durations.sum()))
    surplus = rewards - jnp.where(elapsed > 0, earned / elapsed, 0) * durations
    half = len(surplus) // 2
    fall, variance = collectives.total(
        (surplus[:half].sum() - surplus[half:].sum(), (surplus**2).sum())
    )
    return fall > _STANDARD_ERRORS * jnp.sqrt(variance)
