"""Rules that remember get a memory for each episode, and all others are left alone."""

import collections
import dataclasses
import functools
import heapq
import itertools

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import jaxgae
from jaxgae import ConfigError, TimeStep
from jaxgae.models.agent import Context
from jaxgae.policies.rules import Rule

LAST = None


def answers(rule, *firsts, steps=1):
    """Call one rule on some batches of environments, which are each given as who starts anew."""
    rule = Rule(rule, spaces.Discrete(1000))
    blank = {"action_mask": None, "memory": None, "previous": {}}
    contexts = (
        Context(observation=np.zeros(np.shape(x), int), first=np.array(x, bool), **blank)
        for x in firsts
    )
    return [rule(context, steps).tolist() for context in contexts]


# Each of these answers with the number of its earlier calls.


class Ticker:
    count = -1

    def __call__(self, seen, mask):
        self.count += 1
        return self.count


@dataclasses.dataclass(slots=True)
class Notebook:
    pages: collections.deque = dataclasses.field(default_factory=collections.deque)
    size: int = 0

    def choose(self, seen, mask):
        before, self.size = self.size, self.written(seen)
        return before

    def written(self, seen):
        self.pages.append(seen)
        return len(self.pages)


def in_a_closure(count=-1):
    def rule(seen, mask):
        nonlocal count
        return (count := count + 1)

    return rule


def in_a_global(seen, mask):
    global LAST
    LAST = 0 if LAST is None else LAST + 1
    return LAST


def on_itself(seen, mask):
    on_itself.count = getattr(on_itself, "count", -1) + 1
    return on_itself.count


def in_an_argument(buffer, seen, mask):
    buffer[...] += 1
    return buffer


def in_a_heap():
    state = {"heap": []}

    def rule(seen, mask):
        heap = state["heap"]
        heapq.heappush(heap, 0)
        return len(heap) - 1

    return rule


def under_another_name():
    counts = np.full(1000, -1)

    def rule(seen, mask):
        alias = counts
        alias[seen] += 1
        return alias[seen]

    return rule


def using_up():
    numbers = [*range(100)]
    return lambda seen, mask: numbers.pop(0)


def wrapped():
    inner = [Ticker()]
    return lambda seen, mask: inner[0](seen, mask)


@pytest.mark.parametrize(
    "rule",
    [
        *(Ticker(), Notebook().choose, in_a_closure(), in_a_global, on_itself),
        *(functools.partial(in_an_argument, np.array(-1)), in_a_heap(), using_up(), wrapped()),
        under_another_name(),
    ],
)
def test_each_episode_has_a_memory_and_the_rule_is_left_as_it_was(rule):
    firsts, counts = [[1, 1], [0, 0], [0, 1], [0, 0]], [[0, 0], [1, 1], [2, 0], [3, 1]]
    assert answers(rule, *firsts) == counts
    assert answers(rule, firsts, steps=4) == [counts]  # As imitation asks about a whole rollout.


def test_logs_and_counts_see_every_call():
    log, tally, numbers, calls = [], collections.Counter(), itertools.count(), 0

    class Logged(Ticker):
        total = 0

        def __call__(self, seen, mask):
            nonlocal calls
            calls = calls + 1
            self.total += 1
            action = super().__call__(seen, mask)
            tally[action] = tally.get(action, 0) + 1
            next(numbers)
            return log.append(action) or action

    assert answers(rule := Logged(), [1, 1], [0, 1]) == [[0, 0], [1, 0]]
    assert (log, tally) == ([0, 0, 1, 0], {0: 3, 1: 1})
    assert calls == rule.total == next(numbers) == 4


def test_a_table_is_no_memory():
    class Greedy:
        q, weights = np.zeros((1000, 1000)), [1, 2]

        def __call__(self, seen, mask):
            q = self.q[seen].copy()
            q[~mask] = -np.inf
            return q.argmax() * self.weights[0]

    assert not Rule(Greedy(), spaces.Discrete(1000)).remembers


def test_random_numbers_do_not_start_afresh():
    class Drawing(Ticker):
        key, generator = jax.random.key(0), None

        def __call__(self, seen, mask):
            self.key, key = jax.random.split(self.key)
            self.generator = self.generator or np.random.default_rng(0)
            draws.append((int(jax.random.key_data(key)[0]), self.generator.random()))
            return super().__call__(seen, mask)

    draws = []
    assert answers(Drawing(), [1, 1], [1, 0]) == [[0, 0], [0, 1]]
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [4, 4]


def test_an_iterator_is_refused():
    turns = itertools.cycle([0, 1])
    with pytest.raises(ConfigError, match=r"iterator turns.*keep a list and an index"):
        answers(lambda seen, mask: next(turns))


class Paid(gymnasium.Env):
    """Pays the action, for three steps."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return 0, float(action), self.steps == 3, False, {}


class PaidPair:
    """The second member decides only at every other step, and is paid 10 times its action."""

    observation_space, action_space = Paid.observation_space, Paid.action_space
    num_members, max_episode_steps = 2, 4

    def reset(self, key):
        return 0, TimeStep(observation=np.zeros(2, int), deciding=np.ones(2, bool))

    def step(self, key, count, action):
        deciding, reward = (np.arange(2) == 0) | (count % 2 == 1), action * np.array([1, 10])
        return count + 1, TimeStep(observation=np.zeros(2, int), reward=reward, deciding=deciding)


@pytest.mark.parametrize(
    ("env", "workers", "total"),
    [
        (Paid, 0, 0 + 1 + 2),
        pytest.param(Paid, 2, 0 + 1 + 2, marks=pytest.mark.slow),
        pytest.param(PaidPair, 0, 0 + 1 + 2 + 3 + 10 * (0 + 0 + 1 + 1), marks=pytest.mark.slow),
    ],
)
def test_the_score_of_a_rule_that_remembers(env, workers, total):
    config = {"env": {"workers": workers}, "eval": {"episodes": 8}}
    assert jaxgae.evaluate(Ticker(), config, env=env).returns.tolist() == [total] * 8
