"""A SimPy model as a Gymnasium environment, whose steps run from one decision to the next."""

import copy
import inspect
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from jaxgae.adapters.simulators.payments import Payment
from jaxgae.adapters.simulators.steps import (
    LEVELS_KEY,
    PAYMENTS_KEY,
    Misreport,
    one_number,
)
from jaxgae.core import masks, padding, spaces
from jaxgae.core.errors import ConfigError, require
from jaxgae.core.info_keys import DEFAULT_DURATION_KEY
from jaxgae.core.types import Action, Mask, Numbers, Observation

if TYPE_CHECKING:
    from jaxgae.adapters.simulators.simpy_agent import Episode, Request

# By chance, an episode may bring nothing to decide.
_MOST_TRIES = 20
# The decision that ends an episode is awaited to twice `until`, and for at least this many events.
_SPARE_EVENTS = 1000


def from_simpy(
    model: Callable[..., object],
    observation_space: gymnasium.Space,
    action_space: gymnasium.Space,
    until: float | None = None,
) -> gymnasium.Env:
    """Make an environment of a SimPy model. Durations and the timing of payments follow from it.

    Args:
        model: `model(sim, agent, rng)` starts the processes of one episode, or is itself a process.
            `sim` is a new SimPy environment and `rng` a NumPy generator. Any process may call:

            - `action = yield agent.decide(observation, action_mask=None)`;
            - `agent.pay(amount)` for a sum now, and `agent.pay_rate(rate)` for a rate from now on;
            - `agent.report(late=1)` and `agent.report_level(queue=3)`, for `env.report`.
        observation_space, action_space: Gymnasium spaces, which all decisions share.
        until: An episode is truncated at the first decision from this simulated time on. It
            terminates at a `simpy.core.StopSimulation`, or when the model runs out of events. A
            rate or level that is not 0 by then runs on to `until`.

    >>> from gymnasium.spaces import Discrete
    >>> import jaxgae
    >>> def taxi(sim, agent, rng):
    ...     while True:
    ...         far = yield agent.decide(0)
    ...         yield sim.timeout(10 if far else 1)
    ...         agent.pay(2 if far else 1)
    >>> env = jaxgae.envs.from_simpy(taxi, Discrete(1), Discrete(2), until=100)
    >>> observation, info = env.reset(seed=0)
    >>> observation, reward, terminated, truncated, info = env.step(1)
    >>> reward, info["d_ts"]
    (2.0, 10.0)
    """
    require("simpy", "simpy")
    try:
        inspect.signature(model).bind("sim", "agent", "rng")
    except TypeError as error:
        raise ConfigError(f"the model must be a function of (sim, agent, rng): {error}") from None
    for name, space in ("observation_space", observation_space), ("action_space", action_space):
        if not isinstance(space, gymnasium.Space):
            raise ConfigError(f"{name} must be a Gymnasium space, not {space!r}")
    limit = math.inf if until is None else one_number(until)
    if limit is None or not limit > 0:
        raise ConfigError(f"until must be a positive time or None, not {until!r}")
    return SimPyEnv(model, observation_space, action_space, limit)


class SimPyEnv(gymnasium.Env):
    def __init__(
        self,
        model: Callable[..., object],
        observation_space: gymnasium.Space,
        action_space: gymnasium.Space,
        until: float,
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self._ragged = padding.is_ragged(observation_space)
        self._choices = sum(masks.branch_sizes(action_space))
        self._model, self._until = model, until
        self._episode: Episode | None = None
        self._masked: bool | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Running processes are generators, which cannot be copied, so a copy awaits a reset."""
        return {**self.__dict__, "_episode": None}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict]:
        super().reset(seed=seed)
        self._episode = None
        for _ in range(_MOST_TRIES):
            episode = self._started()
            if episode.asking and episode.sim.now < self._until:
                self._episode = episode
                info: dict[str, Any] = {PAYMENTS_KEY: []}
                return self._question(episode.asking, info), info
        is_over = episode.stopped or episode.sim.peek() == math.inf
        end = "running out of events" if is_over else "reaching `until`"
        raise Misreport(
            f"asked for no decision before {end}, in {_MOST_TRIES} episodes: start a process "
            "with sim.process(...) that yields agent.decide(...)"
        )

    def step(self, action: Action) -> tuple[Observation, float, bool, bool, dict]:
        # An episode that has ended or raised cannot go on.
        episode, self._episode = self._episode, None
        if episode is None:
            raise gymnasium.error.ResetNeeded("call reset before step, and after an episode's end")
        episode.answer(action)
        reward, duration, payments, info = self._run(episode)
        info[DEFAULT_DURATION_KEY], info[PAYMENTS_KEY] = float(duration), payments
        if levels := episode.ledger.levels:
            info[LEVELS_KEY] = tuple(levels)
        if episode.asking is None:
            self._observation: Observation = self._copied(self._observation)
            return self._observation, reward, True, False, info
        observation = self._question(episode.asking, info)
        truncated = bool(episode.sim.now >= self._until)
        self._episode = None if truncated else episode
        return observation, reward, False, truncated, info

    def close(self) -> None:
        self._episode = None

    def _started(self) -> "Episode":
        from jaxgae.adapters.simulators.simpy_agent import Episode

        episode = Episode(self.action_space, self._choices)
        # With a stream of its own, an episode does not depend on what earlier ones drew.
        episode.start(self._model, self.np_random.spawn(1)[0])
        episode.advance(self._until)
        return episode

    def _run(self, episode: "Episode") -> tuple[float, float, list[Payment], dict]:
        """Only a decision has an observation to bootstrap from, so a step runs on past `until`."""
        sim, ledger = episode.sim, episode.ledger
        episode.advance(self._until)
        if episode.asking or episode.stopped:
            return ledger.statement(sim.now)
        if sim.peek() == math.inf and not (ledger.is_accruing and self._until < math.inf):
            return ledger.statement(sim.now)
        at_the_limit = ledger.statement(self._until)
        episode.advance(2 * self._until, _SPARE_EVENTS)
        return ledger.statement(sim.now) if episode.asking else at_the_limit

    def _question(self, request: "Request", info: dict[str, Any]) -> Observation:
        """Return the observation of the decision that is due, and put any mask into `info`."""
        observation, mask = request.observation, request.mask
        self._observation = self._copied(observation)
        if self._masked is None:
            self._masked = mask is not None
        if self._masked:
            info["action_mask"] = self._own_mask(masks.given_or_observed(mask, observation))
        elif mask is not None:
            raise Misreport(
                "gave an action_mask, but none with its first decision: give one there too, "
                "even if it allows everything"
            )
        return self._observation

    def _own_mask(self, mask: Mask) -> Mask:
        if flat := masks.flat_bytes(mask, self._choices):
            return np.frombuffer(bytearray(flat), np.int8)
        if masks.with_joints(self.action_space, mask, ()) is not self.action_space:
            return copy.deepcopy(mask)  # Its shape says that it is joint.
        return masks.flatten(self.action_space, mask, (), np).astype(np.int8)

    def _copied(self, observation: Observation) -> Observation:
        if isinstance(self.observation_space, gymnasium.spaces.Box):
            return _observed(self.observation_space, observation)
        if self._ragged:
            return copy.deepcopy(observation)
        return spaces.map_leaves(_observed, self.observation_space, observation)


def _observed(leaf: spaces.Leaf, value: Numbers) -> Numbers:
    """Copy, since the model goes on changing its state. A cast must not hide 0.5 for a count."""
    given = np.array(value)
    if given.dtype.kind not in "biuf":
        return value  # The driver says that it does not fit.
    cast = given.astype(leaf.dtype, copy=False)
    if cast.dtype.kind == "f":
        return cast
    result = cast if cast is given or np.array_equal(cast, given) else given
    return result[()] if isinstance(leaf, gymnasium.spaces.Discrete) else result
