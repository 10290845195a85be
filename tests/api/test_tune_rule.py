"""Tuning rules whose best parameters have a closed form."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxgae
from jaxgae.cli import app
from jaxgae.evaluation.race import Race, Trial
from jaxgae.evaluation.scores import Evaluation, Ratio
from jaxgae.learners.metrics import Constraint, Measure

BRIEF = {"eval": {"episodes": 4}}


class Target(gymnasium.Env):
    """Action a pays 1000 z - (a - 3)^2, for a random z, and reports a as its `size`."""

    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(8)

    def __init__(self, seeds=None, steps=3):
        self.seeds, self.steps = [] if seeds is None else seeds, steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.left = self.steps
        return 0, {}

    def step(self, action):
        self.left -= 1
        reward = 1000 * self.np_random.normal() - (action - 3) ** 2
        return 0, reward, not self.left, False, {"size": action}


class Wear:
    """Never ends. Haste pays 2 rather than 1, but after 500 hasty steps nothing pays any more."""

    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)

    def reset(self, key):
        return 0, jaxgae.TimeStep(observation=0)

    def step(self, key, worn, action):
        return worn + action, jaxgae.TimeStep(observation=0, reward=(1.0 + action) * (worn < 500))


def always(observation, action_mask, action=1):
    return action


def test_common_noise_cancels_and_the_winners_score_is_fresh():
    seeds, made = [], []

    def make():
        made.append(len(seeds))
        return Target(seeds)

    best = jaxgae.tune_rule(always, {"action": (0, 7)}, BRIEF, env=make, seed=5)
    assert (best.settings, best.measure, best.rule(0, None)) == ({"action": 3}, "return", 3)
    losses = {row["settings"]["action"]: -row["gain"] for row in best.table}
    assert losses == pytest.approx({a: 3 * (a - 3) ** 2 for a in range(8)}, abs=0.01)
    assert len(best.table) == 8
    assert best.comparison.table[1]["gain"] == pytest.approx(12, abs=0.01)
    # Four simulators serve the search, and four each of the two fresh scores.
    assert len(made) == 12
    checks, searched, fresh = seeds[:4], seeds[: made[4]], seeds[made[4] :]
    assert {*searched} & {*fresh} <= {*checks, None}
    assert best.mean == jaxgae.evaluate(best.rule, BRIEF, env=Target, seed=5).mean_return
    assert "The best of 8 trials has action=3" in str(best)
    assert best.to_pandas()["settings.action"][0] == 3


def test_a_constraint_is_kept_or_else_said_to_be_broken():
    def tuned(low):
        config = BRIEF | {"constraints": {"size": {"at_most": 6, "per": "episode"}}}
        return jaxgae.tune_rule(always, {"action": (low, 4)}, config, env=Target)

    best = tuned(0)
    assert (best.settings, best.table[0]["info"]) == ({"action": 2}, {"size": 6})
    assert [row["unmet"] for row in best.table] == [[], [], [], ["size"], ["size"]]
    with pytest.warns(UserWarning, match="size is broken: no trial kept"):
        assert tuned(3).settings == {"action": 3}


class Shift(Target):
    """Is cut once 1,000 have passed. Each later action earns a little more, and ends later."""

    def step(self, action):
        self.left += (duration := 100 + 0.3 * action if action else 200)
        return 0, 100 + 0.1 * action, False, self.left >= 1000, {"dt": duration}


def test_no_rule_wins_by_overshooting_a_limit_on_time():
    config = BRIEF | {"env": {"duration_key": "dt"}}
    best = jaxgae.tune_rule(always, {"action": (0, 2)}, config, env=Shift)
    assert (best.settings, best.mean) == ({"action": 1}, pytest.approx(100.1 / 100.3))


@pytest.mark.slow
def test_long_episodes_are_searched_once():
    asked = []

    def model(sim, agent, rng):
        while True:
            agent.pay((yield agent.decide(0)))
            yield sim.timeout(1)

    def make(action):
        asked.append(action)
        return lambda observation, action_mask: action

    env = jaxgae.envs.from_simpy(model, Target.observation_space, Target.action_space, until=2100)
    best = jaxgae.tune_rule(make, {"action": [1]}, {"eval.episodes": 1}, env=env)
    assert (best.measure, best.mean) == ("return", 2100)
    # It is watched, tried and scored.
    assert len(asked) == 3


class Climber:
    def __init__(self, start):
        self.next = start

    def __call__(self, observation, action_mask):
        self.next += 1
        return self.next - 1


CLIMBED = [0]


def climb(observation, action_mask, start):
    CLIMBED[0] += 1
    return start + CLIMBED[0] - 1


@pytest.mark.parametrize("rule", [Climber, climb])
def test_a_memory_starts_afresh_in_each_episode_and_trial(rule):
    best = jaxgae.tune_rule(rule, {"start": (0, 4)}, BRIEF, env=Target)
    assert best.settings == {"start": 2}  # It plays 2, 3 and 4.
    assert CLIMBED == [0]


@pytest.mark.slow
def test_short_runs_that_mislead_are_lengthened_and_a_jitted_rule_is_traced_once_for_all():
    traces = []

    @jax.jit
    def hurry(observation, action_mask, haste):
        traces.append(haste)
        return jnp.where(haste > 0.5, 1, 0)

    best = jaxgae.tune_rule(hurry, {"haste": (0, 1.0)}, {"eval.episodes": 2}, env=Wear(), trials=6)
    assert best.settings["haste"] <= 0.5
    assert (best.measure, best.mean) == ("reward_rate", 1)
    assert len(traces) < 6


@pytest.mark.slow
def test_a_jitted_rule_may_choose_among_names_and_has_its_winner_checked():
    @functools.partial(jax.jit, static_argnames="pace")
    def named(observation, action_mask, pace):
        return {"slow": 0, "fast": 1}[pace]

    config = {"eval": {"episodes": 2, "max_steps": 100}}
    best = jaxgae.tune_rule(named, {"pace": ["slow", "fast"]}, config, env=Wear())
    assert (best.settings, best.mean) == ({"pace": "fast"}, 2)
    with pytest.raises(jaxgae.ConfigError, match=r"with action=2: .* not in Discrete"):
        jaxgae.tune_rule(jax.jit(always), {"action": (0, 2)}, config, env=Wear())


def raced(means, sizes, seed):
    """Each batch has 16 episodes of unit noise. A trial's `size` must be at most 10."""
    rng, ones = np.random.default_rng(seed), np.ones(16)
    limit = Constraint(Measure("size", "sum"), "at_most", 10)

    def play(trial, batches):
        for _ in range(batches):
            size = Ratio(rng.normal(sizes[trial.number], 3, 16) * bool(sizes[0]), ones)
            returns = rng.normal(means[trial.number], 1, 16)
            trial.scores.append(Evaluation(returns, ones, ones, ones > 0, {limit.name: size}))
        trial.batches += batches

    race = Race([Trial(number, {}) for number in range(len(means))], "return", [limit])
    for trial in race.trials:
        play(trial, 1)
    race.run(135, play)
    assert sum(trial.batches for trial in race.trials) <= len(means) + 135
    return race.ranked()


def test_luck_does_not_pick_the_winner():
    # After one batch, the best would lead in about half of the races.
    races = [raced([0, 0, 0, 0.25, 0, 0, -5], [0] * 7, seed) for seed in range(20)]
    assert sum(ranked[0].number == 3 for ranked in races) >= 19
    assert {(ranked[-1].number, ranked[-1].batches) for ranked in races} == {(6, 1)}


def test_luck_does_not_keep_a_limit():
    # In one batch of five, the last would seem to keep it.
    assert {raced([0, 2, 4], [5, 9, 10.7], seed)[0].number for seed in range(20)} == {1}


@pytest.mark.parametrize(
    ("rule", "ranges", "options", "message"),
    [
        (always, {"actoin": (0, 1)}, {}, "did you mean action"),
        (lambda x, mask, a, b: a, {"a": (0, 1)}, {}, "'b'.* needs a range or a default"),
        (lambda x, a: a, {"a": (0, 1)}, {}, "cannot be called as"),
        (lambda a: a, {"a": (0, 1)}, {}, "gave 0"),
        (lambda x, mask, a: 1 // a, {"a": (0, 1)}, {}, "with a=0: .*ZeroDivisionError"),
        (always, {"action": (7, 8)}, {}, "with action=8: the rule always chose 8"),
        ("always", {"action": (0, 1)}, {}, "not a str"),
        (always, {}, {}, "needs a dict"),
        (always, {"action": (0, 1)}, {"trials": 0}, "trials must be"),
        (always, {"action": (0, 1)}, {"measure": "cost"}, "measure must be"),
    ],
)
def test_a_mistake_is_named(rule, ranges, options, message):
    with pytest.raises(jaxgae.ConfigError, match=message):
        jaxgae.tune_rule(rule, ranges, BRIEF, env=Target, **options)


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "summing.py").write_text("def rule(x, mask, a, b):\n    return a + b\n")
    (tmp_path / "target.toml").write_text(f'env.id = "python:{__name__}:Target"')
    words = "tune-rule python:summing:rule target.toml a=0:4 b=2 eval.episodes=4 --out search.svg"
    outcome = CliRunner().invoke(app, words.split())
    assert outcome.exit_code == 0, outcome.output
    assert "The best of 5 trials has a=1, b=2" in outcome.output
    assert (tmp_path / "search.svg").stat().st_size


def up_to(offer, action_mask, longest=0.5):
    return int(offer <= longest)


def test_whole_numbers_are_refused_for_a_fraction():
    with pytest.raises(jaxgae.ConfigError, match=r"write its ends as 0\.0 and 1\.0"):
        jaxgae.tune_rule(up_to, {"longest": (0, 1)}, "job_selection")


@pytest.mark.slow
def test_a_winner_that_is_worse_than_the_defaults_is_said_to_be():
    config = jaxgae.Config.load("job_selection", "eval.max_steps=300")
    with pytest.warns(UserWarning, match="defaults beat the best trial"):
        jaxgae.tune_rule(up_to, {"longest": [2.0, 3.0]}, config, trials=2)
