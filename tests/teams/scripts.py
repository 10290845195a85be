"""One scripted team, written for JAX and for PettingZoo.

Member 0 leaves on step 2, member 1 stays, and member 2 joins on step 1. Step n lasts n, pays the
group 10 n and each member n + its action. Member 1 decides only after even steps, and may not
choose 1 after step 2. The team is interrupted after step 4. Absent slots hold `junk`.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from jaxgae import TimeStep


def present_after(count):
    return [count < 2, count >= 0, count >= 1]


def deciding_after(count):
    return [count >= 0, count % 2 == 0, count >= 0]


@dataclasses.dataclass
class JaxTeam:
    junk: float = np.nan
    terminates: bool = False
    num_members = 3
    observation_space = spaces.Box(0, 30, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, key):
        return 0, self._seen(0)

    def step(self, key, count, action):
        paid, count = jnp.array(present_after(count)), count + 1
        return count, self._seen(count).replace(
            reward=jnp.where(paid, count + action, jnp.where(count == 1, 0, self.junk)),
            group_reward=10 * count,
            duration=count,
            terminated=(count == 4) & self.terminates,
            truncated=count == 4,
        )

    def _seen(self, count):
        present = jnp.array(present_after(count))
        shown = present | jnp.array(present_after(count - 1))
        return TimeStep(
            observation=jnp.where(shown, 10 * jnp.arange(3) + count, self.junk)[:, None],
            action_mask=jnp.ones((3, 2), bool).at[1, 1].set(count != 2) & present[:, None],
            present=present,
            deciding=jnp.array(deciding_after(count)),
        )


class ZooTeam(ParallelEnv):
    possible_agents = ("a", "b", "c")

    def __init__(self, terminates=False, spoil=None):
        self.terminates, self.spoil = terminates, spoil

    def observation_space(self, agent):
        return JaxTeam.observation_space

    def action_space(self, agent):
        return JaxTeam.action_space

    def reset(self, seed=None, options=None):
        self.count, self.agents = 0, ["a", "b"]
        return self._seen(self.agents)

    def step(self, actions):
        assert list(actions) == self.agents
        self.count += 1
        before, over = self.agents, self.count == 4
        staying = [
            name for name, here in zip("abc", present_after(self.count), strict=True) if here
        ]
        reported = sorted({*before, *staying})
        self.agents = [] if over else staying
        observations, infos = self._seen(reported)
        for info in infos.values():
            info.update(d_ts=self.count, group_reward=10 * self.count)
        if self.spoil and self.count == 3:
            self.spoil(observations, infos)
        rewards = {name: self.count + actions[name] for name in before}
        ended = {name: name not in staying or (over and self.terminates) for name in reported}
        return observations, rewards, ended, dict.fromkeys(reported, over), infos

    def _seen(self, names):
        observations, infos = {}, {}
        for name in names:
            index = "abc".index(name)
            observations[name] = np.array([10 * index + self.count], np.float32)
            infos[name] = {
                "deciding": deciding_after(self.count)[index],
                "action_mask": np.array([1, (index, self.count) != (1, 2)], np.int8),
            }
        return observations, infos


parallel_env = ZooTeam
