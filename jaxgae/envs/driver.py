"""The one way in which a rollout steps a batch of environments, of whatever kind."""

import abc
import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Self

import jax
import numpy as np

from jaxgae.core import spaces
from jaxgae.core.errors import ConfigError
from jaxgae.core.spec import Spec
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import (
    Action,
    EnvParameters,
    EnvState,
    Heads,
    Info,
    Key,
    Noise,
    Numbers,
    PyTree,
    Tree,
)


class Sharing:
    """Each machine steps its own rows of a batch, and all get every row. This one is alone."""

    machines = 1

    def each(self, num_envs: int) -> int:
        """Return how many of a run's environments a machine has."""
        if num_envs % self.machines:
            raise ConfigError(
                f"{self.machines} machines cannot share {num_envs} simulators evenly: make "
                f"env.num_envs a multiple of {self.machines}"
            )
        return num_envs // self.machines

    def own(self, tree: Tree, axis: int = 0) -> Tree:
        """Return this machine's rows."""
        return tree

    def joined(self, tree: Tree, axis: int = 0) -> Tree:
        """Return the rows of all machines, given this one's."""
        return tree

    def as_on_first(self, tree: Tree) -> Tree:
        """Return the first machine's arrays, since unlike processors round differently."""
        return tree

    def told(self, news: PyTree) -> list[PyTree]:
        """Return what each machine has to say, in JSON's types."""
        return [news]

    def narrowed(self, explore: Callable[[Heads], Heads]) -> Callable[[Heads], Heads]:
        """Fit a function of the whole batch's policy to this machine's rows."""
        return explore

    def together(self) -> contextlib.AbstractContextManager[None]:
        """If any machine fails inside, all raise the same error, and so stay in step."""
        return contextlib.nullcontext()


ALONE = Sharing()


class Driver(abc.ABC):
    """Steps B environments that reset themselves. Masks are flat, and all arrays lead with B.

    What is written here suits environments that are stepped from Python, in one process.

    Attributes:
        compiled: The methods are pure JAX.
        parameters: The environment's numeric parameters, by name.
        identity: Equal for two drivers that give the same programs, or None if that is unknown.
    """

    spec: Spec
    num_envs: int
    parameters: EnvParameters
    identity: Hashable
    compiled = False
    compiler_effort = 1
    sharing = ALONE

    # Stepping

    @abc.abstractmethod
    def reset(self, key: Key) -> tuple[EnvState, TimeStep]: ...

    @abc.abstractmethod
    def send(self, state: EnvState, action: Action, noise: Noise) -> PyTree:
        """Start a step, and return what `receive` needs to finish it."""

    @abc.abstractmethod
    def receive(self, pending: PyTree) -> tuple[EnvState, TimeStep, TimeStep]:
        """Return the new state, the step, and what the next decision sees.

        Where an episode ended, the step has its final observation and the other a new start.
        """

    @abc.abstractmethod
    def example(self) -> TimeStep:
        """Return a step [B] of zeros."""

    @abc.abstractmethod
    def render(self, state: EnvState) -> Numbers:
        """Return the first environment's picture [height, width, 3], or None."""

    def noise(self, step_keys: Key, reset_keys: Key) -> Noise:
        """Turn keys [T] into all the randomness that one environment needs for T steps."""
        return None

    def scan(self, step: Callable, carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        """Repeat a function that sends and receives, with the meaning of `jax.lax.scan`."""
        return self.on_own_rows(functools.partial(_python_scan, step), carry, inputs)

    def cond(self, flag: jax.Array, if_true: Callable, if_false: Callable) -> PyTree:
        """Call one of two functions that may reset, with the meaning of `jax.lax.cond`."""
        return if_true() if self.sharing.as_on_first(flag) else if_false()

    # Variants of a JAX environment's driver

    def using(self, parameters: EnvParameters) -> Self:
        """Return this driver with other values, which may be traced, for its parameters."""
        return self

    def draw_pool(self, key: Key) -> PyTree:
        """Return the starts that all of a rollout's episodes choose from, if there are such."""
        return None

    def with_pool(self, pool: PyTree) -> Self:
        """Return this driver with those starts."""
        return self

    def resized(self, num_envs: int) -> Self:
        """Return this driver with up to that many environments, if more cost nothing to make."""
        return self

    def flops(self) -> float:
        """Return XLA's count of the arithmetic in a step of one environment."""
        return 0

    def has_changed(self) -> bool:
        """Whether the user's environment now computes something else than programs were told."""
        return False

    # What simulators need, since they keep their state themselves

    def use(self, index: int) -> None:
        """Direct `reset` and `send` to one seed's environments."""
        return None

    def discard(self) -> None:
        """Close the last environments that `use` made, so that it makes new ones."""
        return None

    def has_lost_episodes(self) -> bool:
        """Whether the seed's environments need a reset, since a process that held some has died."""
        return False

    def snapshot(self) -> object:
        """Return what a user's instance holds now, if other environments are copies of it."""
        return None

    def expose_info(self, keys: Sequence[str] = (), summed: Sequence[str] = ()) -> None:
        """Fill `TimeStep.info` from now on."""
        return None

    def info_keys(self, wanted: Sequence[str], play: Callable[[], object]) -> set[str]:
        """Return the keys of the numbers in `info`. If they may vary, those seen during `play`."""
        return set(self.spec.info)

    def overhear(self, heard: Sequence[list[Info]]) -> None:
        """At each step, give the first environments' lists what `TimeStep.info` lacks."""
        return None

    def check_readings(self, suspects: Sequence[str] = ()) -> None:
        """Refuse observations whose differences so far were lost in float32.

        JAX never has the exact values, so there the parts that are `suspects` are refused.
        """
        for name in suspects:
            raise ConfigError(
                f"{spaces.part(name)} is large and has hardly varied, so float32 loses its "
                "differences: subtract a fixed offset in the environment"
            )

    def rehearsal(self) -> contextlib.AbstractContextManager[None]:
        """Meanwhile, steps and resets leave the environments alone."""
        return contextlib.nullcontext()

    def on_own_rows(self, loop: Callable, carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        """Run a scan on this machine's rows of `carry` [B] and `inputs` [T, B], and return all."""
        return loop(carry, inputs)

    def staggered_shares(self) -> list[slice]:
        """Return each worker's environments, if from here on `exchange` can step them."""
        return []

    def exchange(self, actions: Mapping[int, Action]) -> dict[int, tuple[TimeStep, TimeStep]]:
        """Start a step in the workers that get actions, and wait until any is done with one.

        For each that is, return what `receive` gives of its environments.
        """
        raise NotImplementedError

    def close(self) -> None:
        return None


def _python_scan(step: Callable, carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
    """Do what `jax.lax.scan` does, with NumPy rows in and NumPy arrays out."""
    leaves, structure = jax.tree.flatten(jax.device_get(inputs))
    rows = []
    for row in zip(*leaves, strict=True):
        carry, output = step(carry, jax.tree.unflatten(structure, row))
        rows.append(output)
    return carry, stacked_rows(rows)


def stacked_rows(rows: Sequence[Tree]) -> Tree:
    """Stack trees of one structure, on the host."""
    structure, columns = jax.tree.structure(rows[0]), zip(*map(jax.tree.leaves, rows), strict=True)
    return jax.tree.unflatten(structure, [np.array([*map(np.asarray, x)]) for x in columns])
