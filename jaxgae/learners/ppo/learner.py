"""PPO, put together from a rule of credit, a reward stream, a loss and an optimiser."""

import dataclasses

from jaxgae.core.types import Metrics
from jaxgae.learners.collector import Position
from jaxgae.learners.learner import Learner
from jaxgae.learners.ppo.advantages import Advantages, critic_values
from jaxgae.learners.ppo.minibatches import envs_per_group
from jaxgae.learners.ppo.update import Update
from jaxgae.learners.state import State
from jaxgae.learners.transition import Rollout


@dataclasses.dataclass
class PPO(Learner):
    """An iteration is `collect` and then `learn`. A2C, MAPPO and POCA differ only in the parts."""

    advantages: Advantages
    update: Update

    def collect(self, state: State) -> tuple[Position, Rollout]:
        """Step every environment T times, with actions drawn from the policy as it is."""
        return self.setup.collector(state.weights, state.env_parameters, state.position, state.key)

    def learn(self, state: State, rollout: Rollout) -> tuple[State, Metrics]:
        # V of each state, and V' of the state that its step led to.
        values = critic_values(self.setup.agent, state, rollout, self.advantages.endings(rollout))
        # Time-aware GAE: A = w r + gamma ** dt (V' + lam ** dt A') - V.
        state, targets = self.advantages(state, rollout, *values)
        # Epochs of minibatches of gradient steps on the loss.
        return self.update(state, rollout, targets)

    def init(self, state: State) -> State:
        return self.advantages.init(state, self.setup.warm)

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
