"""A trained policy, for use outside training.

Each method reads its arguments and makes one compiled call. The weights are arguments of that
call, so policies that compute alike use the same programs.
"""

import functools
import os
import secrets
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict

from jaxgae.core import files, padding, spaces
from jaxgae.core.errors import ConfigError, nearest
from jaxgae.core.programs import Program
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
from jaxgae.models.agent import Agent, Choice, Context, Discounting, Weights
from jaxgae.models.kinds import KindsAgent, kinds_of
from jaxgae.models.modules import Module
from jaxgae.policies import serialization
from jaxgae.policies.export import export_policy
from jaxgae.policies.inputs import (
    Arguments,
    Batch,
    Given,
    Members,
    Reader,
    context_of,
    row_counts,
)
from jaxgae.policies.onnx.export import as_onnx

Explore = bool | Literal["random"]

_PROGRAMS: weakref.WeakKeyDictionary[Agent, dict[tuple, Program]] = weakref.WeakKeyDictionary()


class Policy:
    """Acts on raw observations, one or any batch, with the normalisation that training ended on.

    The methods also work under `jax.jit` and `jax.vmap`. `memory` is None at the start of an
    episode, and afterwards what the last `act` returned.

    For a team the last batch axis is the members', and `present` and `deciding` have the batch's
    shape. A member that is not deciding repeats its action and keeps its memory.

    A team with several kinds takes a dict by member's name or a tuple in the members' order, and
    answers in the same form. A member that a dict leaves out is absent.

    A set may have any number of rows, and each new number is compiled once. A sequence or a graph
    may come unpadded.

    >>> import jax, jaxgae
    >>> algorithm = jaxgae.make_algorithm("job_selection")
    >>> policy = algorithm.policy(jax.jit(algorithm.init)(jax.random.key(0)))
    >>> blank = policy.replace(params=jax.tree.map(lambda leaf: 0 * leaf, policy.params))
    >>> blank.probabilities(0).tolist(), float(blank.value(0))
    ([0.5, 0.5], 0.0)
    >>> int(blank.act(0, action_mask=[False, True])[0])
    1
    """

    def __init__(
        self, agent: Agent, weights: Weights, discounting: Discounting | None = None
    ) -> None:
        self._agent, self._weights, self._discounting = agent, weights, discounting
        self._readers: dict[Agent, Reader] = {}

    def __reduce__(self) -> tuple:
        return Policy, (self._agent, self._weights, self._discounting)

    def __repr__(self) -> str:
        agent, architecture = self._agent, self._agent.architecture
        model = f"hidden layers {list(architecture.hidden)}"
        if agent.has_own_network or agent.has_own_model:
            model = f"your own {'model' if agent.has_own_model else 'network'}"
        size = sum(map(np.size, jax.tree.leaves(self._weights.params)))
        traits = {
            f"{architecture.memory} memory": architecture.memory != "none",
            "action masks": architecture.masked,
            "constraints": architecture.constrained,
        }
        lines = {
            "observations": self.observation_space,
            "actions": self.action_space,
            "members": kinds_of(agent) or architecture.members,
            "model": f"{model}, {size:,} parameters",
            "trained with": ", ".join(name for name, holds in traits.items() if holds) or None,
        }
        return "\n  ".join(["Policy", *(f"{k}: {v}" for k, v in lines.items() if v is not None)])

    @property
    def params(self) -> Params:
        """The model's parameters, as nested dicts of arrays."""
        return jax.tree.map(lambda leaf: leaf, self._weights.params)

    def replace(self, *, params: Params) -> "Policy":
        """Return this policy with other parameters of the same shapes. They may be traced."""
        current = self._weights.params
        if fault := misfit(params, current):
            raise ValueError(f"params must be shaped like policy.params, but {fault}")
        leaves = map(
            jnp.asarray, jax.tree.leaves(params), (x.dtype for x in jax.tree.leaves(current))
        )
        params = jax.tree.unflatten(jax.tree.structure(current), leaves)
        return Policy(self._agent, self._weights.replace(params=params), self._discounting)

    @property
    def observation_space(self) -> Space:
        if isinstance(agent := self._agent, KindsAgent):
            return Dict([*zip(agent.roster.names, agent.roster.observation_spaces, strict=True)])
        return agent.observation_space

    @property
    def action_space(self) -> Space:
        if isinstance(agent := self._agent, KindsAgent):
            return Dict([*zip(agent.roster.names, agent.roster.action_spaces, strict=True)])
        return agent.actions.space

    def act(
        self,
        observation: Observation,
        memory: Memory = None,
        *,
        action_mask: Mask = None,
        explore: Explore | None = None,
        key: Key | None = None,
        previous_reward: Numbers = None,
        previous_duration: Numbers = None,
        present: Flags = None,
        deciding: Flags = None,
    ) -> tuple[Action, Memory]:
        """Return `(action, memory)`: greedy (False), or with a key sampled (True) or "random".

        By default a policy acts as it was scored. That is greedily, unless it was trained under
        constraints: then it samples, and without a key it draws fresh random numbers.
        """
        arguments = Arguments(
            observation, memory, action_mask, previous_reward, previous_duration, present, deciding
        )
        action, _, memory = self._choose(arguments, explore, key)
        return action, memory

    def choose(
        self,
        observation: Observation,
        memory: Memory = None,
        *,
        action_mask: Mask = None,
        explore: Explore | None = None,
        key: Key | None = None,
        previous_reward: Numbers = None,
        previous_duration: Numbers = None,
        present: Flags = None,
        deciding: Flags = None,
    ) -> Choice:
        """Like `act`, but return a record that also holds the log-probability."""
        arguments = Arguments(
            observation, memory, action_mask, previous_reward, previous_duration, present, deciding
        )
        action, log_prob, memory = self._choose(arguments, explore, key, scored=True)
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
        arguments = Arguments(
            observation, memory, action_mask, previous_reward, previous_duration, present, deciding
        )
        agent, given, members = self._read(arguments, chooses=True)
        chances = _program(agent, _probabilities)(self._placed, given)
        return members.unstacked(chances) if members else chances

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
        arguments = Arguments(
            observation, memory, None, previous_reward, previous_duration, present, deciding
        )
        agent, given, members = self._read(arguments, chooses=False)
        is_later = memory is not None and deciding is not None
        if agent.architecture.own_clocks and is_later and previous_duration is None:
            raise ValueError("pass previous_duration: the time since each member last decided")
        value = _program(agent, _value)(self._placed, given)
        if members and agent.architecture.critic == "own":
            return members.unstacked(value, by_entry=False)
        return value

    def resized(self, rows: Mapping[str, int]) -> "Policy":
        """Return this policy with other numbers of rows in its sets, by key, as for an export."""
        if not (tables := self._agent.tables):
            raise ConfigError("resized needs a policy with sets, and with one kind of member")
        if not isinstance(rows, Mapping):
            raise ConfigError(f'resized needs a dict by key, such as {{"jobs": 20}}, not {rows!r}')
        counts = list(self._agent.row_counts)
        for key, count in rows.items():
            # A graph's nodes come before its edges, which are "links" under its key.
            found = [index for index, table in enumerate(tables) if spaces.under(key, table.leaves)]
            if not found or not (isinstance(count, int | np.integer) and count > 0):
                known = [table.links or table.paths[0] or "observation" for table in tables]
                raise ConfigError(f"resized needs numbers of rows for some of {known}, not {rows}")
            counts[found[0]] = int(count)
        return Policy(self._agent.with_rows(tuple(counts)), self._weights, self._discounting)

    def export(
        self,
        *,
        explore: Explore | None = None,
        masked: bool | None = None,
        member: str | int | None = None,
    ) -> jax.export.Exported:
        """Return `act` for a batch of any size, as a program that runs without this package.

        Its `serialize()` gives bytes for `jax.export.deserialize`. It takes a flat `action_mask` if
        `masked`, which by default is as the policy was trained, and a `key` if it explores.
        docs/policies.md lists its arguments. A team with several kinds needs `member`, and gives
        the policy of that member's kind.
        """
        policy, explore = self._of(member), self._explore(explore)
        return export_policy(policy.act, policy._agent, explore, masked)

    def to_onnx(
        self,
        path: str | os.PathLike[str],
        *,
        masked: bool | None = None,
        explore: Explore | None = None,
        member: str | int | None = None,
    ) -> None:
        """Write `act` for a batch of any size as an ONNX file. It needs the extra `onnx`.

        The file takes "observation" and gives "action". If it explores, it draws its own random
        numbers. docs/policies.md lists the other inputs. The arguments are as in `export`.
        """
        policy, explore = self._of(member), self._explore(explore)
        act = functools.partial(policy._act_on_noise, explore)
        files.write_bytes(path, as_onnx(act, policy._agent, bool(explore), masked))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one small file, which `jaxgae.load_policy` reads. It holds no code."""
        serialization.write(path, self._agent, self._weights, self._discounting)

    @functools.cached_property
    def _placed(self) -> "_Placed":
        return _Placed.of(self._weights)

    def _of(self, member: str | int | None) -> "Policy":
        """Return the policy of a member's kind."""
        if not isinstance(agent := self._agent, KindsAgent):
            if member is not None:
                raise ConfigError("member is for a team with several kinds, and this is one policy")
            return self
        names = agent.roster.names
        for kind in agent.kinds:
            if member is not None and str(member) in (names[place] for place in kind.places):
                return Policy(kind.agent, kind.weights(self._weights))
        hint = "" if member is None else f", not {member!r}{nearest(str(member), list(names))}"
        raise ConfigError(
            "this team has a policy for each kind of member, and an export holds one: "
            f"say which member's, among {names}{hint}"
        )

    def _read(self, arguments: Arguments, chooses: bool) -> tuple[Agent, Given, Members | None]:
        """Return the agent for this many rows, its arrays, and what splits an answer by member."""
        agent, members = self._agent, None
        if isinstance(agent, KindsAgent):
            members = Members(agent, arguments, chooses)
            arguments = members.stacked
        elif agent.tables:
            seen = padding.padded(agent.observation_space, arguments.observation, grow=True)
            arguments = arguments._replace(observation=seen)
            agent = agent.with_rows(row_counts(agent, seen))
        if agent not in self._readers:
            self._readers[agent] = Reader(agent)
        return agent, self._readers[agent](arguments, chooses), members

    def _explore(self, explore: Explore | None) -> Explore:
        """Only the sampled actions of a constrained policy keep its limits."""
        return self._agent.architecture.constrained if explore is None else explore

    def _act_on_noise(
        self, explore: Explore, *arguments: PyTree, noise: Noise, **given: Numbers
    ) -> tuple[Action, Memory]:
        action, _, memory = self._choose(Arguments(*arguments, **given), explore, None, noise)
        return action, memory

    def _choose(
        self,
        arguments: Arguments,
        explore: Explore | None,
        key: Key | None,
        noise: Noise = None,
        scored: bool = False,
    ) -> tuple[Action, Numbers, Memory]:
        exploration, seed = exploration_of(self._explore(explore)), None
        if exploration != "greedy" and key is None and noise is None:
            if explore is not None:
                raise ValueError("exploring needs a key, such as key=jax.random.key(0)")
            seed = np.uint32(secrets.randbits(32))
        agent, given, members = self._read(arguments, chooses=True)
        choose = _program(agent, _choice, exploration, scored)
        parts, log_prob, memory = choose(self._placed, given, key, seed, noise)
        if seed is not None and is_traced(parts):  # Every call would repeat this one draw.
            raise ValueError(
                "this policy was trained under constraints, and so samples: under jit or vmap, "
                "pass it key="
            )
        action = spaces.map_leaves(functools.partial(_take, parts), agent.actions.space)
        if members:
            return members.unstacked(action), members.unstacked(log_prob, by_entry=False), memory
        return action, log_prob, memory


def read_policy(
    path: str | os.PathLike[str], network: Module = None, model: Module = None
) -> Policy:
    """Read the file that `Policy.save` wrote."""
    return Policy(*serialization.read(path, network, model))


def exploration_of(explore: Explore) -> Exploration:
    if explore not in (False, True, "random"):
        raise ValueError(f'explore must be False, True or "random", not {explore!r}')
    return "random" if explore == "random" else "sample" if explore else "greedy"


class _Placed(Record):
    """Weights as a call takes them most quickly: on the device, and with no tree to walk."""

    leaves: list[jax.Array]
    structure: PyTree = static()

    @classmethod
    def of(cls, weights: Weights) -> "_Placed":
        leaves, structure = jax.tree.flatten(weights)
        if not is_traced(leaves):
            # They are kept, so a trace that happens to be under way must not claim them.
            with jax.ensure_compile_time_eval():
                leaves = list(map(jnp.asarray, leaves))
        return cls(leaves=leaves, structure=structure)

    @property
    def weights(self) -> Weights:
        return self.structure.unflatten(self.leaves)


def _program(agent: Agent, method: Callable, *settings: Hashable) -> Program:
    """Return `method(agent, *settings, ...)` compiled. It is kept for as long as the agent is."""
    programs, name = _PROGRAMS.setdefault(agent, {}), (method, *settings)
    if name not in programs:
        weak, identity = weakref.ref(agent), agent.identity

        def call(*arguments: PyTree) -> PyTree:
            return method(weak(), *settings, *arguments)

        # Under `vmap` or `grad`, a program calls a user's code as it is.
        function = jax.jit(call, inline=True) if identity is None else call
        programs[name] = Program(function, identity, *name)
    return programs[name]


def _choice(
    agent: Agent,
    exploration: Exploration,
    scored: bool,
    placed: _Placed,
    given: Given,
    key: Key | None,
    seed: Numbers,
    noise: Noise,
) -> tuple[list[jax.Array], Numbers, Memory]:
    """Return the action's parts, its log-probability if `scored`, and the memory."""
    batch, context = context_of(agent, given)
    key = key if seed is None else jax.random.key(seed)
    # An ONNX graph draws its noise itself, and has no key.
    noise = noise if key is None else agent.actions.noise(key, context.first.shape)
    choice = agent.decide(placed.weights, context, noise, exploration)
    architecture, memory = agent.architecture, None
    if agent.has_memory or architecture.previous or architecture.own_clocks:
        undecided = (context.first & ~context.deciding,) if architecture.members else ()
        memory = (choice.memory, agent.actions.remembered(choice.sample), *undecided)
    parts = [part for _, part in spaces.leaves(agent.actions.space, choice.action)]
    return _in_batch_shape((parts, choice.log_prob if scored else None, memory), batch, context)


def _probabilities(agent: Agent, placed: _Placed, given: Given) -> PyTree:
    batch, context = context_of(agent, given)
    policy = agent.outputs(placed.weights, context, with_critic=False).policy
    return _in_batch_shape(agent.actions.probabilities(policy), batch, context)


def _value(agent: Agent, placed: _Placed, given: Given) -> jax.Array:
    batch, context = context_of(agent, given)
    value = placed.weights.units.restore(agent.outputs(placed.weights, context).value)
    if agent.architecture.critic == "own":
        return select(context.present, value).reshape(batch)
    if not batch:
        raise ValueError("a central critic values a whole team: give observation a member axis")
    return value.reshape(batch[:-1])


def _in_batch_shape(tree: PyTree, batch: Batch, context: Context) -> PyTree:
    return jax.tree.map(lambda x: x.reshape((*batch, *x.shape[context.first.ndim :])), tree)


def _take(parts: list[jax.Array], leaf: spaces.Leaf) -> Numbers:
    # Gymnasium environments expect NumPy values, and some use a discrete action as a dict key.
    part = parts.pop(0)
    return part if isinstance(part, jax.core.Tracer) else spaces.to_host(leaf, part)[()]
