"""The record that every environment returns."""

import dataclasses

from jaxgae.core.records import Record
from jaxgae.core.types import Flags, Info, Mask, Numbers, Observation

# A compiled step cannot raise. It takes this duration if casting its observation changed a value.
LOSSY_CAST = -(2.0**100)


class TimeStep(Record):
    """What one environment reports after `reset` or `step`.

    Attributes:
        observation: The state that the step led to, as a member of `observation_space`.
        reward: The step's plain, undiscounted total.
        duration: The time that the step took: any finite number >= 0.
        terminated: The episode is over and nothing more can be earned.
        truncated: The episode was cut short, so the value of `observation` still counts.
        action_mask: The choices allowed next (True is allowed), in the action space's tree.
        reward_parts: [K] payments that make up `reward`, where a step has several. The learner
            counts sum(gamma ** offset * part).
        reward_offsets: [K] time from the decision to each payment.
        reward_spans: [K] time over which each payment is spread evenly, starting at its offset.
            None means that each is paid at once.
        group_reward: For a team, what the step paid to all members together.
        present: [A] which members are in the team now. None means all.
        deciding: [A] which of them must choose their next action now. None means all.
        truncated_members: [A] who has just left only because of a limit, and so, as after
            `truncated`, keeps the value of its `observation`. None means nobody.
        info: Further arrays by name, the same ones on every step. `env.report`, constraints,
            transforms, losses and learners get them; a policy does not. What `reset` gives here is
            ignored.

    A team of A members puts a leading member axis on observation, reward and action mask. Its
    duration and its two flags are the whole team's.

    >>> import jaxgae
    >>> step = jaxgae.TimeStep(observation=0, reward=3.0, duration=2.5, info={"late": 1})
    >>> step.replace(terminated=True).duration
    2.5
    """

    observation: Observation
    reward: Numbers = 0.0
    duration: Numbers = 1.0
    terminated: Numbers = False
    truncated: Numbers = False
    action_mask: Mask = None
    reward_parts: Numbers = None
    reward_offsets: Numbers = None
    reward_spans: Numbers = None
    group_reward: Numbers = None
    present: Flags = None
    deciding: Flags = None
    truncated_members: Flags = None
    info: Info = dataclasses.field(default_factory=dict)


def numbered(name: str, amounts: Numbers) -> Info:
    """Return the entries of `amounts` as `name_1`, `name_2` and so on."""
    return {f"{name}_{index + 1}": amounts[index] for index in range(len(amounts))}
