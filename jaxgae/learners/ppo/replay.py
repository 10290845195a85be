"""Running the model again on a minibatch's sequences, to give a loss what it reads."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp

from jaxgae.core.records import select, spread
from jaxgae.core.types import Memory, PyTree
from jaxgae.learners.learner import Setup
from jaxgae.learners.ppo.advantages import Targets
from jaxgae.learners.ppo.loss import Minibatch, Surrogate
from jaxgae.learners.rollout import Rollout
from jaxgae.learners.state import State

# Sequences [L, N], and the memory [N] that each started from.
Sequences = tuple[tuple[Rollout, Targets], Memory]
# Takes a gradient step on the minibatch that a function makes from a state's parameters.
Descend = Callable[[Callable[[State], Minibatch]], PyTree]


@dataclasses.dataclass(frozen=True)
class Replay:
    setup: Setup
    surrogate: Surrogate

    def __call__(self, descend: Descend, sequences: Sequences) -> PyTree:
        return descend(lambda state: self.minibatch(state, sequences))

    def minibatch(self, state: State, sequences: Sequences) -> Minibatch:
        (rows, targets), memory = sequences
        context, timestep, like = rows.context, rows.timestep, rows.log_prob
        outputs = self.setup.agent.unroll(
            state.weights, context.replace(memory=memory), rows.sample
        )
        valued = targets.valued
        if self.setup.spec.members and valued is None:
            valued = jnp.ones(like.shape, bool)
        return Minibatch(
            log_ratio=select(context.decided, outputs.log_prob - rows.log_prob),
            advantage=targets.advantage,
            entropy=outputs.entropy,
            value=spread(outputs.value, like),
            value_target=spread(targets.value_target, like),
            old_value=spread(targets.value, like),
            baseline=outputs.baseline,
            old_baseline=targets.baseline,
            policy=outputs.policy,
            extras=outputs.extras,
            observation=context.observation,
            action=rows.action,
            reward=timestep.reward,
            duration=spread(timestep.duration, like),
            next_observation=timestep.observation,
            info=timestep.info,
            params=state.params,
            hyperparameters=state.hyperparameters,
            decided=context.decided,
            valued=valued,
            surrogate=self.surrogate,
        )
