"""A SimPy model of ambulance dispatch and redeployment, in seconds and pounds, and its rule.

Six ambulances serve an area of 24 x 16 km from five stations, with two hospitals. A call is urgent,
to be reached in 8 minutes, or routine, in 20. There are two kinds of decision:

- dispatch (actions 0 to 4): from which station's free vehicles to answer a call;
- redeployment (actions 5 to 9): to which station a crew goes when it comes free. It can be
  dispatched on its way there.

When nobody is free, calls queue, urgent ones first. Late calls and driving cost money.
"""

import dataclasses
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import simpy

import jaxgae

Place = tuple[float, float]  # km

HOUR, DAY = 3600, 86_400
STATIONS = (7, 8), (17, 9), (11, 12), (12, 4), (21, 3)  # in order of importance
HOSPITALS = (8, 9), (17, 8)
TOWNS = (6, 8), (9, 7), (17, 10), (19, 8), (11, 13), (12, 3), (21, 3), (3, 13)
TOWN_SHARES, TOWN_SPREAD = np.array([24, 16, 16, 10, 12, 11, 7, 4]) / 100, 1.6
VEHICLES, CALLS_AN_HOUR, URGENT_SHARE, TRANSPORTED_SHARE = 6, 4.0, 0.4, 0.65
DAILY_SWING, QUIETEST = 0.4, 0.15  # the calls' rate swings by 40%, and is least at 03:36
SECONDS_A_KM, TURN_OUT, ON_SCENE, HANDOVER = 65, 45, 850, 1100  # the last two are medians
TARGET = {True: 480, False: 1200}  # seconds, by urgency
PENALTY = {True: 900.0, False: 250.0}  # for a late call, by urgency
COST_A_KM = 0.8
NO_VEHICLE = 3000.0  # shown as the travel time of a station that has none
NUM_STATIONS = len(STATIONS)

FEATURES = (
    *("is_dispatch", "urgent", "hour", "free"),
    # Seconds from the station's nearest vehicle to the call, or from the crew to the station.
    *(f"eta_{station}" for station in range(NUM_STATIONS)),
    # Free vehicles at the station, or bound for it.
    *(f"at_{station}" for station in range(NUM_STATIONS)),
)
ACTIONS = tuple(f"{verb}_{i}" for verb in ("send_from", "go_to") for i in range(NUM_STATIONS))
REPORT = dict.fromkeys(["calls", "late", "urgent_calls", "urgent_late"], "sum")


class Call(NamedTuple):
    time: float
    place: Place
    urgent: bool
    traffic: float  # multiplies the time of the drive there
    on_scene: float
    handover: float  # 0 if the patient stays at home


@dataclasses.dataclass(eq=False)
class Vehicle:
    station: int
    origin: Place
    left: float = 0.0

    def place(self, now: float) -> Place:
        """Return where a free vehicle is, on its way to its station."""
        (x, y), (u, v) = self.origin, STATIONS[self.station]
        done = min(1.0, (now - self.left) / (SECONDS_A_KM * math.hypot(u - x, v - y) + 1e-9))
        return x + done * (u - x), y + done * (v - y)


class Service:
    """The model: `Service(sim, agent, rng)` starts its processes."""

    def __init__(
        self, sim: simpy.Environment, agent: Any, rng: np.random.Generator, demand: float = 1.0
    ) -> None:
        self.sim, self.agent = sim, agent
        homes = [vehicle % NUM_STATIONS for vehicle in range(VEHICLES)]
        self.free = [Vehicle(home, STATIONS[home]) for home in homes]
        self.waiting: list[Call] = []
        sim.process(self.calls(rng, demand))

    def calls(self, rng: np.random.Generator, demand: float) -> Iterator:
        """All of a call's chance is drawn here, so one seed gives every policy the same calls."""
        peak, edges = 1 + DAILY_SWING, TOWN_SHARES.cumsum()
        while True:
            # Calls are drawn at the peak rate, and thinned to the rate of the time of day.
            yield self.sim.timeout(rng.exponential(HOUR / (peak * CALLS_AN_HOUR * demand)))
            keep, town, urgency, transport = rng.random(4)
            phase = 2 * math.pi * (self.sim.now / DAY - QUIETEST)
            if peak * keep > 1 - DAILY_SWING * math.cos(phase):
                continue
            dx, dy, traffic, scene, handover = rng.standard_normal(5)
            x, y = TOWNS[edges.searchsorted(town)]
            call = Call(
                time=self.sim.now,
                place=(x + TOWN_SPREAD * dx, y + TOWN_SPREAD * dy),
                urgent=bool(urgency < URGENT_SHARE),
                traffic=math.exp(0.15 * traffic),
                on_scene=ON_SCENE * math.exp(0.4 * scene),
                handover=HANDOVER * math.exp(0.4 * handover) * (transport < TRANSPORTED_SHARE),
            )
            if self.free:
                yield from self.dispatch(call)
            else:
                self.waiting.append(call)

    def dispatch(self, call: Call) -> Iterator:
        etas, nearest = [NO_VEHICLE] * NUM_STATIONS, {}
        for vehicle in self.free:
            eta = TURN_OUT + SECONDS_A_KM * math.dist(vehicle.place(self.sim.now), call.place)
            if vehicle.station not in nearest or eta < etas[vehicle.station]:
                etas[vehicle.station], nearest[vehicle.station] = eta, vehicle
        mask = [action in nearest for action in range(len(ACTIONS))]
        station = yield self.agent.decide(self.observe(True, call.urgent, etas), action_mask=mask)
        self.free.remove(nearest[station])
        self.sim.process(self.crew(nearest[station], call))

    def crew(self, vehicle: Vehicle, call: Call) -> Iterator:
        place = yield from self.attend(vehicle.place(self.sim.now), call)
        while self.waiting:
            call = min(self.waiting, key=lambda each: (not each.urgent, each.time))
            self.waiting.remove(call)
            place = yield from self.attend(place, call)
        yield from self.redeploy(vehicle, place)

    def attend(self, start: Place, call: Call) -> Iterator:
        """Drive to the call and deal with it. Return where the crew comes free."""
        km, urgent = math.dist(start, call.place), call.urgent
        yield self.sim.timeout(TURN_OUT + SECONDS_A_KM * km * call.traffic)
        late = int(self.sim.now - call.time > TARGET[urgent])
        self.agent.pay(-late * PENALTY[urgent] - COST_A_KM * km)
        self.agent.report(calls=1, late=late, urgent_calls=int(urgent), urgent_late=late * urgent)
        place, seconds = call.place, call.on_scene
        if call.handover:
            place = min(HOSPITALS, key=partial(math.dist, place))
            seconds += SECONDS_A_KM * math.dist(call.place, place) + call.handover
        yield self.sim.timeout(seconds)
        return place

    def redeploy(self, vehicle: Vehicle, place: Place) -> Iterator:
        etas = [SECONDS_A_KM * math.dist(place, station) for station in STATIONS]
        mask = np.arange(len(ACTIONS)) >= NUM_STATIONS
        action = yield self.agent.decide(self.observe(False, False, etas), action_mask=mask)
        vehicle.station, vehicle.origin, vehicle.left = action - NUM_STATIONS, place, self.sim.now
        self.agent.pay(-COST_A_KM * etas[vehicle.station] / SECONDS_A_KM)
        self.free.append(vehicle)

    def observe(self, is_dispatch: bool, urgent: bool, etas: list[float]) -> np.ndarray:
        at = [0] * NUM_STATIONS
        for vehicle in self.free:
            at[vehicle.station] += 1
        hour = self.sim.now % DAY / HOUR
        return np.array([is_dispatch, urgent, hour, len(self.free), *etas, *at], np.float32)


def make_env(demand: float = 1.0, days: float = 3) -> gymnasium.Env:
    observations = gymnasium.spaces.Box(0, np.inf, (len(FEATURES),), np.float32)
    actions = gymnasium.spaces.Discrete(len(ACTIONS))
    model = partial(Service, demand=demand)
    return jaxgae.envs.from_simpy(model, observations, actions, until=days * DAY)


def rule(
    observation: np.ndarray,
    action_mask: np.ndarray,
    importance: float = 0.0,
    distance: float = 0.0,
    cover: float = 0.0,
) -> int:
    """Send the nearest vehicle. A free crew goes to the most important of the emptiest stations.

    A station counts as fuller by `importance` vehicles for each place down the order, and to a crew
    by `distance` vehicles for each hour away. A routine call waits `cover` seconds longer for each
    vehicle by which a station is fuller.
    """
    is_dispatch, urgent = observation[:2]
    etas, at = observation[4:].reshape(2, -1)
    fullness = at + importance * np.arange(NUM_STATIONS)
    if is_dispatch:
        costs = etas if urgent else etas - cover * fullness
        return int(np.where(action_mask[:NUM_STATIONS], costs, np.inf).argmin())
    return NUM_STATIONS + int((fullness + distance * etas / HOUR).argmin())


# The winner of experiments/rules.py.
BEST_RULE = partial(rule, importance=0.2144, distance=0.8156, cover=251.2)
