"""Solving a problem and scoring a policy: the arguments, their checks and the result."""

import dataclasses
import math

import numpy as np
from numpy.typing import ArrayLike

from jaxgae.core.numbers import number
from jaxgae.exact.linear_program import Constraints, constrained_policy, read_limits
from jaxgae.exact.policy_iteration import SAME_RATE, Worth, best_policy, worth_of
from jaxgae.exact.tables import (
    SUM_TOLERANCE,
    Steps,
    Tables,
    as_floats,
    expected_figures,
    expected_steps,
)

_LONGEST_WAIT = 1e13


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Solution:
    """A policy and what it earns.

    Attributes:
        policy: [S] actions, or [S, A] probabilities where `evaluate` was given those or `solve`
            was given constraints.
        values: [S] expected discounted returns; under the average objective, relative values
            that are 0 in state 0.
        reward_rate: Long-run reward per unit of time; None under the discounted objective.
        info: The long-run amount per unit of time of each figure in `Tables.info`, under either
            objective. It is NaN where that depends on the starting state.

    Earning 1 at every unit of time is worth 1 / (1 - gamma), or 1 per unit of time:

    >>> from jaxgae import exact
    >>> tables = exact.Tables(transitions=[[[1]]], rewards=1)
    >>> discounted = exact.solve(tables, gamma=0.9)
    >>> round(float(discounted.values[0]), 3), discounted.reward_rate
    (10.0, None)
    >>> average = exact.solve(tables, objective="average")
    >>> average.values.tolist(), round(average.reward_rate, 3)
    ([0.0], 1.0)
    """

    policy: np.ndarray
    values: np.ndarray
    reward_rate: float | None
    info: dict[str, float] = dataclasses.field(default_factory=dict)


def solve(
    tables: Tables,
    *,
    objective: str = "discounted",
    gamma: float | None = None,
    discount_rate: float | None = None,
    constraints: Constraints | None = None,
) -> Solution:
    """Find a policy that is optimal from every state.

    Args:
        tables: The problem.
        objective: "discounted", which takes one of `gamma` and `discount_rate`, or "average".
        gamma: The discount over one unit of time, in [0, 1).
        discount_rate: -ln(gamma).
        constraints: Limits per unit of time on figures of `tables.info`, such as
            `{"late": {"at_most": 0.05}}`; `at_least` is the other side. They need the average
            objective, and make the policy [S, A] probabilities, as the optimum may be random.

    Raises:
        ValueError: The best reward rate depends on the starting state, it pays to loop for ever
            in no time, or no stationary policy attains the optimum within the constraints.

    Action 0 pays 2 and takes 1; action 1 pays 6 and takes 4. Only per step is the second better:

    >>> from jaxgae import exact
    >>> tables = exact.Tables(transitions=[[[1]], [[1]]], rewards=[[2], [6]], durations=[[1], [4]])
    >>> best = exact.solve(tables, objective="average")
    >>> best.policy.tolist(), round(best.reward_rate, 3)
    ([0], 2.0)
    >>> exact.solve(tables.per_step(), objective="average").policy.tolist()
    [1]

    To finish 0.125 long jobs in a unit of time, half of all time must go on them:

    >>> import dataclasses
    >>> tables = dataclasses.replace(tables, info={"long": [[0], [1]]})
    >>> best = exact.solve(tables, objective="average", constraints={"long": {"at_least": 0.125}})
    >>> best.policy.round(3).tolist(), round(best.reward_rate, 3), round(best.info["long"], 3)
    ([[0.8, 0.2]], 1.75, 0.125)
    """
    rate = _discount_rate(objective, gamma, discount_rate)
    steps = expected_steps(tables, rate)
    figures = expected_figures(tables, steps)
    if limits := read_limits({} if constraints is None else constraints, figures):
        if rate:
            raise ValueError("constraints limit long-run rates, so they need objective='average'")
        return evaluate(
            tables, constrained_policy(steps, tables.allowed, limits), objective="average"
        )
    policy, worth = best_policy(steps, tables.allowed, discounted=rate > 0)
    info = _figure_rates(figures, steps, _action_probabilities(policy, tables))
    return _solution(policy, worth, steps.taking(policy), rate, info)


def evaluate(
    tables: Tables,
    policy: ArrayLike,
    *,
    objective: str = "discounted",
    gamma: float | None = None,
    discount_rate: float | None = None,
) -> Solution:
    """Score `policy`, given as [S] actions or [S, A] probabilities. Keywords are as in `solve`.

    Raises:
        ValueError: The reward rate depends on the starting state, or the policy loops for ever
            in no time.

    Action 1 alone earns 6 / 4. An even mix earns (2 + 6) / (1 + 4), not the mean of the two rates:

    >>> from jaxgae import exact
    >>> tables = exact.Tables(transitions=[[[1]], [[1]]], rewards=[[2], [6]], durations=[[1], [4]])
    >>> round(exact.evaluate(tables, [1], objective="average").reward_rate, 3)
    1.5
    >>> round(exact.evaluate(tables, [[0.5, 0.5]], objective="average").reward_rate, 3)
    1.6
    """
    rate = _discount_rate(objective, gamma, discount_rate)
    steps, chances = expected_steps(tables, rate), _action_probabilities(policy, tables)
    chain = steps.under(chances)
    worth = worth_of(chain, discounted=rate > 0)
    info = _figure_rates(expected_figures(tables, steps), steps, chances)
    return _solution(np.array(policy), worth, chain, rate, info)


def _figure_rates(
    figures: dict[str, np.ndarray], steps: Steps, chances: np.ndarray
) -> dict[str, float]:
    def rate_of(amounts: np.ndarray) -> float:
        chain = steps._replace(rewards=amounts).under(chances)
        try:
            rates = worth_of(chain, discounted=False).rates
        except ValueError:  # Beyond float64, which need not spoil a discounted solution.
            return math.nan
        # Adding 0 turns -0.0 into 0.0.
        return float(rates[0]) + 0 if _is_one_rate(rates, chain) else math.nan

    return {key: rate_of(amounts) for key, amounts in figures.items()}


def _is_one_rate(rates: np.ndarray, chain: Steps) -> bool:
    return np.allclose(rates, rates[0], rtol=SAME_RATE, atol=SAME_RATE * chain.least_rate)


def _solution(
    policy: np.ndarray, worth: Worth, chain: Steps, discount_rate: float, info: dict[str, float]
) -> Solution:
    values, rates = worth
    if discount_rate:
        return Solution(policy=policy, values=values, reward_rate=None, info=info)
    earned = np.abs(chain.rewards) + np.abs(rates) * chain.durations
    if not np.abs(values).max() <= _LONGEST_WAIT * earned.max():
        raise ValueError(
            f"the policy needs over {number(_LONGEST_WAIT)} steps to leave the states around "
            f"{np.abs(values).argmax()}, so rounding error may decide the result: use the "
            "discounted objective"
        )
    if not _is_one_rate(rates, chain):
        raise ValueError(
            f"the reward rate depends on the starting state: {number(rates.min(), 6)} from state "
            f"{rates.argmin()}, {number(rates.max(), 6)} from state {rates.argmax()}. The policy "
            "is multichain: connect its closed classes, or use the discounted objective"
        )
    return Solution(
        policy=policy, values=values - values[0], reward_rate=float(rates[0]), info=info
    )


def _discount_rate(objective: str, gamma: float | None, discount_rate: float | None) -> float:
    """Return -ln(gamma), which is 0 for the average objective and only for it."""
    if objective not in ("discounted", "average"):
        raise ValueError(f"objective must be 'discounted' or 'average', got {objective!r}")
    if objective == "average":
        if gamma is not None or discount_rate is not None:
            raise ValueError("objective='average' takes neither gamma nor discount_rate")
        return 0.0
    hint = "for no discounting use objective='average'"
    if gamma is not None and discount_rate is None:
        if not 0 <= gamma < 1:
            raise ValueError(f"gamma must be in [0, 1), got {gamma}; {hint}")
        return -math.log(gamma) if gamma else math.inf
    if discount_rate is not None and gamma is None:
        if not discount_rate > 0:
            raise ValueError(f"discount_rate must be positive, got {discount_rate}; {hint}")
        return float(discount_rate)
    raise ValueError(f"give exactly one of gamma and discount_rate; {hint}")


def _action_probabilities(policy: ArrayLike, tables: Tables) -> np.ndarray:
    given = as_floats("policy", policy)
    shape = (tables.num_states, tables.num_actions)
    if given.shape == shape[:1]:
        chances = (given[:, None] == np.arange(tables.num_actions)).astype(float)
        wanted = f"actions from 0 to {tables.num_actions - 1}"
    elif given.shape == shape:
        chances, wanted = given, "probabilities that sum to 1"
    else:
        raise ValueError(
            f"policy must be [state] = {shape[:1]} actions or [state, action] = {shape} "
            f"probabilities, got shape {given.shape}"
        )
    valid = (chances >= 0).all(1) & (np.abs(chances.sum(1) - 1) <= SUM_TOLERANCE)
    if not valid.all():
        state = valid.argmin()
        raise ValueError(f"policy must hold {wanted}, got {given[state]} in state {state}")
    if (forbidden := np.argwhere((chances > 0) & ~tables.allowed.T)).size:
        state, action = forbidden[0]
        raise ValueError(f"policy takes action {action} in state {state}, where it is not allowed")
    return chances / chances.sum(1, keepdims=True)
