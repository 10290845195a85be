"""Several servers, each on its own clock, paid only as a team."""

import jax
import jax.numpy as jnp
from gymnasium import spaces

from jaxgae.core.records import Record
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Key
from jaxgae.envs.parameters import Parameterised, static
from jaxgae.problems.job_selection import JobSelection


class CrewState(Record):
    """For each server: the offer that it saw last, its next one, and the time until that."""

    offer: jax.Array
    next_offer: jax.Array
    wait: jax.Array


class JobCrew(Parameterised):
    """Independent JobSelection servers. A step lasts until any of them gets its next offer.

    A busy server goes on observing the offer that it answered last. The info is that of
    JobSelection, summed over the crew.

    Attributes:
        num_members: The number of servers.
        server: The problem that each of them faces.

    Of two servers, the first takes a long job. The team is paid, and only the second decides next:

    >>> import jax, jax.numpy as jnp
    >>> from jaxgae.envs import JobCrew, JobSelection
    >>> server = JobSelection(probabilities=[1], pay=[4], work_times=[100])
    >>> env = JobCrew(num_members=2, server=server)
    >>> state, _ = env.reset(jax.random.key(0))
    >>> _, step = env.step(jax.random.key(1), state, jnp.array([1, 0]))
    >>> float(step.group_reward), step.deciding.tolist()
    (4.0, [False, True])
    """

    num_members: int = static(default=4)
    server: JobSelection = JobSelection()

    def __post_init__(self) -> None:
        self._check_count("num_members")
        if isinstance(self.server, dict):
            self._store("server", JobSelection(**self.server))

    @property
    def observation_space(self) -> spaces.Discrete:
        """The type of one server's offer."""
        return self.server.observation_space

    @property
    def action_space(self) -> spaces.Discrete:
        """One server rejects (0) or accepts (1)."""
        return self.server.action_space

    def reset(self, key: Key) -> tuple[CrewState, TimeStep]:
        """Start with every server idle and facing an offer."""
        offer, alone = jax.vmap(self.server.reset)(jax.random.split(key, self.num_members))
        state = CrewState(offer=offer, next_offer=offer, wait=jnp.zeros(self.num_members))
        info = jax.tree.map(jnp.sum, alone.info)
        return state, TimeStep(observation=offer, deciding=state.wait == 0, info=info)

    def step(self, key: Key, state: CrewState, action: jax.Array) -> tuple[CrewState, TimeStep]:
        """Take the actions of the deciding servers alone, and wait for the next to be due."""
        deciding, keys = state.wait == 0, jax.random.split(key, self.num_members)
        drawn, alone = jax.vmap(self.server.step)(keys, state.offer, action)
        next_offer = jnp.where(deciding, drawn, state.next_offer)
        wait = jnp.where(deciding, alone.duration, state.wait)
        duration = wait.min()
        due = wait == duration
        offer = jnp.where(due, next_offer, state.offer)
        wait = jnp.where(due, 0, wait - duration)
        return CrewState(offer=offer, next_offer=next_offer, wait=wait), TimeStep(
            observation=offer,
            group_reward=alone.reward.sum(where=deciding),
            duration=duration,
            deciding=wait == 0,
            info={key: amounts.sum(where=deciding) for key, amounts in alone.info.items()},
        )
