"""The update of a large team on own clocks, where only a member or two decide at each event.

The actor and POCA's baseline then run for the decisions alone. Little changes from one event to
the next, so the other values are learned at a random share of the events.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgae.core import backend, collectives
from jaxgae.core.records import select, spread
from jaxgae.core.types import Metrics, Params, PyTree, Tree
from jaxgae.learners.ppo.loss import Minibatch
from jaxgae.learners.ppo.update import Sequences, Update, envs_per_group
from jaxgae.learners.state import State
from jaxgae.models.agent import Agent

_LEAST_MEMBERS = 16
# Of the events between two decisions of a member, an epoch learns values at about this many.
_VALUED_EVENTS = 4
# There is room for this many decisions to an event, on average over a minibatch.
_ROOM = 1.5


class SparseUpdate(Update):
    """Any loss gets the same sample. Packing it is only quicker, for what our own loss reads."""

    @staticmethod
    def suits(agent: Agent) -> bool:
        large = (agent.architecture.members or 0) >= _LEAST_MEMBERS
        plain = type(agent) is Agent and not agent.has_own_model
        return large and agent.architecture.own_clocks and plain and not agent.has_memory

    def gradients(self, state: State, sequences: Sequences) -> tuple[Params, Metrics]:
        def of(make: Callable[..., Minibatch]) -> Callable[[], tuple[Params, Metrics]]:
            return lambda: jax.grad(self.objective, has_aux=True)(
                state.params, state, sequences, make
            )

        if self.users_loss or not backend.profile().packs_decisions:
            return super().gradients(state, sequences)
        deciding = _deciding(sequences)
        overfull = collectives.total((deciding.sum() > _capacity(deciding)).astype(jnp.int32))
        return jax.lax.cond(overfull > 0, of(self.minibatch), of(self.packed))

    def minibatch(self, state: State, sequences: Sequences) -> Minibatch:
        """Give the loss of `packed` from every member of every event, however many decide."""
        rows, events = super().minibatch(state, sequences), len(_deciding(sequences))
        sampled = (jnp.arange(events) < self._sampled(events))[:, None]
        return rows.replace(valued=rows.valued & (sampled | (rows.decided & self._own_values)))

    def packed(self, state: State, sequences: Sequences) -> Minibatch:
        """Return one row of slots: first the decisions, and then the sampled events' values."""
        decisions, values = self._decisions(state, sequences), self._values(state, sequences)

        def joined(name: str) -> PyTree:
            if (first := decisions.get(name)) is None:
                return None
            second = values.get(name, jnp.zeros_like(values["valued"], first.dtype))
            return jnp.concatenate([first.ravel(), second.ravel()])[None]

        fields = {field.name: joined(field.name) for field in dataclasses.fields(Minibatch)}
        fields.update(hyperparameters=state.hyperparameters, surrogate=self.surrogate)
        return Minibatch(**fields)

    def _decisions(self, state: State, sequences: Sequences) -> dict[str, PyTree]:
        (rows, targets), _ = sequences
        agent, deciding = self.setup.agent, _deciding(sequences)
        members, capacity = deciding.shape[1], _capacity(deciding)
        event, member = (x[:, None] for x in jnp.nonzero(deciding, size=capacity))
        decided = (jnp.arange(capacity) < deciding.sum())[None, :, None]

        def seen(tree: Tree, count: int = 1) -> Tree:
            """Turn each decision's team so that the decider is first, and keep `count` members."""
            places = (member + jnp.arange(count)) % members
            return jax.tree.map(lambda x: x[:, event, places], tree)

        context, sample = rows.context.replace(memory={}, real=None), rows.sample
        outputs = agent.resized(1).unroll(state.weights, *seen((context, sample)))
        nothing = jnp.zeros_like(outputs.log_prob)
        found = {
            "log_ratio": select(decided, outputs.log_prob - seen(rows.log_prob)),
            "advantage": seen(targets.advantage),
            "entropy": outputs.entropy,
            "value": outputs.value if self._own_values else nothing,
            "value_target": seen(spread(targets.value_target, rows.log_prob)),
            "old_value": seen(spread(targets.value, rows.log_prob)),
            "old_baseline": seen(targets.baseline),
            "decided": decided,
            "valued": decided & self._own_values,
        }
        if targets.baseline is not None:
            teams = seen((context, sample), members)
            found["baseline"] = agent.with_one_baseline().unroll(state.weights, *teams).baseline
        return found

    def _values(self, state: State, sequences: Sequences) -> dict[str, PyTree]:
        count = self._sampled(len(_deciding(sequences)))
        rows, targets = jax.tree.map(lambda x: x[:, :count], sequences[0])
        context = rows.context.replace(memory={})
        value = self.setup.agent.unroll(state.weights, context, rows.sample).value
        busy = context.present & ~context.deciding
        return {
            "value": value,
            "value_target": targets.value_target,
            "old_value": targets.value,
            "valued": busy if self._own_values else jnp.ones(value.shape, bool),
        }

    @property
    def _own_values(self) -> bool:
        return self.setup.agent.architecture.critic == "own"

    def _sampled(self, events: int) -> int:
        """Count a minibatch's first events, which are a random share of each environment's."""
        steps, minibatches = self.setup.settings.rollout_steps, self.setup.settings.minibatches
        each = envs_per_group(steps, minibatches) * steps // minibatches
        share = _VALUED_EVENTS / self.setup.agent.architecture.member_shape[0]
        return math.ceil(share * each) * (events // each)


def _deciding(sequences: Sequences) -> jax.Array:
    """Return flags [N, A]. Without memory, each sequence is one event."""
    return sequences[0][0].context.deciding[0]


def _capacity(deciding: jax.Array) -> int:
    return math.ceil(_ROOM * len(deciding))
