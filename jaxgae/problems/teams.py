"""Problems for a team, whose members are paid together."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from gymnasium import spaces

from jaxgae.core.records import Record
from jaxgae.core.timestep import TimeStep
from jaxgae.core.types import Key
from jaxgae.envs.parameters import Parameterised, static
from jaxgae.problems.admission import JobSelection

# The steps in which a member of `Sacrifice` may jump.
_CHANCES = 2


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

    observation_names: ClassVar = JobSelection.observation_names
    action_names: ClassVar = JobSelection.action_names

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


class GateState(Record):
    places: jax.Array
    present: jax.Array
    steps: jax.Array


class Sacrifice(Parameterised):
    """A gate opens `delay` steps after the last chance to jam its gears, and a chest lies behind.

    In the first two steps a member may jump into the gears (action 1), and so leaves the game.
    On the last step, action 1 lifts the chest. The team earns 1 if exactly one member jumped and
    all the others lift; there is no other reward. Action 0 waits, and is the only one in between.

    A member observes its random place in the line, the step, and whether the gears are jammed.

    Attributes:
        num_members: The size of the team.
        delay: The number of steps from the last chance to jump to the reward.

    The first member jumps and leaves, and two steps later the second lifts the chest:

    >>> import jax, jax.numpy as jnp
    >>> from jaxgae.envs import Sacrifice
    >>> env = Sacrifice(num_members=2, delay=1)
    >>> state, _ = env.reset(jax.random.key(0))
    >>> for actions in ([1, 0], [0, 0], [0, 1]):
    ...     state, step = env.step(jax.random.key(1), state, jnp.array(actions))
    ...     print(step.present.tolist(), float(step.group_reward))
    [False, True] 0.0
    [False, True] 0.0
    [False, True] 1.0
    """

    num_members: int = static(default=3)
    delay: int = static(default=5)

    observation_names: ClassVar = ("place", "step", "jammed")
    action_names: ClassVar = ("wait", "act")

    def __post_init__(self) -> None:
        self._check_count("num_members")
        self._check_count("delay")

    @property
    def observation_space(self) -> spaces.MultiDiscrete:
        """One member's place in the line, the step, and whether the gears are jammed."""
        return spaces.MultiDiscrete([self.num_members, self._length + 1, 2])

    @property
    def action_space(self) -> spaces.Discrete:
        """One member waits (0), or jumps or lifts (1)."""
        return spaces.Discrete(2)

    def reset(self, key: Key) -> tuple[GateState, TimeStep]:
        """Start with all members present, in a random order."""
        places = jax.random.permutation(key, self.num_members)
        state = GateState(places=places, present=jnp.ones_like(places, bool), steps=jnp.int32(0))
        return state, self._observe(state)

    def step(self, key: Key, state: GateState, action: jax.Array) -> tuple[GateState, TimeStep]:
        """Take the actions of the members who are still present."""
        acts = state.present & (action == 1)
        present = state.present & ~(acts & (state.steps < _CHANCES))
        state = state.replace(present=present, steps=state.steps + 1)
        over = state.steps == self._length
        won = over & (jnp.sum(~present) == 1) & jnp.all(acts == present)
        return state, self._observe(state).replace(group_reward=won, terminated=over)

    @property
    def _length(self) -> int:
        return _CHANCES + self.delay

    def _observe(self, state: GateState) -> TimeStep:
        seen = jnp.broadcast_arrays(state.places, state.steps, ~state.present.all())
        may_act = (state.steps < _CHANCES) | (state.steps == self._length - 1)
        return TimeStep(
            observation=jnp.stack(seen, axis=-1),
            action_mask=jnp.tile(jnp.array([True, may_act]), (self.num_members, 1)),
            present=state.present,
        )
