"""The built-in model: a torso, a memory core and linear heads, once for actor and for critic."""

import dataclasses
import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from gymnasium import Space

from jaxgae.core import spaces
from jaxgae.core.errors import ConfigError, blamed
from jaxgae.core.records import select
from jaxgae.core.types import Features, Flags, Heads, Key, Memory, Observation, Params, Tree
from jaxgae.models.architecture import Architecture, without_parts
from jaxgae.models.critics import TeamCritic
from jaxgae.models.layers import ACTIVATIONS, convolution, dense
from jaxgae.models.model import Inputs, Outputs
from jaxgae.models.modules import Adapter
from jaxgae.models.set_layers import Pointer, Summaries


class Torso(nn.Module):
    """Encoded observations to features [N, F]: a CNN for each image, then an MLP over all parts."""

    space: Space
    layouts: tuple[str, ...]
    architecture: Architecture

    @nn.compact
    def __call__(self, observations: Observation) -> Features:
        parts = []
        for index, (_, part) in enumerate(spaces.leaves(self.space, observations)):
            if part is None:  # It is for the critic only, or a summary stands for it.
                continue
            is_image = self.layouts[index] != "flat"
            for depth, channels in enumerate(self.architecture.channels if is_image else ()):
                stride = 2 if min(part.shape[1:3]) > 8 else 1
                part = nn.relu(convolution(channels, stride, f"conv_{index}_{depth}")(part))
            parts.append(part.reshape(len(part), -1))
        features = jnp.concatenate(parts, axis=-1)
        activation = ACTIVATIONS[self.architecture.activation]
        for depth, width in enumerate(self.architecture.hidden):
            features = activation(dense(width, math.sqrt(2), f"dense_{depth}")(features))
        return features


class Core(nn.Module):
    """One step of GRU or LSTM. The memory is one array; an LSTM's holds cell and output."""

    architecture: Architecture

    @nn.compact
    def __call__(
        self, memory: Features, inputs: Features, first: jax.Array, deciding: Flags
    ) -> tuple[Features, Features]:
        memory, size = select(~first, memory), self.architecture.memory_size
        if self.architecture.memory == "gru":
            updated, output = nn.GRUCell(size, name="gru")(memory, inputs)
        else:
            cell = nn.OptimizedLSTMCell(size, name="lstm")
            carry, output = cell((memory[..., :size], memory[..., size:]), inputs)
            updated = jnp.concatenate(carry, axis=-1)
        # A member remembers its own decisions, not the events of others in between.
        return select(deciding, updated, memory), output


class ActorCritic(nn.Module):
    """Only the memory core is scanned over time: all else sees one batch of N rows."""

    space: Space
    layouts: tuple[str, ...]
    architecture: Architecture
    # A user's, in place of the built-in torso.
    network: Adapter | None = None
    # The critic's tower feeds one that is shared with other kinds of member.
    hands_over: bool = False
    # POCA's baseline is wanted for the first member alone.
    one_baseline: bool = False

    @nn.compact
    def __call__(self, inputs: Inputs, with_critic: bool) -> Outputs:
        batch, memory, towers = inputs.first.shape, {}, []
        for index, name in enumerate(self.architecture.towers):
            # A critic's memory must keep up while the actor acts, for the values asked for later.
            if index == 0 or with_critic or name in inputs.memory:
                observation, rows = self._observed(name, inputs)
                features, remembered = self._tower(name, observation, inputs)
                towers.append(features)
                memory.update(remembered)
                if index == 0:
                    heads = self._heads(features, rows, inputs)
        policy = jax.tree.map(lambda x: x.reshape(*batch, -1), heads)
        if not with_critic:
            return Outputs(policy=policy, memory=memory)
        if self.hands_over:
            extras = {"features": towers[-1].reshape(*batch, -1), "inputs": inputs}
            return Outputs(policy=policy, memory=memory, extras=extras)
        value_head = dense(1, 1.0, "value_head")
        if self.architecture.members is None:
            return Outputs(
                policy=policy, value=value_head(towers[-1]).reshape(batch), memory=memory
            )
        critic = TeamCritic(self.architecture, self.one_baseline, name="team_critic")
        value, baseline = critic(towers[-1].reshape(*batch, -1), inputs, value_head)
        return Outputs(policy=policy, value=value, baseline=baseline, memory=memory)

    @nn.nowrap
    def _observed(self, name: str, inputs: Inputs) -> tuple[Observation, Features | None]:
        """Return what one tower's torso sees, and any rows that the action chooses from."""
        observation, real = _merged((inputs.observation, inputs.real_rows), inputs)
        if name == "actor":
            blank = jnp.zeros_like if self.network else lambda _: None
            observation = without_parts(observation, self.architecture.critic_only, blank)
        if not self.architecture.sets:
            return observation, None
        summaries = Summaries(self.space, self.architecture, name == "actor", name=f"{name}_sets")
        return summaries(observation, real)

    @nn.nowrap
    def _heads(self, features: Features, rows: Features | None, inputs: Inputs) -> Heads:
        if (chosen := self.architecture.choose_from) is None or rows is None:
            return inputs.heads(features)
        real = _merged(inputs.real_rows[chosen], inputs)
        return Pointer(self.architecture, name="pointer")(features, rows, real)

    @nn.nowrap
    def _tower(
        self, name: str, observation: Observation, inputs: Inputs
    ) -> tuple[Features, dict[str, Features]]:
        batch, rows = inputs.first.shape, inputs.first.size
        features = self._torso(f"{name}_torso", observation)
        features = jnp.concatenate([features, _merged(inputs.previous, inputs)], axis=-1)
        if name not in inputs.memory:
            return features, {}
        core = nn.scan(Core, variable_broadcast="params", split_rngs={"params": False})
        memory, recalled = core(self.architecture, name=f"{name}_core")(
            inputs.memory[name], features.reshape(*batch, -1), inputs.first, inputs.deciding
        )
        return jnp.concatenate([features, recalled.reshape(rows, -1)], axis=-1), {name: memory}

    @nn.nowrap
    def _torso(self, name: str, observation: Observation) -> Features:
        if (network := self.network) is None:
            return Torso(self.space, self.layouts, self.architecture, name=name)(observation)
        with blamed("network", f"network(observations) -> features{network.custom}"):
            if self.is_initializing():
                params = network.init(self.make_rng("params"), observation)
                self.put_variable("params", name, params)
            apply = functools.partial(network.apply, self.get_variable("params", name))
            features = network.batched(apply)(observation)
        rows = len(jax.tree.leaves(observation)[0])
        if getattr(features, "shape", ())[:-1] != (rows,):
            raise ConfigError(
                f"network must map {rows} observations to one array of features "
                f"[{rows}, F], but returned {jax.tree.map(jnp.shape, features)}"
            )
        return features


def _merged(tree: Tree, inputs: Inputs) -> Tree:
    """Make one axis of the batch's."""
    return jax.tree.map(lambda x: x.reshape(inputs.first.size, *x.shape[inputs.first.ndim :]), tree)


@dataclasses.dataclass(frozen=True)
class BuiltInModel:
    module: ActorCritic

    def initial_memory(self, batch: tuple[int, ...]) -> Memory:
        """Return zeros [*batch, size] for each tower; a feed-forward model's memory is empty."""
        architecture = self.module.architecture
        size = architecture.memory_size * {"none": 0, "gru": 1, "lstm": 2}[architecture.memory]
        towers = architecture.towers if size else ()
        return {name: jnp.zeros((*batch, size), jnp.float32) for name in towers}

    def init(self, key: Key, inputs: Inputs) -> Params:
        return self.module.init(key, inputs, True)["params"]

    def apply(self, params: Params, inputs: Inputs, with_critic: bool) -> Outputs:
        outputs = self.module.apply({"params": params}, inputs, with_critic)
        assert isinstance(outputs, Outputs)
        return outputs
