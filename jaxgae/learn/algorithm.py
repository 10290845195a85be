"""PPO, A2C, MAPPO and POCA: rollout, time-aware advantages, update."""

import jax
import jax.numpy as jnp
import optax

from jaxgae.envs.batched import Environments
from jaxgae.learn import metrics as report
from jaxgae.learn.advantages import Advantages, RewardState
from jaxgae.learn.compiling import effort
from jaxgae.learn.faults import first_fault
from jaxgae.learn.metrics import Metrics
from jaxgae.learn.rollout import Rollout, RolloutState, Rows
from jaxgae.learn.settings import Hyperparameters, Settings
from jaxgae.learn.trajectory import Transform
from jaxgae.learn.update import initial_optimizer_state, make_batch, update
from jaxgae.learn.values import critic_values
from jaxgae.networks.agent import Agent, Weights
from jaxgae.networks.observations import update_statistics
from jaxgae.records import Record


class TrainState(Record):
    """Everything that the next iteration depends on."""

    weights: Weights
    optimizer: optax.OptState
    hyperparameters: Hyperparameters
    rollout: RolloutState
    rewards: RewardState
    episodes: Metrics
    iteration: jax.Array
    key: jax.Array


class Algorithm:
    """`init(key) -> state` and `step(state) -> (state, metrics)`: pure, to jit, scan or vmap."""

    def __init__(
        self,
        envs: Environments,
        agent: Agent,
        settings: Settings,
        hyperparameters: Hyperparameters,
        transform: Transform | None = None,
    ) -> None:
        self.envs, self.agent, self.settings = envs, agent, settings
        self.hyperparameters, self.transform = hyperparameters, transform
        self._rollout = Rollout(envs, agent, settings.rollout_steps, "sample")
        self._advantages = Advantages(settings, envs.reward_at, transform)
        # With host environments `step` runs in Python, around this one compiled piece.
        options = effort(1) if envs.on_host else None
        self._compiled_learn = jax.jit(self._learn, compiler_options=options)

    @property
    def steps_per_iteration(self) -> int:
        """The number of environment steps that one `step` takes."""
        return self.settings.rollout_steps * self.envs.num_envs

    @property
    def rows_per_iteration(self) -> int:
        """The same, counting each member of a team."""
        return self.steps_per_iteration * (self.agent.architecture.members or 1)

    def init(self, key: jax.Array) -> TrainState:
        """Return the state before any learning."""
        weights_key, env_key, key = jax.random.split(key, 3)
        weights = jax.jit(self.agent.init)(weights_key)
        if self.settings.warmup_steps:
            warmup_key, key = jax.random.split(key)
            weights = self._warmed_up(weights, warmup_key)
        hyper = jax.tree.map(jnp.float32, self.hyperparameters)
        architecture = self.agent.architecture
        valued_members = architecture.member_shape if architecture.critic == "own" else ()
        return TrainState(
            weights=weights,
            optimizer=initial_optimizer_state(weights.params, hyper),
            hyperparameters=hyper,
            rollout=self._rollout.start(env_key),
            rewards=self._advantages.init((self.envs.num_envs, *valued_members)),
            episodes=report.initial_totals(self.envs.num_envs),
            iteration=jnp.int32(0),
            key=key,
        )

    def step(self, state: TrainState) -> tuple[TrainState, Metrics]:
        """Collect one rollout and learn from it."""
        rollout_key, update_key, key = _three_keys(state.key)
        rollout, rows = self._rollout(state.weights, state.rollout, rollout_key)
        return self._compiled_learn(state.replace(rollout=rollout, key=key), rows, update_key)

    def restart_episodes(self, state: TrainState) -> TrainState:
        """Reset every environment, and keep all that has been learned."""
        env_key, key = jax.random.split(state.key)
        returns = state.rewards.returns
        returns = returns.replace(running=jnp.zeros_like(returns.running))
        return state.replace(
            rollout=self._rollout.start(env_key),
            rewards=state.rewards.replace(returns=returns),
            episodes=report.initial_totals(self.envs.num_envs),
            key=key,
        )

    def _learn(self, state: TrainState, rows: Rows, key: jax.Array) -> tuple[TrainState, Metrics]:
        agent, settings, weights = self.agent, self.settings, state.weights
        hyper = state.hyperparameters.scheduled(settings, state.iteration)

        # A terminal value is never used, unless a transform says that the episode goes on.
        wanted = rows.done if self.transform else rows.done & ~rows.timestep.terminated
        values = critic_values(agent, weights, rows, state.rollout.context, wanted)
        rewards, targets = self._advantages(state.rewards, hyper, rows, agent.actions, *values)

        batch = make_batch(rows, targets, settings)
        params, optimizer, losses = update(
            agent, settings, hyper, weights, state.optimizer, batch, key
        )
        # Only now may the statistics move: the update had to see what the rollout saw.
        weights = self._observed(weights.replace(params=params), rows)

        episodes, progress = report.episode_metrics(state.episodes, rows)
        state = state.replace(
            weights=weights,
            optimizer=optimizer,
            rewards=rewards,
            episodes=episodes,
            iteration=state.iteration + 1,
        )
        return state, {
            **progress,
            **losses,
            "explained_variance": report.explained_variance(targets, rows.context.present),
            "learning_rate": hyper.learning_rate,
            "fault": first_fault(agent, rows, may_terminate=not settings.center_rewards),
        }

    def _warmed_up(self, weights: Weights, key: jax.Array) -> Weights:
        """Start the observation statistics from random actions, which never feed an update."""
        rollout = Rollout(self.envs, self.agent, self.settings.warmup_steps, "random")
        start_key, key = jax.random.split(key)
        _, rows = rollout(weights, rollout.start(start_key), key)
        return self._observed(weights, rows)

    def _observed(self, weights: Weights, rows: Rows) -> Weights:
        seen = rows.context.observation, rows.context.present
        statistics = update_statistics(self.agent.observation_space, weights.statistics, *seen)
        return weights.replace(statistics=statistics)


@jax.jit
def _three_keys(key: jax.Array) -> tuple[jax.Array, ...]:
    """Compiled for host environments: unpacking keys in Python takes as long as several steps."""
    return tuple(jax.random.split(key, 3))
