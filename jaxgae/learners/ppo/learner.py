"""PPO: collect a rollout, estimate its advantages, and descend the loss on minibatches."""

import dataclasses
from collections.abc import Hashable

from jaxgae.core.errors import ConfigError
from jaxgae.core.programs import identity_of
from jaxgae.core.types import Metrics
from jaxgae.learners.collector import Position
from jaxgae.learners.learner import Learner
from jaxgae.learners.optimizer import adam
from jaxgae.learners.ppo import common_noise
from jaxgae.learners.ppo.advantages import Advantages
from jaxgae.learners.ppo.loss import Loss
from jaxgae.learners.ppo.sparse import SparseUpdate
from jaxgae.learners.ppo.update import Update, envs_per_group
from jaxgae.learners.state import Settings, State
from jaxgae.learners.trajectory import Transform
from jaxgae.learners.transition import Rollout
from jaxgae.models.agent import Discounting


@dataclasses.dataclass
class PPO(Learner):
    """A2C differs in its surrogate, and MAPPO and POCA in their critic and rule of credit."""

    loss: Loss | None = None
    transform: Transform | None = None

    def __post_init__(self) -> None:
        _check_sizes(self.setup.settings)
        self.estimate = Advantages(self.setup, self.transform)
        update = SparseUpdate if SparseUpdate.suits(self.setup.agent) else Update
        self.update: Update = update(self.setup, users_loss=self.loss)

    def init(self, state: State) -> State:
        return self.estimate.init(state)

    def collect(self, state: State) -> tuple[Position, Rollout]:
        """Step every environment T times, with actions drawn from the policy as it is."""
        position, groups = state.position, None
        if self.setup.settings.common_noise:
            groups = common_noise.groups(len(position.context.first), state.iteration)
        collector = self.setup.collector
        return collector(state.weights, state.env_parameters, position, state.key, groups)

    def learn(self, state: State, rollout: Rollout) -> tuple[State, Metrics]:
        # Time-aware GAE: A = w r + gamma ** dt (V' + lam ** dt A') - V.
        state, targets = self.estimate(state, rollout)
        # Epochs of minibatches of gradient steps on the loss.
        return self.update(state, rollout, targets)

    def discounting(self, state: State) -> Discounting | None:
        earned, elapsed = state.shared["recent_reward"], state.shared["recent_duration"]
        return super().discounting(state) or self._discounting(
            state, earned=earned, elapsed=elapsed
        )

    def __str__(self) -> str:
        return self.setup.settings.algorithm.upper()

    @property
    def identity(self) -> Hashable:
        setup = self.setup
        if self.loss or self.transform or setup.optimizer.make is not adam:
            return None
        fixed: tuple = type(self), setup.settings, setup.spec.reward_at
        return identity_of(setup.agent.identity, *fixed, *setup.measures.items())

    @property
    def vmappable(self) -> bool:
        return not (self.loss or self.transform)

    @property
    def envs_together(self) -> int:
        settings = self.setup.settings
        sequences = settings.rollout_steps // settings.sequence_length
        return envs_per_group(sequences, settings.minibatches)

    @property
    def updates_per_rollout(self) -> int:
        return self.setup.settings.minibatches

    @property
    def must_be_finite(self) -> tuple[str, ...]:
        return "value_loss", "policy_loss", "entropy", "gradient_norm"


def _check_sizes(settings: Settings) -> None:
    steps, length, num_envs = settings.rollout_steps, settings.sequence_length, settings.num_envs
    if steps % length:
        raise ConfigError(
            f"learner.sequence_length ({length}) must divide learner.rollout_steps ({steps})"
        )
    if (sequences := num_envs * steps // length) % settings.minibatches:
        unit = "rows" if length == 1 else f"sequences of {length} steps"
        raise ConfigError(
            f"learner.minibatches ({settings.minibatches}) must divide the {sequences} {unit} in "
            f"env.num_envs x learner.rollout_steps ({num_envs} x {steps})"
        )
