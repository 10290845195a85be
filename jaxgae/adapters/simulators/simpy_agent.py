"""The agent that a SimPy model talks to, and the running of that model from decision to decision.

Only this module imports SimPy, and it is loaded when a model first runs.
"""

import math
import sys
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, NoReturn

import numpy as np
import simpy
from gymnasium import Space
from simpy.events import URGENT, EventPriority

from jaxgae.adapters.simulators.payments import PARTS, Payment, merged
from jaxgae.adapters.simulators.steps import (
    LEVELS_KEY,
    PAYMENTS_KEY,
    Misreport,
    one_number,
)
from jaxgae.core import masks
from jaxgae.core.info_keys import DEFAULT_DURATION_KEY, REPEATED
from jaxgae.core.numbers import number
from jaxgae.core.types import Action, Mask, Numbers, Observation

MOST_EVENTS = 1_000_000
_BEFORE_ALL_ELSE = EventPriority(URGENT - 1)
_PLAIN = float, int
_RESERVED = DEFAULT_DURATION_KEY, LEVELS_KEY, PAYMENTS_KEY, REPEATED, "action_mask"


class Ledger:
    """Rates and levels carry on from step to step. Sums and amounts belong to one."""

    def __init__(self) -> None:
        self._rate = 0.0
        self.levels: dict[str, float] = {}
        self.open(0.0)

    @property
    def is_accruing(self) -> bool:
        return bool(self._rate) or any(self.levels.values())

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
        if (before := self.levels.get(name)) is None:
            self._areas[name] = 0.0, now, now
        else:
            area, first, last = self._areas.get(name) or (0.0, self._start, self._start)
            self._areas[name] = area + before * (now - last), first, now
        self.levels[name] = level

    def statement(self, now: float) -> tuple[float, float, list[Payment], dict[str, Any]]:
        """Return the step so far: its total, duration, at most PARTS payments, and figures."""
        duration, payments = now - self._start, self._payments + self._accrued(now)
        figures: dict[str, Any] = self._amounts | self.levels
        if self._repeated:
            figures[REPEATED] = {kind: dict(each) for kind, each in self._repeated.items()}
        for name, (area, first, last) in self._areas.items():
            if now > first:
                figures[name] = (area + self.levels[name] * (now - last)) / (now - first)
        total = 0.0
        for amount, _, _ in payments:
            total += amount
        if len(payments) > PARTS:
            payments = merged(payments, duration)
        return total, duration, payments, figures

    def _accrued(self, now: float) -> list[Payment]:
        span = now - self._rate_since
        amount = self._rate * span
        return [(amount, self._rate_since - self._start, span)] if amount else []


class Simulation(simpy.Environment):
    def __init__(self) -> None:
        super().__init__()
        # SimPy binds these once for its own class, but on every call for a subclass.
        for name in "process", "timeout", "event":
            setattr(self, name, getattr(self, name))

    def run_to_request(self, requests: deque["Request"], limit: float, most: int) -> int:
        """Take up to `most` events that are due by `limit`, and return how many there were."""
        queue, step = self._queue, self.step  # Every event pays for this loop, so it does not peek.
        for taken in range(most):
            if requests or not queue or queue[0][0] > limit:
                return taken
            step()
        return most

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
        self.env.schedule(self, _BEFORE_ALL_ELSE)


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
        request = Request(self._sim, observation, action_mask, not self._requests)
        self._requests.append(request)
        return request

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

    def __init__(self, action_space: Space, choices: int) -> None:
        self.sim, self.ledger = Simulation(), Ledger()
        self._requests: deque[Request] = deque()
        self.agent = Agent(self.sim, self.ledger, self._requests)
        self.asking: Request | None = None
        self.stopped = False
        self._action_space, self._choices, self._events = action_space, choices, 0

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
            if not requests:
                self._run_on(limit)
            if self.stopped:
                return
            if requests and (requests[0].prompt or sim.peek() > sim.now):
                self._take_turn(requests.popleft())
            elif (due := sim.peek()) == math.inf or (due > limit and self._events >= spare_events):
                return
            else:
                self._next_event()

    def _run_on(self, limit: float) -> None:
        """Take the events that need no thought, which are nearly all."""
        try:
            # An event at infinity never comes.
            last, most = min(limit, sys.float_info.max), MOST_EVENTS - self._events
            self._events += self.sim.run_to_request(self._requests, last, most)
        except simpy.core.StopSimulation:
            self.stopped = True
        self._check_yielded(0)

    def _next_event(self) -> None:
        self._events += 1
        if self._events > MOST_EVENTS:
            raise Misreport(
                f"ran {MOST_EVENTS:,} events, to time {number(self.sim.now, 6)}, without asking "
                "for a decision: a process must yield agent.decide(...), or `until` must end the "
                "episode"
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
            if (flat := masks.flat_bytes(mask, self._choices)) is None:
                space = masks.with_joints(self._action_space, mask, ())
                flat = masks.flatten(space, mask, (), np).tobytes()
            if mask is not None and 1 not in flat:
                # Those who came first have left it nothing to choose from.
                request.answer(None)
                self._next_event()
                return
        if callable(request.observation):
            request.observation = request.observation()
        self.asking = request


def _finite(value: Numbers, name: str) -> float:
    found = float(value) if type(value) in _PLAIN else one_number(value)
    if found is None or not math.isfinite(found):
        raise Misreport(f"gave {name} a value that is not one finite number: {value!r}")
    return found
