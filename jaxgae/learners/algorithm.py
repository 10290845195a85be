"""Collecting and learning, joined into one pure step for any learner."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxgae.core import backend, collectives
from jaxgae.core.keys import KeyBits, key_shape
from jaxgae.core.programs import Program, identity_of
from jaxgae.core.records import is_traced
from jaxgae.core.types import EnvParameters, Flags, Key, Metrics, PyTree, Statistics
from jaxgae.envs.driver import Driver
from jaxgae.learners.collector import Collector, PolicyActor, Position
from jaxgae.learners.faults import first_fault, first_stray
from jaxgae.learners.learner import Learner
from jaxgae.learners.metrics import episode_metrics, figure_metrics, initial_figures, initial_totals
from jaxgae.learners.restarts import is_restart_due
from jaxgae.learners.state import Start, State
from jaxgae.learners.transition import Rollout
from jaxgae.models.agent import Context, Weights
from jaxgae.policies.policy import Policy


class Algorithm:
    """`init(key) -> state` and `step(state) -> (state, metrics)`: pure, to jit, scan or vmap.

    A run's seeds take `starts` in turn, and `init` takes the first unless it is given one.
    A learner that collects `in_python` has a step that cannot be traced, whatever the driver.
    """

    def __init__(
        self, driver: Driver, learner: Learner, starts: Sequence[Start], in_python: bool = False
    ) -> None:
        self.driver, self.learner, self.starts = driver, learner, starts
        setup = learner.setup
        self.agent, self.settings, self.measures = setup.agent, setup.settings, setup.measures
        self._collector, self.identity = (
            setup.collector,
            identity_of(learner.identity, setup.collector.identity),
        )
        # A warm start differs only in its first state, and so shares the program that trains.
        self.init_identity = identity_of(self.identity, setup.warm)
        # Where Python takes the steps, these are the compiled pieces around them.
        is_stepped = not driver.compiled
        quick, careful = (
            {"compiler_options": backend.compiler_options(effort)} if is_outermost else {}
            for effort, is_outermost in enumerate([is_stepped, is_stepped or in_python])
        )
        self._weights_program = Program(self.agent.init, self.agent.identity, **quick)
        self._first_program = Program(self._first_state, self.init_identity, **quick)
        self._learn_program = Program(self._learn, self.identity, **careful)

    def __repr__(self) -> str:
        settings, spec = self.settings, self.driver.spec
        team = f", for a team of {spec.members}" if spec.members else ""
        return (
            f"Algorithm({self.learner}, {settings.objective} objective{team}: a step takes "
            f"{settings.rollout_steps} steps of {settings.num_envs} environments, from "
            f"{spec.observation_space} to {spec.action_space})"
        )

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
        weights_key, env_key, _, key = _keys(key)
        weights = start.weights or self._weights_program(weights_key)
        if self.settings.warmup_steps:
            warmup_key, key = jax.random.split(key)
            weights = self._warmed_up(weights, start.env_parameters, warmup_key)
        position = self._collector.start(start.env_parameters, env_key)
        first_state = self._first_state if is_traced(key) else self._first_program
        return first_state(start, weights, position, key)

    def step(self, state: State) -> tuple[State, Metrics]:
        """Collect one rollout and learn from it."""
        collect_key, learn_key, restart_bits, key = _keys(state.key)
        position, rollout = self.learner.collect(state.replace(key=collect_key))
        learn = self._learn if is_traced(key) else self._learn_program
        state, metrics, is_due = learn(
            state.replace(position=position, key=key), rollout, learn_key
        )
        if is_due is None:
            return state, metrics
        fresh = self.driver.cond(
            is_due,
            lambda: self._restarted(state, restart_bits.keys()).of_environments,
            lambda: state.of_environments,
        )
        return state.replace(**fresh), metrics

    def rehearse(self) -> None:
        """Trace an iteration on blank steps, so that a part that does not fit is named now."""

        def iteration(start: Start, key: Key) -> PyTree:
            example = self._collector.example()
            weights_key, learn_key, key = jax.random.split(key, 3)
            position = Position(env=None, context=example.context)
            state = self._first_state(start, self.agent.init(weights_key), position, key)
            policy = self.agent.outputs(state.weights, example.context, with_critic=False).policy
            steps = self.settings.rollout_steps
            rollout = jax.tree.map(lambda x: jnp.broadcast_to(x, (steps, *x.shape)), example)
            return self.learner.explore(state, policy), self._learn(state, rollout, learn_key)

        jax.eval_shape(iteration, self.starts[0], key_shape())

    def policy(self, state: State) -> Policy:
        """Return the policy of one state, as `train` and `load_policy` give it."""
        if state.iteration.ndim:
            raise ValueError(
                f"this is a batch of states of shape {state.iteration.shape}: "
                "pick one with jax.tree.map(lambda x: x[i], states)"
            )
        return Policy(self.agent, state.weights, self.learner.discounting(state))

    def restart_episodes(self, state: State) -> State:
        """Reset every environment, and keep all that has been learned."""
        env_key, key = jax.random.split(state.key)
        return self._restarted(state.replace(key=key), env_key)

    def _first_state(self, start: Start, weights: Weights, position: Position, key: Key) -> State:
        start, weights = jax.tree.map(jnp.asarray, (start, weights))
        if not (start.weights or self.settings.warmup_steps):
            seen = position.context.observation, position.context.observed
            statistics = self.agent.encoder.provisional(weights.statistics, *seen)
            weights = weights.replace(statistics=statistics)
        state = State(
            params=weights.params,
            optimizer=self.learner.setup.optimizer.init(weights.params, start.hyperparameters),
            units=weights.units,
            shared=None,
            per_environment=None,
            hyperparameters=start.hyperparameters,
            env_parameters=start.env_parameters,
            statistics=weights.statistics,
            position=position,
            episode_totals=self._no_totals(),
            iteration=jnp.int32(0),
            key=key,
        )
        return self.learner.init(state)

    def _restarted(self, state: State, key: Key) -> State:
        position = self._collector.start(state.env_parameters, key)
        fresh = self.learner.init(
            state.replace(position=position, episode_totals=self._no_totals())
        )
        fields = fresh.of_environments
        if collectives.devices() > 1:
            rows = collectives.numbering(len(state.position.context.first))
            fields = jax.tree.map(lambda x: x[rows], fields)
        return state.replace(**fields)

    def _learn(self, state: State, rollout: Rollout, key: Key) -> tuple[State, Metrics, Flags]:
        """The third result says whether the episodes are to restart."""
        hyper = state.hyperparameters.scheduled(self.settings, state.iteration)
        learned, metrics = self.learner.learn(
            state.replace(hyperparameters=hyper, key=key), rollout
        )
        totals, progress = episode_metrics(state.episode_totals, rollout)
        carried, figures = figure_metrics(self.measures, state.episode_totals, rollout)
        state = learned.replace(
            # Only now may the statistics move: the update had to see what the rollout saw.
            statistics=self._observed(state.statistics, self.learner.measured(rollout)),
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
        if not self.settings.restarts:
            return state, metrics, None
        return state, metrics, is_restart_due(rollout, state, self.settings.restarts)

    def _no_totals(self) -> Metrics:
        count = self.driver.num_envs
        return initial_totals(count) | initial_figures(self.measures, count)

    def _warmed_up(self, weights: Weights, parameters: EnvParameters, key: Key) -> Weights:
        """Start the observation statistics from random actions, which never feed an update."""
        start_key, key = jax.random.split(key)
        actor = PolicyActor(self.agent, "random")
        collector = Collector(self.driver, actor, self.settings.warmup_steps)
        _, rollout = collector(weights, parameters, collector.start(parameters, start_key), key)
        return weights.replace(statistics=self._observed(weights.statistics, rollout.context))

    def _observed(self, statistics: Statistics, contexts: Context) -> Statistics:
        return self.agent.encoder.updated(statistics, contexts.observation, contexts.observed)


@jax.jit
def _keys(key: Key) -> tuple[Key, Key, KeyBits, Key]:
    """One split, as each takes long to compile, and jitted, as unpacking keys in Python is slow.

    The third is for a branch. Under vmap both get it, which JAX would take for a key's reuse.
    """
    first, second, third, fourth = jax.random.split(key, 4)
    return first, second, KeyBits.of(third), fourth
