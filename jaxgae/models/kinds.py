"""A team with one policy for each kind of member, put together from an ordinary agent for each."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxgae.core.errors import ConfigError
from jaxgae.core.records import placed, taken
from jaxgae.core.roster import Roster
from jaxgae.core.types import (
    Features,
    Flags,
    FlatMask,
    Heads,
    Key,
    Numbers,
    Observation,
    Params,
    Places,
    PyTree,
    Sample,
)
from jaxgae.models.actions import Actions, Head
from jaxgae.models.actor_critic import BuiltInModel
from jaxgae.models.agent import Agent, Context, Weights
from jaxgae.models.architecture import Architecture
from jaxgae.models.critics import TeamCritic
from jaxgae.models.encoder import Encoders
from jaxgae.models.layers import dense
from jaxgae.models.model import Inputs, Outputs


class Kind:
    """It has the name of its first member. `agent` is for a team of just these members."""

    def __init__(self, name: str, roster: Roster, agent: Agent) -> None:
        self.name, self.agent, self.places, self._roster = name, agent, roster.kinds[name], roster
        self.entry = roster.entry_of[self.places[0]]
        self._heads, self._choices = roster.spans(self.places[0])

    def weights(self, team: Weights) -> Weights:
        return team.replace(
            params=team.params["kinds"][self.name], statistics=team.statistics[self.name]
        )

    def sample(self, sample: Sample | None) -> Sample | None:
        return sample and taken(sample[self._heads], self.places, sample[0].ndim - 2)

    def sequences(self, team: Context) -> Context:
        """Take its part of contexts [T, B, A] with a memory [B, A]."""
        mask: jax.Array | None = team.action_mask
        contexts = team.replace(
            observation=self._roster.own(self.places[0], team.observation),
            action_mask=None if mask is None else mask[..., self._choices],
            previous={**team.previous, "action": team.previous["action"][self._heads]},
            memory=None,
        )
        return taken(contexts, self.places, 2).replace(memory=taken(team.memory, self.places, 1))


class KindsAgent(Agent):
    """`agents` has one for each of the roster's kinds. A central critic is shared between them.

    Its parameters are `{"kinds": {name: ...}}`, and those of a central critic under "team".
    """

    encoder: Any

    def __init__(self, roster: Roster, agents: Mapping[str, Agent]) -> None:
        self.roster, first = roster, next(iter(agents.values()))
        self.kinds = [Kind(name, roster, agents[name]) for name in roster.kinds]
        self.observation_space = self.actor_space = roster.observation_space
        self.has_own_network, self.has_own_model = first.has_own_network, first.has_own_model
        self.encoder = KindEncoders(roster, self.kinds)
        self.architecture = dataclasses.replace(
            first.architecture,
            members=len(roster.names),
            images=self.encoder.layouts,
            masked=any(agent.architecture.masked for agent in agents.values()),
        )
        self.actions = team_actions(roster, self.architecture)
        self._places = tuple(roster.kinds.values())
        self._critic = None
        if self.architecture.critic != "own":
            self._critic = MixedCritic(self.architecture, self._places)
            for agent in agents.values():
                _hand_over_features(agent)
        # All kinds have memories of one shape, and that is all that is asked of this.
        self.model = first.model

    @classmethod
    def of(
        cls, names: Sequence[str], kinds: Sequence[Sequence[str]], agents: Sequence[Agent]
    ) -> "KindsAgent":
        """Put a team together again, from the members and the agent of each kind."""
        by_kind = {group[0]: agent for group, agent in zip(kinds, agents, strict=True)}
        roles = {name: group[0] for group in kinds for name in group}
        each = [by_kind[roles[name]] for name in names]
        seen, taken = (
            [agent.observation_space for agent in each],
            [agent.actions.space for agent in each],
        )
        return cls(Roster.of(names, seen, taken).with_roles(roles), by_kind)

    @property
    def identity(self) -> Hashable:
        each = [kind.agent.identity for kind in self.kinds]
        return None if None in each else (self.roster.names, self._places, self.architecture, *each)

    @property
    def rules_out_padding(self) -> bool:
        return any(kind.agent.rules_out_padding for kind in self.kinds)

    def _apply(
        self, weights: Weights, sequences: Context, sample: Sample | None, with_critic: bool
    ) -> Outputs:
        each = [
            kind.agent._apply(
                kind.weights(weights), kind.sequences(sequences), kind.sample(sample), with_critic
            )
            for kind in self.kinds
        ]
        members = len(self.roster.names)
        memory = placed([found.memory for found in each], self._places, members, 1)
        outputs = Outputs(policy=self._policy(each), memory=memory)
        if self._critic and with_critic:
            team: Any = self._critic.apply({"params": weights.params["team"]}, *_handed_over(each))
            value, baseline = team
            return outputs.replace(value=value, baseline=baseline)
        pairs = zip(self.kinds, each, strict=True)
        return outputs.replace(
            value=placed([found.value for found in each], self._places, members, 2),
            extras={kind.name: found.extras for kind, found in pairs if found.extras},
        )

    def _policy(self, each: Sequence[Outputs]) -> Heads:
        """Join the kinds' heads. An entry's are zeros for the members that have other spaces."""
        by_entry = {}
        for entry in self.roster.entries:
            indices = [index for index, kind in enumerate(self.kinds) if kind.entry == entry]
            heads, places = [each[i].policy for i in indices], [self._places[i] for i in indices]
            by_entry[entry] = placed(heads, places, len(self.roster.names), 2)
        return by_entry[self.kinds[0].entry] if self.roster.alike else by_entry

    def _initial_params(self, key: Key) -> Params:
        team_key, *keys = jax.random.split(key, 1 + len(self.kinds))
        pairs = zip(self.kinds, keys, strict=True)
        params = {"kinds": {kind.name: kind.agent._initial_params(drawn) for kind, drawn in pairs}}
        if self._critic is None:
            return params
        each = [
            kind.agent.model.apply(params["kinds"][kind.name], kind.agent._blank_inputs(), True)
            for kind in self.kinds
        ]
        return {**params, "team": self._critic.init(team_key, *_handed_over(each))["params"]}


def kinds_of(agent: Agent) -> list[list[str]] | None:
    """Name the members of each kind, if there are several kinds."""
    return agent.roster.described(agent.roster.kinds) if isinstance(agent, KindsAgent) else None


def check_same_kinds(trained: list[list[str]] | None, agent: Agent, subject: str) -> None:
    """Refuse weights that were shared out among the members in another way."""
    if trained != (now := kinds_of(agent)):
        old, new = (f"the kinds {kinds}" if kinds else "one kind" for kinds in (trained, now))
        raise ConfigError(
            f"{subject} was trained with {old}, but this run has {new}: give it the same members "
            "and member_roles"
        )


class KindEncoders(Encoders):
    """Each kind has observation statistics that only its members move."""

    def __init__(self, roster: Roster, kinds: Sequence[Kind]) -> None:
        self._roster, self._encoders = roster, {kind.name: kind.agent.encoder for kind in kinds}
        by_entry = {kind.entry: kind.agent.encoder.layouts for kind in kinds}
        self.layouts = tuple(layout for entry in sorted(by_entry) for layout in by_entry[entry])

    def _part(self, name: str, seen: Observation, where: Flags) -> tuple[Observation, Flags]:
        places = self._roster.kinds[name]
        return taken((self._roster.own(places[0], seen), where), places, where.ndim - 1)


class MixedCritic(nn.Module):
    """Each kind's features take columns of their own, so each has its own first layer."""

    architecture: Architecture
    places: tuple[Places, ...]

    @nn.compact
    def __call__(
        self, features: Sequence[Features], inputs: Sequence[Inputs]
    ) -> tuple[jax.Array, jax.Array | None]:
        """Take those of each kind, and return the team's value and any baseline [..., A]."""
        members, axis = sum(map(len, self.places)), inputs[0].first.ndim - 1

        def side_by_side(parts: Sequence[Features]) -> Numbers:
            if parts[0] is None:
                return None
            pairs = zip(parts, self.places, strict=True)
            return jnp.concatenate(
                [placed([x], [places], members, axis) for x, places in pairs], -1
            )

        # The 1 says which kind a member is, even where its features are all 0.
        marked = [jnp.concatenate([x, jnp.ones_like(x[..., :1])], -1) for x in features]
        team = inputs[0].replace(
            present=placed([kind.present for kind in inputs], self.places, members, axis),
            progress=side_by_side([kind.progress for kind in inputs]),
            action=side_by_side([kind.action for kind in inputs]),
        )
        critic = TeamCritic(self.architecture, name="team_critic")
        return critic(side_by_side(marked), team, dense(1, 1.0, "value_head"))


class OwnedHead:
    """For all but its `owners` [A], a head's samples, log-probabilities and entropies are 0."""

    def __init__(self, head: Head, owners: np.ndarray) -> None:
        self._head, self._owners = head, owners

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_head"), name)

    def log_prob(self, outputs: PyTree, sample: jax.Array) -> jax.Array:
        return jnp.where(self._owners, self._head.log_prob(outputs, sample), 0)

    def entropy(self, outputs: PyTree) -> jax.Array:
        return jnp.where(self._owners, self._head.entropy(outputs), 0)

    def mismatch(self, outputs: PyTree, sample: jax.Array) -> jax.Array:
        return jnp.where(self._owners, self._head.mismatch(outputs, sample), 0)

    def draw(self, outputs: PyTree, noise: jax.Array) -> jax.Array:
        return jnp.where(self._owners[:, None], self._head.draw(outputs, noise), 0)

    def random(self, mask: FlatMask, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        sample, log_prob = self._head.random(mask, noise)
        return jnp.where(self._owners[:, None], sample, 0), jnp.where(self._owners, log_prob, 0)


def team_actions(roster: Roster, architecture: Architecture) -> Actions:
    actions = Actions(roster.action_space, architecture)
    if not roster.alike:
        heads: list[Any] = actions.heads
        for entry, places in roster.entries.items():
            leaves, owners = roster.spans(places[0])[0], np.array(roster.entry_of) == entry
            heads[leaves] = [OwnedHead(head, owners) for head in heads[leaves]]
    return actions


def _hand_over_features(agent: Agent) -> None:
    if not isinstance(agent.model, BuiltInModel):
        raise ConfigError(
            "each kind of member gets its own copy of model, which so cannot value the whole "
            'team: use algorithm = "ppo", or give network in place of model'
        )
    agent.model = BuiltInModel(agent.model.module.clone(hands_over=True))


def _handed_over(each: Sequence[Outputs]) -> tuple[list, list]:
    return [found.extras["features"] for found in each], [found.extras["inputs"] for found in each]
