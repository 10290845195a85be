import functools

import jax
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from jaxgae.evaluation.evaluator import Episodes, Evaluator
from jaxgae.evaluation.scores import Evaluation
from jaxgae.learners.collector import PolicyActor
from jaxgae.models.agent import Agent
from jaxgae.models.architecture import Architecture
from tests.scripted import Counting, driven

AGENT = Agent(Counting.observation_space, Counting.action_space, Architecture(hidden=()))


@functools.cache
def weights():
    return jax.jit(AGENT.init)(jax.random.key(0))


def score(env, episodes, max_steps=1000, exploration="greedy"):
    with driven(env) as driver:
        evaluator = Evaluator(driver, PolicyActor(AGENT, exploration), episodes, max_steps)
        return evaluator(weights(), {}, Episodes(0))


def lasting(*lengths):
    return SyncVectorEnv([functools.partial(Counting, length=length) for length in lengths])


@pytest.mark.parametrize("episodes", [1, 3, 10])
def test_as_many_episodes_as_asked_and_short_ones_are_not_favoured(episodes):
    result = score(lasting(1, 10), episodes)
    assert result.returns.tolist() == ([1, 10] * 5)[:episodes]
    assert result.summary()["episodes"] == episodes


def test_an_episode_that_is_too_long_counts_with_what_it_earned():
    result = score(lasting(4, 500), 4, max_steps=23)
    assert result.returns.tolist() == [4, 23, 4, 23]
    assert result.summary()["cut_episodes"] == 2


@pytest.mark.parametrize(("episodes", "decisions"), [(None, 45), (4, 60)])
def test_a_task_that_never_ends_has_a_rate_and_no_return(episodes, decisions):
    summary = score(lasting(*[10**9] * 3), episodes, max_steps=15).summary()
    assert (summary["return"], summary["reward_rate"], summary["decisions"]) == (None, 1, decisions)


class Lottery(Counting):
    """Pays a number drawn at its start. Actions use up chance, and action 1 ends it sooner."""

    def reset(self, **keywords):
        start = super().reset(**keywords)
        self.prize = self.np_random.random()
        return start

    def step(self, action):
        self.np_random.random(1 + action)
        self.count += action
        observation, _, ended, *rest = super().step(action)
        return observation, self.prize * ended, ended, *rest


@pytest.mark.parametrize(
    "env", [Lottery, lambda: SyncVectorEnv([Lottery] * 2, autoreset_mode=AutoresetMode.SAME_STEP)]
)
def test_one_seed_gives_any_two_policies_the_same_starts(env):
    greedy, random = (score(env, 7, exploration=way) for way in ("greedy", "random"))
    assert greedy.steps.tolist() != random.steps.tolist()
    assert greedy.returns.tolist() == random.returns.tolist()
    assert len(set(greedy.returns)) == 7


def test_the_rate_and_its_standard_error_are_those_of_a_ratio():
    random = np.random.default_rng(0)
    times = random.exponential(5, (2000, 200))
    returns = random.normal(2 * np.sqrt(times))
    ended = np.ones(200, bool)
    runs = [Evaluation(r, ended, t, ended) for r, t in zip(returns, times, strict=True)]
    assert runs[0].reward_rate == pytest.approx(returns[0].sum() / times[0].sum())
    spread = np.std([run.reward_rate for run in runs])
    assert np.mean([run.reward_rate_se for run in runs]) == pytest.approx(spread, rel=0.05)
