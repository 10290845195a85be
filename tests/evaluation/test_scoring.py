import numpy as np
import pytest

from jaxgae.evaluation.scoring import Evaluation, _Tally


def tally(lengths, quota, max_steps=1000, block=7):
    """Environments that pay 1 a step of duration 2, with episodes of fixed lengths."""
    counts, step = _Tally(len(lengths), quota, max_steps), np.arange(1, block + 1)[:, None]
    while not counts.finished:
        done = step % lengths == 0
        counts.add(np.ones(done.shape), np.ones(done.shape), np.full(done.shape, 2.0), done)
        step += block
    return counts.result()


@pytest.mark.parametrize("quota", [1, 5])
def test_short_episodes_are_not_favoured(quota):
    result = tally([1, 10], quota)
    assert result.mean_return == 5.5
    assert result.reward_rate == 0.5
    assert len(result.returns) == 2 * quota


def test_an_episode_that_is_too_long_counts_with_what_it_earned():
    result = tally([4, 500], quota=1, max_steps=20)
    assert result.returns.tolist() == [4, 20]
    assert result.summary()["cut_episodes"] == 1


def test_a_task_that_never_ends_has_a_rate_and_no_return():
    summary = tally([10**9] * 3, quota=2, max_steps=50).summary()
    assert (summary["return"], summary["reward_rate"], summary["decisions"]) == (None, 0.5, 150)


def test_the_rate_and_its_standard_error_are_those_of_a_ratio():
    random = np.random.default_rng(0)
    times = random.exponential(5, (2000, 200))
    returns = random.normal(2 * np.sqrt(times))
    ended = np.ones(200, bool)
    runs = [Evaluation(r, ended, t, ended) for r, t in zip(returns, times, strict=True)]
    assert runs[0].reward_rate == pytest.approx(returns[0].sum() / times[0].sum())
    spread = np.std([run.reward_rate for run in runs])
    assert np.mean([run.reward_rate_se for run in runs]) == pytest.approx(spread, rel=0.05)
