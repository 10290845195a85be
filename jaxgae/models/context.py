"""What an agent knows at a decision, and what it makes of it."""

import jax

from jaxgae.core.records import Record, select
from jaxgae.core.types import Action, Flags, FlatMask, Memory, Numbers, Observation, PyTree, Sample


class Context(Record):
    """All that an agent knows at a decision.

    `memory` and `previous` are as the last step left them; where `first` marks the start of an
    episode, the agent clears them itself. `previous` holds the inputs that the architecture asks
    for, among "action", "reward" and "duration".

    For a team every array has a member axis, `previous` describes all the time since a member's own
    last decision, and `first` lasts until its first. Only a team has `present` and `deciding`, and
    only an environment with filler rows has `real`.
    """

    observation: Observation
    action_mask: FlatMask
    first: Numbers
    memory: Memory
    previous: dict[str, PyTree]
    present: Flags = None
    deciding: Flags = None
    real: Flags = None

    @property
    def observed(self) -> Flags:
        """Where the observation counts."""
        return self.real if self.present is None else self.present

    @property
    def decided(self) -> Flags:
        """Where an action is chosen."""
        return self.real if self.deciding is None else self.deciding

    def blanked(self) -> "Context":
        """Blank whatever an environment left in slots that do not count, which may be NaN."""
        if self.observed is None:
            return self
        mask = self.action_mask
        return self.replace(
            observation=select(self.observed, self.observation),
            action_mask=None if mask is None else mask | ~self.decided[..., None],
        )


class Choice(Record):
    """An action, its log-probability under the way it was chosen (0 if greedy), and the memory.

    `sample` is the raw draw that `log_prob` scores. Only a rollout keeps it.
    """

    action: Action
    log_prob: jax.Array
    memory: Memory
    sample: Sample = ()
