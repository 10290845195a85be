"""A trained policy, for use outside training."""

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict

from jaxgae.core import files, padding, spaces
from jaxgae.core.errors import ConfigError, nearest
from jaxgae.core.records import Record, is_traced, misfit, select, static
from jaxgae.core.types import (
    Action,
    Flags,
    Key,
    Mask,
    Memory,
    Noise,
    Numbers,
    Observation,
    Params,
    PyTree,
)
from jaxgae.models.actions import Exploration
from jaxgae.models.agent import Agent, Choice, Context, Weights
from jaxgae.models.kinds import KindsAgent
from jaxgae.models.modules import Module
from jaxgae.models.sets import by_path, tables_of
from jaxgae.policies import serialization
from jaxgae.policies.export import export_policy
from jaxgae.policies.inputs import Batch, Call, Given, Reader, context_of
from jaxgae.policies.onnx.export import as_onnx


class Placed(Record):
    """Weights as a call takes them most quickly: on the device, and with no tree to walk."""

    leaves: list[jax.Array]
    structure: PyTree = static()

    @classmethod
    def of(cls, weights: Weights) -> "Placed":
        leaves, structure = jax.tree.flatten(weights)
        if not is_traced(leaves):
            # They are kept, so a trace that happens to be under way must not claim them.
            with jax.ensure_compile_time_eval():
                leaves = list(map(jnp.asarray, leaves))
        return cls(leaves=leaves, structure=structure)

    @property
    def weights(self) -> Weights:
        return self.structure.unflatten(self.leaves)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def choose(
    agent: Agent,
    exploration: Exploration,
    scored: bool,
    batch: Batch,
    placed: Placed,
    given: Given,
    key: Key | None,
    noise: Noise,
) -> tuple[list[jax.Array], Numbers, Memory]:
    """Return the action's parts, its log-probability if `scored`, and the memory."""
    context = context_of(agent, batch, given)
    # An ONNX graph draws its noise itself, and has no key.
    noise = noise if key is None else agent.actions.noise(key, context.first.shape)
    choice = agent.decide(placed.weights, context, noise, exploration)
    architecture, memory = agent.architecture, None
    if agent.has_memory or architecture.previous or architecture.own_clocks:
        undecided = (context.first & ~context.deciding,) if architecture.members else ()
        memory = (choice.memory, agent.actions.remembered(choice.sample), *undecided)
    parts = [part for _, part in spaces.leaves(agent.actions.space, choice.action)]
    return _in_batch_shape((parts, choice.log_prob if scored else None, memory), batch, context)


@functools.partial(jax.jit, static_argnums=(0, 1))
def probabilities(agent: Agent, batch: Batch, placed: Placed, given: Given) -> PyTree:
    context = context_of(agent, batch, given)
    policy = agent.outputs(placed.weights, context, with_critic=False).policy
    return _in_batch_shape(agent.actions.probabilities(policy), batch, context)


@functools.partial(jax.jit, static_argnums=(0, 1))
def value(agent: Agent, batch: Batch, placed: Placed, given: Given) -> jax.Array:
    context = context_of(agent, batch, given)
    value = placed.weights.units.restore(agent.outputs(placed.weights, context).value)
    if agent.architecture.critic != "own":
        return value.reshape(batch[:-1])
    return select(context.present, value).reshape(batch)


def _in_batch_shape(tree: PyTree, batch: Batch, context: Context) -> PyTree:
    return jax.tree.map(lambda x: x.reshape((*batch, *x.shape[context.first.ndim :])), tree)


Explore = bool | Literal["random"]


def exploration_of(explore: Explore) -> Exploration:
    if explore not in (False, True, "random"):
        raise ValueError(f'explore must be False, True or "random", not {explore!r}')
    return "random" if explore == "random" else "sample" if explore else "greedy"


class Policy:
    """Acts on raw observations, one or any batch, with the normalisation that training ended on.

    The methods are pure, so they also work under `jax.jit` and `jax.vmap`. `memory` is None at the
    start of an episode, and afterwards what the last `act` returned.

    For a team the last batch axis is the members', and `present` and `deciding` have the batch's
    shape. A member that is not deciding repeats its action and keeps its memory.

    >>> import jax, jaxgae
    >>> algorithm = jaxgae.make_algorithm("job_selection")
    >>> policy = algorithm.policy(jax.jit(algorithm.init)(jax.random.key(0)))
    >>> blank = policy.replace(params=jax.tree.map(lambda leaf: 0 * leaf, policy.params))
    >>> blank.probabilities(0).tolist(), float(blank.value(0))
    ([0.5, 0.5], 0.0)
    >>> int(blank.act(0, action_mask=[False, True])[0])
    1
    """

    def __init__(self, agent: Agent, weights: Weights) -> None:
        self._agent, self._weights = agent, weights

    @property
    def params(self) -> Params:
        """The model's parameters, as a Flax tree."""
        return jax.tree.map(lambda leaf: leaf, self._weights.params)

    def replace(self, *, params: Params) -> "Policy":
        """Return this policy with other parameters of the same shapes. They may be traced."""
        own = self._weights.params
        if fault := misfit(params, own):
            raise ValueError(f"params must be shaped like policy.params, but {fault}")
        leaves = map(jnp.asarray, jax.tree.leaves(params), (x.dtype for x in jax.tree.leaves(own)))
        params = jax.tree.unflatten(jax.tree.structure(own), leaves)
        return type(self)(self._agent, self._weights.replace(params=params))

    @property
    def observation_space(self) -> Space:
        return self._agent.observation_space

    @property
    def action_space(self) -> Space:
        return self._agent.actions.space

    def act(
        self,
        observation: Observation,
        memory: Memory = None,
        *,
        action_mask: Mask = None,
        explore: Explore = False,
        key: Key | None = None,
        previous_reward: Numbers = None,
        previous_duration: Numbers = None,
        present: Flags = None,
        deciding: Flags = None,
    ) -> tuple[Action, Memory]:
        """Return `(action, memory)`: greedy, or with a key sampled (True) or uniform ("random")."""
        read = self._read(
            observation, memory, previous_reward, previous_duration, present, deciding, action_mask
        )
        action, _, memory = self._choose(self._exploration(explore), read, key)
        return action, memory

    def choose(
        self,
        observation: Observation,
        memory: Memory = None,
        *,
        action_mask: Mask = None,
        explore: Explore = False,
        key: Key | None = None,
        previous_reward: Numbers = None,
        previous_duration: Numbers = None,
        present: Flags = None,
        deciding: Flags = None,
    ) -> Choice:
        """Like `act`, but return a record that also holds the log-probability."""
        read = self._read(
            observation, memory, previous_reward, previous_duration, present, deciding, action_mask
        )
        action, log_prob, memory = self._choose(self._exploration(explore), read, key, scored=True)
        return Choice(action=action, log_prob=log_prob, memory=memory)

    def probabilities(
        self,
        observation: Observation,
        memory: Memory = None,
        *,
        action_mask: Mask = None,
        previous_reward: Numbers = None,
        previous_duration: Numbers = None,
        present: Flags = None,
        deciding: Flags = None,
    ) -> PyTree:
        """Return the chance of each discrete choice when sampling, laid out as a mask is.

        That is [..., n] for a Discrete, a tuple of those for a MultiDiscrete, [..., n, 2] for a
        MultiBinary, and None for a Box among them.
        """
        if not self._agent.actions.num_choices:
            raise ValueError(f"the action space, {self.action_space}, has no discrete choices")
        batch, given = self._read(
            observation, memory, previous_reward, previous_duration, present, deciding, action_mask
        )
        return probabilities(self._agent, batch, self._placed, given)

    def value(
        self,
        observation: Observation,
        memory: Memory = None,
        *,
        previous_reward: Numbers = None,
        previous_duration: Numbers = None,
        present: Flags = None,
        deciding: Flags = None,
    ) -> jax.Array:
        """Return V(observation) in reward units; under the average objective, a relative value."""
        batch, given = self._read_for_value(
            observation, memory, previous_reward, previous_duration, present, deciding
        )
        return value(self._agent, batch, self._placed, given)

    def export(
        self, *, explore: Explore = False, masked: bool = False, member: str | int | None = None
    ) -> jax.export.Exported:
        """Return `act` for a batch of any size, as a program that runs without this package.

        Its `serialize()` gives bytes for `jax.export.deserialize`. With `masked` it takes a flat
        `action_mask`. docs/policies.md lists its arguments. A team with several kinds needs
        `member`, and gives the policy of that member's kind.
        """
        exploration_of(explore)
        own = self._of(member)
        return export_policy(own.act, own._agent, explore, masked)

    def to_onnx(
        self,
        path: str | os.PathLike[str],
        *,
        masked: bool | None = None,
        explore: Explore = False,
        member: str | int | None = None,
    ) -> None:
        """Write `act` for a batch of any size as an ONNX file. It needs the extra `onnx`.

        The file takes "observation" and gives "action". It takes "action_mask" if `masked`, which
        by default is as the policy was trained. With `explore` it draws its own random numbers.
        docs/policies.md lists the other inputs. `member` is as in `export`.
        """
        own = self._of(member)
        act = functools.partial(own._act_on_noise, self._exploration(explore))
        files.write_bytes(path, as_onnx(act, own._agent, bool(explore), masked))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one small file, which `jaxgae.load_policy` reads. It holds no code."""
        serialization.write(path, self._agent, self._weights)

    @functools.cached_property
    def _read(self) -> Reader:
        return Reader(self._agent)

    @functools.cached_property
    def _placed(self) -> Placed:
        return Placed.of(self._weights)

    def _of(self, member: str | int | None) -> "Policy":
        if member is not None:
            raise ConfigError("member is for a team with several kinds, and this is one policy")
        return self

    def _read_for_value(
        self,
        observation: Observation,
        memory: Memory = None,
        previous_reward: Numbers = None,
        previous_duration: Numbers = None,
        present: Flags = None,
        deciding: Flags = None,
    ) -> tuple[Batch, Given]:
        batch, given = self._read(
            observation,
            memory,
            previous_reward,
            previous_duration,
            present,
            deciding,
            chooses=False,
        )
        architecture = self._agent.architecture
        if architecture.critic != "own" and not batch:
            raise ValueError("a central critic values a whole team: give observation a member axis")
        if (
            architecture.own_clocks
            and deciding is not None
            and previous_duration is None
            and memory is not None
        ):
            raise ValueError("pass previous_duration: the time since each member last decided")
        return batch, given

    def _exploration(self, explore: Explore) -> Exploration:
        if not explore and self._agent.architecture.constrained:
            warnings.warn(
                "this policy was trained under constraints, which its greedy actions may break: "
                "pass explore=True to sample, as it was scored",
                stacklevel=3,
            )
        return exploration_of(explore)

    def _act_on_noise(
        self, exploration: Exploration, *arguments: PyTree, noise: Noise, **given: Numbers
    ) -> tuple[Action, Memory]:
        action, _, memory = self._choose(exploration, self._read(*arguments, **given), None, noise)
        return action, memory

    def _choose(
        self,
        exploration: Exploration,
        read: tuple[Batch, Given],
        key: Key | None,
        noise: Noise = None,
        scored: bool = False,
    ) -> tuple[Action, Numbers, Memory]:
        if exploration != "greedy" and key is None and noise is None:
            raise ValueError("exploring needs a key, such as key=jax.random.key(0)")
        agent, (batch, given) = self._agent, read
        parts, log_prob, memory = choose(
            agent, exploration, scored, batch, self._placed, given, key, noise
        )
        action = spaces.map_leaves(functools.partial(_take, parts), agent.actions.space)
        return action, log_prob, memory


def _take(parts: list[jax.Array], leaf: spaces.Leaf) -> Numbers:
    # Gymnasium environments expect NumPy values, and some use a discrete action as a dict key.
    part = parts.pop(0)
    return part if isinstance(part, jax.core.Tracer) else spaces.to_host(leaf, part)[()]


def _at_any_size(method: Callable) -> Any:
    @functools.wraps(method)
    def sized(self: "SetPolicy", observation: Observation, *args: Any, **kwargs: Any) -> Any:
        observation = padding.padded(self.observation_space, observation, grow=True)
        return method(self._sized(self._counts(observation)), observation, *args, **kwargs)

    return sized


class SetPolicy(Policy):
    """Each new number of rows is compiled once. A sequence or a graph may come unpadded."""

    act = _at_any_size(Policy.act)
    choose = _at_any_size(Policy.choose)
    probabilities = _at_any_size(Policy.probabilities)
    value = _at_any_size(Policy.value)

    def resized(self, rows: Mapping[str, int]) -> "SetPolicy":
        """Return this policy with spaces for other numbers of rows, by key, as for an export."""
        if not isinstance(rows, Mapping):
            raise ConfigError(f'resized needs a dict by key, such as {{"jobs": 20}}, not {rows!r}')
        counts = list(self._agent.row_counts)
        for key, count in rows.items():
            # A graph's nodes come before its edges, which are "links" under its key.
            found = [
                index for index, table in enumerate(self._tables) if spaces.under(key, table.leaves)
            ]
            if not found or not (isinstance(count, int | np.integer) and count > 0):
                known = [table.links or table.paths[0] or "observation" for table in self._tables]
                raise ConfigError(f"resized needs numbers of rows for some of {known}, not {rows}")
            counts[found[0]] = int(count)
        return self._sized(tuple(counts))

    @functools.cached_property
    def _tables(self) -> Any:
        return tables_of(self.observation_space, self._agent.architecture)

    @functools.cached_property
    def _by_size(self) -> dict[tuple[int, ...], "SetPolicy"]:
        return {self._agent.row_counts: self}

    def _sized(self, counts: tuple[int, ...]) -> "SetPolicy":
        if counts not in self._by_size:
            self._by_size[counts] = SetPolicy(self._agent.with_rows(counts), self._weights)
        return self._by_size[counts]

    def _counts(self, observation: Observation) -> tuple[int, ...]:
        """A shape that makes no sense is left for the ordinary checks to name."""
        space, architecture = self.observation_space, self._agent.architecture
        if isinstance(observation, Mapping):
            observation = {**dict.fromkeys(architecture.critic_only), **observation}
        given, leaves = by_path(space, observation), dict(spaces.named_leaves(space))
        counts = []
        for table, usual in zip(self._tables, self._agent.row_counts, strict=True):
            shape, axes = np.shape(given[table.paths[0]]), len(leaves[table.paths[0]].shape)
            if len(shape) >= axes and not shape[-axes]:
                raise ValueError(f"{spaces.part(table.paths[0])} has no rows: give a row of zeros")
            counts.append(shape[-axes] if len(shape) >= axes else usual)
        return tuple(counts)


class KindsPolicy(Policy):
    """Hands each member's arguments to its kind's ordinary policy. `memory` is a dict by kind.

    The observation is a dict by member's name or a tuple in the members' order, and what comes
    back has the same form. A member that a dict leaves out is absent.
    """

    _agent: KindsAgent

    @property
    def observation_space(self) -> Space:
        return self._by_name(self._agent.roster.observation_spaces)

    @property
    def action_space(self) -> Space:
        return self._by_name(self._agent.roster.action_spaces)

    def act(
        self,
        observation: Observation,
        memory: Memory = None,
        *,
        explore: Explore = False,
        key: Key | None = None,
        **given: PyTree,
    ) -> tuple[Action, Memory]:
        call = Call(self._agent, observation, memory, given)
        actions, memories = zip(*self._each(Policy.act, call, key, explore=explore), strict=True)
        return call.by_member(actions), self._by_kind(memories)

    def choose(
        self,
        observation: Observation,
        memory: Memory = None,
        *,
        explore: Explore = False,
        key: Key | None = None,
        **given: PyTree,
    ) -> Choice:
        call = Call(self._agent, observation, memory, given)
        each = self._each(Policy.choose, call, key, explore=explore)
        return Choice(
            action=call.by_member([own.action for own in each]),
            log_prob=call.by_member([own.log_prob for own in each]),
            memory=self._by_kind([own.memory for own in each]),
        )

    def probabilities(
        self, observation: Observation, memory: Memory = None, **given: PyTree
    ) -> PyTree:
        def if_discrete(policy: Policy, **own: PyTree) -> PyTree:
            return policy.probabilities(**own) if policy._agent.actions.num_choices else None

        if not self._agent.actions.num_choices:
            raise ValueError(f"the action space, {self.action_space}, has no discrete choices")
        call = Call(self._agent, observation, memory, given)
        return call.by_member(self._each(if_discrete, call))

    def value(self, observation: Observation, memory: Memory = None, **given: PyTree) -> PyTree:
        call = Call(self._agent, observation, memory, given)
        if self._agent.architecture.critic == "own":
            return call.by_member(self._each(Policy.value, call))
        batches, each = zip(*self._each(Policy._read_for_value, call), strict=True)
        return _team_value(self._agent, batches, self._placed, each)

    @functools.cached_property
    def _policies(self) -> list[Policy]:
        return [Policy(kind.agent, kind.weights(self._weights)) for kind in self._agent.kinds]

    def _each(
        self, method: Callable, call: Call, key: Key | None = None, **common: object
    ) -> list[PyTree]:
        count = len(self._policies)
        keys = (
            [{}] * count if key is None else [{"key": own} for own in jax.random.split(key, count)]
        )
        each = zip(self._policies, call.arguments, keys, strict=True)
        return [method(policy, **own, **own_key, **common) for policy, own, own_key in each]

    def _by_kind(self, memories: Sequence[Memory]) -> Memory:
        names = self._agent.roster.kinds
        return None if memories[0] is None else dict(zip(names, memories, strict=True))

    def _by_name(self, each: Sequence[Space]) -> Space:
        return Dict(list(zip(self._agent.roster.names, each, strict=True)))

    def _of(self, member: str | int | None) -> Policy:
        names = self._agent.roster.names
        for kind, policy in zip(self._agent.kinds, self._policies, strict=True):
            if member is not None and str(member) in (names[place] for place in kind.places):
                return policy
        hint = "" if member is None else f", not {member!r}{nearest(str(member), list(names))}"
        raise ConfigError(
            "this team has a policy for each kind of member, and an export holds one: "
            f"say which member's, among {names}{hint}"
        )


def policy_of(agent: Agent, weights: Weights) -> Policy:
    if isinstance(agent, KindsAgent):
        return KindsPolicy(agent, weights)
    return (SetPolicy if agent.architecture.sets else Policy)(agent, weights)


def read_policy(
    path: str | os.PathLike[str], network: Module = None, model: Module = None
) -> Policy:
    """Read the file that `Policy.save` wrote."""
    return policy_of(*serialization.read(path, network, model))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _team_value(
    agent: KindsAgent, batches: tuple[Batch, ...], placed: Placed, each: Sequence[Given]
) -> Numbers:
    sequences = []
    for kind, batch, given in zip(agent.kinds, batches, each, strict=True):
        context = context_of(kind.agent, batch, given)
        sequences.append(jax.tree.map(lambda x: x[None], context).replace(memory=context.memory))
    value = placed.weights.units.restore(agent.team_value(placed.weights, sequences))
    return jnp.reshape(value, batches[0][:-1])
