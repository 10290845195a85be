"""What a checkpoint holds, under which names. docs/architecture.md specifies the format.

Only `_contents` and policies/serialization.py tie those names to the classes in memory.
Changing a name needs a new FORMAT_VERSION, and a reader for the old one such as format_1.py.
"""

import dataclasses
import numbers
from typing import Literal, TypeAlias

from gymnasium import Space

from jaxgae.core import spaces
from jaxgae.core.errors import ConfigError
from jaxgae.learners.state import State
from jaxgae.models.agent import Agent, Discounting
from jaxgae.models.architecture import Architecture
from jaxgae.models.modules import Module
from jaxgae.policies import serialization
from jaxgae.policies.policy import Policy
from jaxgae.policies.serialization import Contents
from jaxgae.storage import format_1, store
from jaxgae.storage.folder import Row, RunFolder

_MISFIT = "the checkpoint does not fit this run"
Step: TypeAlias = int | Literal["best"] | None
NO_BEST = "has no best policy, since it was not evaluated while it trained: set eval.every"


def _learned_contents(state: State) -> Contents:
    return {
        **serialization.policy_contents(state.weights),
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


def taken(
    step: int,
    agent: Agent,
    states: State,
    slots: range,
    failures: list[str | None],
    discounting: Discounting | None = None,
) -> "Checkpoint":
    """Return the states in `slots` as a folder would hold them."""
    named = serialization.named({**_contents(states), "discounting": discounting})
    arrays = {name: array[slots.start : slots.stop] for name, array in named.items()}
    description = {
        "step": step,
        "num_seeds": len(slots),
        **serialization.describe(agent, discounting),
        "failures": failures,
    }
    return Checkpoint(description, arrays, serialization.joined)


def save(folder: RunFolder, checkpoint: "Checkpoint") -> None:
    store.save(folder, checkpoint.step, checkpoint.description, checkpoint.arrays)


def last_good(folder: RunFolder) -> "Checkpoint":
    """Return the newest checkpoint that is whole, in today's format."""
    return _upgraded(*store.last_good(folder))


def at(folder: RunFolder, step: int) -> "Checkpoint":
    return _upgraded(*store.at(folder, step))


def _upgraded(description: store.Description, arrays: store.Arrays) -> "Checkpoint":
    if description["format_version"] == 1:
        return Checkpoint(*format_1.upgraded(description, arrays), format_1.joined)
    return Checkpoint(description, arrays, serialization.joined)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    description: store.Description
    arrays: store.Arrays
    join: serialization.Join

    @property
    def step(self) -> int:
        return self.description["step"]

    @property
    def failures(self) -> list[str | None]:
        """Why each seed stopped early, or None."""
        return self.description["failures"]

    @property
    def architecture(self) -> Architecture:
        return serialization.architecture_of(self.description)

    @property
    def kinds(self) -> list[list[str]] | None:
        return serialization.stored_kinds(self.description)

    @property
    def num_envs(self) -> int:
        return self.arrays["episodes.return"].shape[1]

    def space(self, kind: str) -> Space:
        return spaces.from_json(self.description[f"{kind}_space"])

    def check_parts(self, network: Module, model: Module) -> None:
        serialization.check_parts(self.description, network, model, "run")

    def states(self, template: State, episodes: bool) -> State:
        """Fill states with a leading seed axis. Without `episodes`, only with what was learned."""
        contents = _contents if episodes else _learned_contents
        return serialization.filled(template, contents, self.arrays, _MISFIT, self.join)

    def policy(self, seed_index: int, network: Module = None, model: Module = None) -> Policy:
        self.check_parts(network, model)
        _check_seed_index(seed_index, self.description["num_seeds"])
        agent = serialization.agent_of(self.description, network, model)
        arrays = {name: array[seed_index] for name, array in self.arrays.items()}
        weights = serialization.weights_of(agent, arrays, _MISFIT, self.join)
        return Policy(agent, weights, serialization.discounting_of(self.description, arrays))


def best_rows(rows: list[Row]) -> dict[int, Row]:
    """Return, by seed, the row of the log that marks its best evaluation."""
    return {row["seed"]: row for row in rows if row.get("eval.best")}


def chosen(folder: RunFolder, step: Step, seed_index: int = 0) -> Checkpoint:
    if step is None:
        return last_good(folder)
    if isinstance(step, numbers.Integral) and not isinstance(step, bool):
        return at(folder, int(step))
    if step != "best":
        raise ConfigError(f'step must be a whole number or "best", not {step!r}')
    config = folder.read_config()
    _check_seed_index(seed_index, config["num_seeds"])
    # The log is written first, so its last row may be waiting for its checkpoint.
    newest = max((int(path.name) for path in store.checkpoints(folder)), default=0)
    if not (row := best_rows(folder.read_metrics(newest)).get(config["seed"] + seed_index)):
        raise ConfigError(f"{folder.path} {NO_BEST}")
    return at(folder, row["step"])


def _check_seed_index(seed_index: int, count: int) -> None:
    if not 0 <= seed_index < count:
        raise ConfigError(f"seed_index is {seed_index}, but the run has {count} seed(s)")
