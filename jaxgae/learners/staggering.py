"""The one rollout, with each worker process taking its steps at its own pace."""

import functools

import jax
import numpy as np

from jaxgae.core.types import Noise, Tree
from jaxgae.envs.driver import Driver
from jaxgae.envs.simulators.driver import SimulatorDriver
from jaxgae.learners.collecting import Actor, Collector, Position
from jaxgae.learners.rollout import Rollout

# Some environments, or those at one step.
Place = slice | tuple[int, slice]


class StaggeredCollector(Collector):
    """Workers wait for each other only at the end of a rollout, and give the very same rows.

    Timing cannot reach a result: the policy always runs on the whole batch, each environment keeps
    its row and its own noise, and only the rows that were due are used.
    """

    def _repeat(
        self, driver: Driver, actor: Actor, position: Position, noise: Noise
    ) -> tuple[Position, Rollout]:
        assert isinstance(driver, SimulatorDriver)
        actor = actor[0], driver.sharing.narrowed(actor[1])
        if len(shares := driver.staggered_shares()) < 2:
            return super()._repeat(driver, actor, position, noise)
        loop = functools.partial(self._staggered, driver, shares, actor)
        return driver.on_own_rows(loop, position, noise)

    def _staggered(
        self,
        driver: SimulatorDriver,
        shares: list[slice],
        actor: Actor,
        position: Position,
        noise: Noise,
    ) -> tuple[Position, Rollout]:
        context, noise = jax.tree.map(np.array, (position.context, noise[0]))
        current = jax.tree.map(lambda x: x[0].copy(), noise)
        choice = jax.tree.map(np.array, self._decide(actor, context, current))
        taken, due, rollout = [0] * len(shares), [*range(len(shares))], None
        while min(taken) < self._steps:
            done, *steps = driver.exchange(choice.action, due)
            following, rows = self._recorded(context, choice, None, *steps)
            rollout = rollout or _room_for(rows, self._steps)
            _copy(rows, rollout, [(shares[i], (taken[i], shares[i])) for i in done])
            _copy(following.context, context, [(shares[i], shares[i]) for i in done])
            for index in done:
                taken[index] += 1
            if due := [index for index in done if taken[index] < self._steps]:
                _copy(noise, current, [((taken[i], shares[i]), shares[i]) for i in due])
                chosen = self._decide(actor, context, current)
                _copy(chosen, choice, [(shares[i], shares[i]) for i in due])
        assert rollout
        return Position(env=None, context=context), rollout


def _room_for(rows: Tree, steps: int) -> Tree:
    return jax.tree.map(lambda x: np.empty((steps, *x.shape), x.dtype), rows)


def _copy(source: Tree, target: Tree, moves: list[tuple[Place, Place]]) -> None:
    """By slices, since a worker is waiting and masks take several times as long."""
    for new, old in zip(jax.tree.leaves(source), jax.tree.leaves(target), strict=True):
        for start, end in moves:
            old[end] = new[start]
