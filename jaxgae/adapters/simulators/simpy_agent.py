"""The agent that a SimPy model talks to, and the running of that model from decision to decision.

Only this module imports SimPy, and it is loaded when a model first runs.
"""

import math
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, NoReturn

import numpy as np
import simpy
from gymnasium import Space
from simpy.events import URGENT, EventPriority

from jaxgae.adapters.simulators.steps import (
    LEVELS_KEY,
    PAYMENTS_KEY,
    Misreport,
    one_number,
)
from jaxgae.core import masks
from jaxgae.core.timestep import DEFAULT_DURATION_KEY, REPEATED
from jaxgae.core.types import Action, Mask, Numbers, Observation

MOST_EVENTS = 1_000_000
_RESERVED = DEFAULT_DURATION_KEY, LEVELS_KEY, PAYMENTS_KEY, REPEATED, "action_mask"


# A step has room for this many payments: `TimeStep.reward_parts` needs one shape.
PARTS = 12
_WINDOWS = PARTS // 2

# An amount, the time from the decision to its start, and the time over which it is spread.
Payment = tuple[float, float, float]


class Ledger:
    """Rates and levels carry on from step to step. Sums and amounts belong to one."""

    def __init__(self) -> None:
        self._rate = 0.0
        self._levels: dict[str, float] = {}
        self.open(0.0)

    @property
    def level_names(self) -> tuple[str, ...]:
        return tuple(self._levels)

    @property
    def is_accruing(self) -> bool:
        return bool(self._rate) or any(self._levels.values())

    def open(self, now: float) -> None:
        """Start a step."""
        self._start = self._rate_since = now
        self._payments: list[Payment] = []
        self._amounts: dict[str, float] = {}
        self._repeated: dict[str, dict[str, float]] = {}
        # Of each level that changed in this step: its integral, and the times that this covers.
        self._areas: dict[str, tuple[float, float, float]] = {}

    def pay(self, now: float, amount: float) -> None:
        offset = now - self._start
        if self._payments and self._payments[-1][1:] == (offset, 0.0):
            amount += self._payments.pop()[0]
        if amount:
            self._payments.append((amount, offset, 0.0))

    def pay_rate(self, now: float, rate: float) -> None:
        if rate != self._rate:
            self._payments += self._accrued(now)
            self._rate, self._rate_since = rate, now

    def count(self, name: str, amount: float) -> None:
        if name in self._amounts:
            counts = self._repeated.setdefault("mean", {})
            counts[name] = counts.get(name, 1.0) + 1
            self._repeated.setdefault("last", {})[name] = amount
        self._amounts[name] = self._amounts.get(name, 0.0) + amount

    def set_level(self, now: float, name: str, level: float) -> None:
        if (before := self._levels.get(name)) is None:
            self._areas[name] = 0.0, now, now
        else:
            area, first, last = self._areas.get(name) or (0.0, self._start, self._start)
            self._areas[name] = area + before * (now - last), first, now
        self._levels[name] = level

    def statement(self, now: float) -> tuple[float, float, np.ndarray, dict[str, Any]]:
        """Return the step so far: its total, duration, payments [3, PARTS] and figures."""
        duration, payments = now - self._start, self._payments + self._accrued(now)
        figures: dict[str, Any] = self._amounts | self._levels
        if self._repeated:
            figures[REPEATED] = {kind: dict(each) for kind, each in self._repeated.items()}
        for name, (area, first, last) in self._areas.items():
            if now > first:
                figures[name] = (area + self._levels[name] * (now - last)) / (now - first)
        total = float(sum(payment[0] for payment in payments))
        return total, duration, packed(payments, duration), figures

    def _accrued(self, now: float) -> list[Payment]:
        span = now - self._rate_since
        amount = self._rate * span
        return [(amount, self._rate_since - self._start, span)] if amount else []


class Simulation(simpy.Environment):
    def run(self, until: object = None) -> NoReturn:
        raise Misreport("called sim.run(): a model only starts its processes, and jaxgae runs them")


class Request(simpy.Event):
    """`prompt` is true of one that is asked before anything else happens."""

    def __init__(
        self, sim: simpy.Environment, observation: Observation, mask: Mask, first: bool
    ) -> None:
        super().__init__(sim)
        self.observation, self.mask, self.asker = observation, mask, sim.active_process
        self.prompt = first and not (callable(observation) or callable(mask))

    def answer(self, action: Action) -> None:
        """As `succeed`, but ahead of all else, so that whoever asks next sees the effect."""
        self._ok, self._value = True, action
        self.env.schedule(self, EventPriority(URGENT - 1))


class Agent:
    """What a model calls to ask for decisions, to pay, and to report figures."""

    def __init__(self, sim: simpy.Environment, ledger: Ledger, requests: deque[Request]) -> None:
        self._sim, self._ledger, self._requests = sim, ledger, requests
        self._is_level: dict[str, bool] = {}

    def decide(
        self,
        observation: Observation | Callable[[], Observation],
        action_mask: Mask | Callable[[], Mask] = None,
    ) -> simpy.Event:
        """Return an event to yield, whose value is the action. No simulated time passes.

        Either argument may be a function, which is called when this request's turn comes.
        """
        self._requests.append(Request(self._sim, observation, action_mask, not self._requests))
        return self._requests[-1]

    def pay(self, amount: float) -> None:
        """Earn a sum now. A cost is negative."""
        self._ledger.pay(self._sim.now, _finite(amount, "agent.pay"))

    def pay_rate(self, rate: float) -> None:
        """Earn this much in each unit of time from now on, in place of the earlier rate."""
        self._ledger.pay_rate(self._sim.now, _finite(rate, "agent.pay_rate"))

    def report(self, /, **amounts: float) -> None:
        """Count amounts, which add up within a step. Their "mean" is that of the reports."""
        for name, amount in amounts.items():
            self._ledger.count(name, self._figure(name, amount, is_level=False))

    def report_level(self, /, **levels: float) -> None:
        """Set levels from now on. A step reports their averages over its time."""
        for name, level in levels.items():
            self._ledger.set_level(self._sim.now, name, self._figure(name, level, is_level=True))

    def _figure(self, name: str, value: Numbers, is_level: bool) -> float:
        if self._is_level.setdefault(name, is_level) != is_level:
            raise Misreport(f"reported {name!r} both as an amount and as a level")
        if name in _RESERVED:
            raise Misreport(f"reported {name!r}, a key that jaxgae uses: choose another name")
        return _finite(value, name)


class Episode:
    """One run of a model. Between steps, `asking` is the request that awaits its action."""

    def __init__(self, action_space: Space) -> None:
        self.sim, self.ledger = Simulation(), Ledger()
        self._requests: deque[Request] = deque()
        self.agent = Agent(self.sim, self.ledger, self._requests)
        self.asking: Request | None = None
        self.no_payments, self.stopped = packed([], 0.0), False
        self._action_space, self._events = action_space, 0

    def start(self, model: Callable[..., object], rng: np.random.Generator) -> None:
        result: Any = model(self.sim, self.agent, rng)
        if isinstance(result, Generator):
            self.sim.process(result)
        self._check_yielded(0)

    def answer(self, action: Action) -> None:
        assert self.asking is not None
        self.ledger.open(self.sim.now)
        request, self.asking, self._events = self.asking, None, 0
        request.answer(action)
        self._next_event()
        if (awaited := request.asker and request.asker.target) and awaited.env is not self.sim:
            raise Misreport("waits for an event of another simpy.Environment: use the given `sim`")

    def advance(self, limit: float, spare_events: int = 0) -> None:
        """Run until there is a request or no event. Only `spare_events` may come after `limit`."""
        sim, requests = self.sim, self._requests
        while self.asking is None and not self.stopped:
            due = sim.peek()
            if requests and (requests[0].prompt or due > sim.now):
                self._take_turn(requests.popleft())
            elif due == math.inf or (due > limit and self._events >= spare_events):
                return
            else:
                self._next_event()

    def _next_event(self) -> None:
        self._events += 1
        if self._events > MOST_EVENTS:
            raise Misreport(
                f"ran {MOST_EVENTS:,} events, to time {self.sim.now:g}, without asking for a "
                "decision: a process must yield agent.decide(...), or `until` must end the episode"
            )
        known = len(self._requests)
        try:
            self.sim.step()
        except simpy.core.StopSimulation:
            self.stopped = True
        if len(self._requests) > known:
            self._check_yielded(known)

    def _check_yielded(self, known: int) -> None:
        for index in range(known, len(self._requests)):
            if not self._requests[index].callbacks:
                raise Misreport(
                    "called agent.decide(...) without yielding it at once from a process"
                )

    def _take_turn(self, request: Request) -> None:
        if not request.callbacks:  # Its process was interrupted, and waits no longer.
            return
        if callable(request.mask):
            request.mask = mask = request.mask()
            space = masks.with_joints(self._action_space, mask, ())
            if mask is not None and not masks.flatten(space, mask, (), np).any():
                # Those who came first have left it nothing to choose from.
                request.answer(None)
                self._next_event()
                return
        if callable(request.observation):
            request.observation = request.observation()
        self.asking = request


def _finite(value: Numbers, name: str) -> float:
    number = value if type(value) is float else one_number(value)
    if number is None or not math.isfinite(number):
        raise Misreport(f"gave {name} a value that is not one finite number: {value!r}")
    return number


def packed(payments: list[Payment], duration: float) -> np.ndarray:
    """Return amounts, offsets and spans [3, PARTS], which are exact where the payments fit."""
    if len(payments) > PARTS:
        return _merged(np.array(payments), duration)
    table = np.zeros((3, PARTS))
    for slot, payment in enumerate(payments):
        table[:, slot] = payment
    return table


def _merged(payments: np.ndarray, duration: float) -> np.ndarray:
    """Replace neighbours by one even stream with their total, mean time and variance in time.

    That is right to second order for any discount. Gains and costs stay apart, since what nearly
    cancels has no mean time, and the windows are shortest early on, where payments count most.
    """
    amounts, middles, spans = _cut_at_windows(payments, duration)
    windows = np.minimum(np.sqrt(middles / duration) * _WINDOWS, _WINDOWS - 1).astype(int)
    slots = windows + _WINDOWS * (amounts < 0)
    totals = np.bincount(slots, amounts, PARTS)
    shares = amounts / totals[slots]
    means = np.bincount(slots, shares * middles, PARTS)
    variances = np.bincount(slots, shares * ((middles - means[slots]) ** 2 + spans**2 / 12), PARTS)
    # No stream may start before the decision.
    widths = np.minimum(np.sqrt(12 * variances), 2 * means)
    return np.array([totals, means - widths / 2, widths])


def _cut_at_windows(payments: np.ndarray, duration: float) -> np.ndarray:
    """Return amounts, middles and spans [3, N] of pieces that each lie within one window."""
    sums, streams = payments[payments[:, 2] == 0], payments[payments[:, 2] > 0]
    amounts, offsets, spans = streams.T[..., None]
    edges = duration * np.linspace(0, 1, _WINDOWS + 1) ** 2
    edges[-1] = np.inf
    # From each stream's own start, so that the shortest keeps its amount.
    cuts = np.clip(edges - offsets, 0, spans)
    lengths = np.diff(cuts)
    pieces = np.array([amounts * lengths / spans, offsets + cuts[:, :-1] + lengths / 2, lengths])
    return np.hstack([sums.T, pieces[:, pieces[0] != 0]])
