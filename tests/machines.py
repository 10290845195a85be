"""A simulator and a learner for runs on several machines."""

from pathlib import Path

import jax
import jax.numpy as jnp

import jaxgae
from tests.scripted import Scripted


class Located(Scripted):
    """Notes its seeds under its machine's number. The first to find a file `fail-N` raises."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.machine = Path(folder), jax.process_index()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            with (self.folder / f"seeds-{self.machine}").open("a") as file:
                print(seed, file=file)
        return super().reset(seed=seed)

    def step(self, action):
        if self.steps == 10 and (order := self.folder / f"fail-{self.machine}").exists():
            order.unlink()
            raise KeyError("broken")
        observation, *rest, info = super().step(action)
        # A key that only one machine reports.
        more = {"second": 1} if self.machine else {}
        return observation * self.np_random.random(1, "f"), *rest, info | more


class Leaning(jaxgae.Learner):
    """Each environment leans to the first action by an amount of its own."""

    def init(self, state):
        return state.replace(per_environment=jnp.linspace(-3, 3, self.setup.settings.num_envs))

    def explore(self, state, policy):
        return jax.tree.map(lambda x: x.at[:, 0].add(state.per_environment), policy)

    def learn(self, state, rollout):
        def objective(params):
            outputs = self.outputs(state.replace(params=params), rollout)
            return -rollout.mean(outputs.log_prob * rollout.timestep.reward), {}

        return self.descend(state, objective)
