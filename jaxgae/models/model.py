"""What goes into a model and what comes out, whether it is built in or a user's own."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from gymnasium import Space
from gymnasium.spaces import Box

from jaxgae.core import spaces
from jaxgae.core.errors import ConfigError, blamed
from jaxgae.core.records import Record, misfit, select, static
from jaxgae.core.types import (
    Features,
    Flags,
    FlatMask,
    Heads,
    Key,
    Memory,
    Numbers,
    Observation,
    Params,
    PyTree,
)
from jaxgae.models.actions import Actions
from jaxgae.models.architecture import Architecture, without_parts
from jaxgae.models.modules import Adapter, Linen
from jaxgae.models.sets import is_for_critic, tables_of

_FORM = 'model(inputs) -> {"policy": ..., "value": ...}'


class Inputs(Record):
    """A batch of decisions, encoded as float32. The last batch axis of a team is the members'.

    Attributes:
        observation: In the space's tree: boxes normalised, discrete parts one-hot, and images in
            [0, 1] with channels last.
        previous: [..., P] what `network.previous` asks for.
        action_mask: [..., choices] True where allowed. Logits are masked afterwards anyway.
        memory: As the last decision left it.
        first: [...] an episode starts here.
        present, deciding: [..., A] for a team, and otherwise None.
        progress: [..., A, Q] on own clocks, the action that a member is busy with and its age.
        action: [..., A, F] for POCA's baseline, the action that each member takes; otherwise None.
        real_rows: For each set [..., N], which of its rows are not padding.
        heads: Adds the built-in linear head of each leaf of the action space, and applies them to
            features [..., F].
    """

    observation: Observation
    previous: Features
    action_mask: FlatMask
    memory: Memory
    first: jax.Array
    present: Flags
    deciding: Flags
    progress: Features
    action: Numbers
    real_rows: tuple[jax.Array, ...] = ()
    actions: Actions = static()
    heads: Callable[[Features], Heads] = static()

    @property
    def features(self) -> Features:
        """[..., F] the observation's parts, `previous` and `progress`, flattened and joined."""
        parts = jax.tree.leaves((self.observation, self.previous, self.progress))
        return jnp.concatenate([x.reshape(*self.first.shape, -1) for x in parts if x.size], -1)

    @property
    def action_space(self) -> Space:
        return self.actions.space


class Outputs(Record):
    """What a model makes of a batch of decisions.

    Attributes:
        policy: In the action space's tree: logits [..., choices] for a discrete leaf, which are
            -1e30 where forbidden, and (mean, log_std) [..., entries] for a Box.
        value: [..., A] from members' own views, and otherwise [...]; None if the actor ran alone.
        baseline: [..., A] under POCA.
        extras: A user's model's further outputs, by name.
        memory: After the last decision.
        log_prob, entropy: Of the policy and the actions taken, where those are known.
    """

    policy: Heads
    value: Numbers = None
    baseline: Numbers = None
    extras: dict[str, PyTree] = dataclasses.field(default_factory=dict)
    memory: Memory = None
    log_prob: Numbers = None
    entropy: Numbers = None


class Model(Protocol):
    """Works on T steps of B sequences: inputs are [T, B, ...], but their memory is [B, ...]."""

    def initial_memory(self, batch: tuple[int, ...]) -> Memory: ...

    def init(self, key: Key, inputs: Inputs) -> Params: ...

    def apply(self, params: Params, inputs: Inputs, with_critic: bool) -> Outputs: ...


@dataclasses.dataclass(frozen=True)
class UserModel:
    """A user's model, which takes one step: its memory is carried, cleared and held for it here.

    Only a Linen module can add the heads to its own parameters. Any other has its parameters under
    "module", and those of `inputs.heads` are under "heads".
    """

    module: Adapter
    architecture: Architecture
    space: Space

    def initial_memory(self, batch: tuple[int, ...]) -> Memory:
        with blamed("model", "model.initial_memory() -> the memory of one agent"):
            one: Memory = self.module.initial_memory()
            # With a dtype of its own, a Python number cannot change its type in a step.
            return jax.tree.map(
                lambda x: jnp.full((*batch, *jnp.shape(x)), x, jnp.result_type(x)), one
            )

    def init(self, key: Key, inputs: Inputs) -> Params:
        step = jax.tree.map(lambda x: x[0], inputs.replace(memory=None))
        step = step.replace(memory=inputs.memory)
        with blamed("model", _FORM):
            if isinstance(self.module, Linen):
                return self.module.init(key, step)
            module_key, heads_key = jax.random.split(key)
            params, widths = {"module": self.module.init(module_key, step)}, []

        def blank_heads(features: Features) -> Heads:
            widths.append(features.shape[-1])
            return jax.tree.map(jnp.zeros_like, step.actions.shapes(features.shape[:-1]))

        jax.eval_shape(functools.partial(self._call, blank_heads), params["module"], step)
        if widths:
            features = jnp.zeros((1, widths[0]), jnp.float32)
            params["heads"] = _Heads(step.actions).init(heads_key, features)["params"]
        return params

    def apply(self, params: Params, inputs: Inputs, with_critic: bool) -> Outputs:
        """The compiler drops a critic whose outputs nobody reads."""
        heads = inputs.heads
        if not isinstance(self.module, Linen):
            heads = functools.partial(_Heads(inputs.actions).apply, {"params": params.get("heads")})
            params = params["module"]

        def apply(inputs: Inputs) -> Outputs:
            return self._checked(self._call(heads, params, inputs), inputs)

        def step(memory: Memory, inputs: Inputs) -> tuple[Memory, Outputs]:
            memory = select(inputs.first, self.initial_memory(inputs.first.shape), memory)
            inputs = inputs.replace(memory=memory)
            outputs = apply(self._for_actor(inputs))
            if self.architecture.critic_only and with_critic:
                # A second call, so that nothing in the model can leak these parts to the actor.
                informed = apply(inputs)
                outputs = outputs.replace(value=informed.value, baseline=informed.baseline)
            # A member remembers its own decisions, not the events of others in between.
            return select(inputs.deciding, outputs.memory, memory), outputs.replace(memory=None)

        memory, outputs = jax.lax.scan(step, inputs.memory, inputs.replace(memory=None))
        return outputs.replace(memory=memory)

    def _call(self, heads: Callable, params: Params, inputs: Inputs) -> dict[str, PyTree]:
        def call(inputs: Inputs) -> dict[str, PyTree]:
            given = self.module.apply(params, inputs.replace(heads=heads))
            if not isinstance(given, Mapping):
                raise ConfigError(
                    f"model must return a dict, as in {_FORM}, not a {type(given).__name__}"
                )
            return {**given, "policy": _with_full_deviations(given.get("policy"), inputs)}

        with blamed("model", _FORM + self.module.custom):
            return self.module.batched(call)(inputs)

    def _for_actor(self, inputs: Inputs) -> Inputs:
        architecture = self.architecture
        real = [
            rows & (not is_for_critic(table.paths[0], architecture))
            for table, rows in zip(
                tables_of(self.space, architecture), inputs.real_rows, strict=True
            )
        ]
        observation = without_parts(inputs.observation, architecture.critic_only)
        return inputs.replace(observation=observation, real_rows=tuple(real))

    def _checked(self, given: dict[str, PyTree], inputs: Inputs) -> Outputs:
        batch, critic, extras = inputs.first.shape, self.architecture.critic, dict(given)
        wanted = {
            "policy": inputs.actions.shapes(batch),
            "value": inputs.first if critic == "own" else inputs.first[..., 0],
            "baseline": inputs.first if critic == "counterfactual" else None,
            "memory": inputs.memory,
        }
        due = {name: like for name, like in wanted.items() if jax.tree.leaves(like)}
        if "memory" not in due and jax.tree.leaves(extras.pop("memory", None)):
            raise ConfigError("model returns a memory, so it needs a method initial_memory()")
        found = {name: extras.pop(name, None) for name in due}
        if fault := misfit(found, due):
            raise ConfigError(f"in what model returned for a batch of shape {batch}, {fault}")
        # One number for the whole batch, such as a penalty, stands for each row's.
        extras = jax.tree.map(lambda x: x if jnp.ndim(x) else jnp.broadcast_to(x, batch), extras)
        for name, leaf in jax.tree.leaves_with_path(extras):
            if jnp.shape(leaf)[:1] != batch[:1]:
                raise ConfigError(f"model's output {name[0].key!r} must start with the batch axis")
        # The same tree and dtypes as those that went in, be it a list for a tuple.
        leaves = zip(
            jax.tree.leaves(found.pop("memory", ())), jax.tree.leaves(inputs.memory), strict=True
        )
        memory = jax.tree.unflatten(
            jax.tree.structure(inputs.memory), [x.astype(y.dtype) for x, y in leaves]
        )
        found = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), found)
        return Outputs(**found, memory=memory, extras=extras)


class _Heads(nn.Module):
    actions: Actions

    @nn.compact
    def __call__(self, features: Features) -> Heads:
        return self.actions.layers(features)


def _with_full_deviations(policy: Heads, inputs: Inputs) -> Heads:
    """A log standard deviation that is the same in every state may lack the batch axes."""

    def completed(leaf: spaces.Leaf, outputs: PyTree) -> PyTree:
        if isinstance(leaf, Box) and not isinstance(outputs, tuple | list | None):
            raise ConfigError("a Box takes a pair, (mean, log_std)")
        match outputs:
            case [mean, log_std] if jnp.shape(log_std) in ((), jnp.shape(mean)[-1:]):
                return mean, jnp.broadcast_to(log_std, jnp.shape(mean))
        return outputs

    try:
        return spaces.map_leaves(completed, inputs.action_space, policy)
    except ConfigError as error:
        raise ConfigError(f"model's policy must have the action space's tree: {error}") from None
