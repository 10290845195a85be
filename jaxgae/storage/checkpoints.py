"""What a checkpoint holds, under which names. docs/runs.md specifies the format.

Only `_contents` ties those names to the classes in memory. Changing a name needs a new
FORMAT_VERSION, and a reader for the old one such as format_1.py.
"""

import dataclasses
from collections.abc import Callable, Sequence
from urllib.parse import quote

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space

from jaxgae.core import spaces
from jaxgae.core.errors import ConfigError
from jaxgae.core.records import as_keys, is_key
from jaxgae.core.types import Numbers, PyTree, Tree
from jaxgae.learners.state import State
from jaxgae.models.agent import Agent, Weights
from jaxgae.models.architecture import Architecture, Conventions
from jaxgae.policies.policy import Policy
from jaxgae.storage import format_1, store
from jaxgae.storage.folder import RunFolder

Contents = dict[str, PyTree]


def _policy_contents(weights: Weights) -> Contents:
    own = weights.statistics
    return {
        "params": weights.params,
        "statistics": own and {"mean": own.mean, "variance": own.variance, "batches": own.batches},
        "value_units": {"scale": weights.units.scale, "offset": weights.units.offset},
    }


def _learned_contents(state: State) -> Contents:
    return {
        **_policy_contents(state.weights),
        "optimizer": state.optimizer,
        "shared": state.shared,
        "iteration": state.iteration,
        "key": state.key,
    }


def _contents(state: State) -> Contents:
    context = state.position.context
    return {
        **_learned_contents(state),
        "per_environment": state.per_environment,
        "episodes": state.episode_totals,
        "env": state.position.env,
        "context": {
            "observation": context.observation,
            "action_mask": context.action_mask,
            "first": context.first,
            "memory": context.memory,
            "previous": context.previous,
            "present": context.present,
            "deciding": context.deciding,
        },
    }


def save(
    folder: RunFolder,
    step: int,
    agent: Agent,
    states: State,
    slots: range,
    failures: list[str | None],
) -> None:
    """Store the states in `slots`."""
    arrays = {
        _name(path): np.asarray(_bits(leaf))[slots.start : slots.stop]
        for path, leaf in jax.tree.leaves_with_path(_contents(states))
        if leaf.size  # Orbax refuses empty arrays.
    }
    description = {
        "step": step,
        "num_seeds": len(slots),
        "observation_space": spaces.to_json(agent.observation_space),
        "action_space": spaces.to_json(agent.actions.space),
        "architecture": dataclasses.asdict(agent.architecture),
        "own_network": agent.has_own_network,
        "own_model": agent.has_own_model,
        "failures": failures,
    }
    store.save(folder, step, description, arrays)


def last_good(folder: RunFolder) -> "Checkpoint":
    """Return the newest checkpoint that is whole, in today's format."""
    return _upgraded(*store.last_good(folder))


def at(folder: RunFolder, step: int) -> "Checkpoint":
    return _upgraded(*store.at(folder, step))


def _upgraded(description: store.Description, arrays: store.Arrays) -> "Checkpoint":
    if description["format_version"] == 1:
        return Checkpoint(*format_1.upgraded(description, arrays), format_1.joined)
    return Checkpoint(description, arrays, _joined)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    description: store.Description
    arrays: store.Arrays
    join: Callable[[Sequence[str]], str]

    @property
    def step(self) -> int:
        return self.description["step"]

    @property
    def failures(self) -> list[str | None]:
        """Why each seed stopped early, or None."""
        return self.description["failures"]

    @property
    def architecture(self) -> Architecture:
        fields: store.Description = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in self.description["architecture"].items()
        }
        return Architecture(conventions=Conventions(**fields.pop("conventions")), **fields)

    @property
    def num_envs(self) -> int:
        return self.arrays["episodes.return"].shape[1]

    def space(self, kind: str) -> Space:
        return spaces.from_json(self.description[f"{kind}_space"])

    def check_parts(self, network: nn.Module | None, model: nn.Module | None) -> None:
        for name, given in (("network", network), ("model", model)):
            if self.description[f"own_{name}"] != (given is not None):
                raise ConfigError(
                    f"this run was trained with its own {name}: pass it as {name}="
                    if given is None
                    else f"this run was trained with the built-in {name}: leave {name}= out"
                )

    def states(self, template: State, episodes: bool) -> State:
        """Fill states with a leading seed axis. Without `episodes`, only with what was learned."""
        return self._filled(template, _contents if episodes else _learned_contents, self.arrays)

    def policy(
        self, seed_index: int, network: nn.Module | None = None, model: nn.Module | None = None
    ) -> Policy:
        self.check_parts(network, model)
        if not 0 <= seed_index < (count := self.description["num_seeds"]):
            raise ConfigError(f"seed_index is {seed_index}, but the run has {count} seed(s)")
        agent = Agent(
            self.space("observation"),
            self.space("action"),
            self.architecture,
            network,
            model,
        )
        arrays = {name: array[seed_index] for name, array in self.arrays.items()}
        template = jax.eval_shape(agent.init, jax.random.key(0))
        return Policy(agent, self._filled(template, _policy_contents, arrays))

    def _filled(
        self, template: Tree, contents: Callable[[Tree], Contents], arrays: store.Arrays
    ) -> Tree:
        """Replace the leaves that `contents` names, refusing any arrays that do not fit them."""
        leaves, structure = jax.tree.flatten(template)
        places = contents(jax.tree.unflatten(structure, range(len(leaves))))
        unused = {name for name in arrays if name.partition(".")[0] in places}
        for path, index in jax.tree.leaves_with_path(places):
            unused.discard(name := _name(path, self.join))
            leaves[index] = _like(leaves[index], name, arrays.get(name))
        if unused:
            raise ConfigError(f"the checkpoint does not fit this run, which lacks {min(unused)}")
        return jax.tree.unflatten(structure, leaves)


def _like(leaf: jax.Array, name: str, array: Numbers) -> jax.Array:
    if not leaf.size:
        return jnp.zeros(leaf.shape, leaf.dtype)
    if array is None:
        raise ConfigError(f"the checkpoint does not fit this run: it lacks {name}")
    array = as_keys(array, leaf) if is_key(leaf) else array
    if array.shape != leaf.shape:
        raise ConfigError(
            f"the checkpoint does not fit this run: {name} has shape {array.shape} "
            f"instead of {leaf.shape}"
        )
    return array if is_key(leaf) else jax.device_put(array.astype(leaf.dtype))


def _bits(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def _joined(parts: Sequence[str]) -> str:
    # The names become paths inside Orbax's store, and users choose the keys of Dict spaces.
    return ".".join(quote(part, safe="").replace(".", "%2E") for part in parts)


def _name(path: jax.tree_util.KeyPath, join: Callable[[Sequence[str]], str] = _joined) -> str:
    return join([jax.tree_util.keystr((key,), simple=True) for key in path])
