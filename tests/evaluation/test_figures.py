"""`env.report`, against figures that are worked out by hand."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import jaxgae
from jaxgae import ConfigError, TimeStep
from tests.toys import bare, settings

KINDS = "sum", "last", "mean", "rate", "time_mean"
# An episode's steps last 1, 2, 3 and 4. They report 2, 6 and 4, and the last reports nothing.
VALUES = 2.0, 6.0, 4.0, np.nan
ANSWERS = {"sum": 12, "last": 4, "mean": 4, "rate": 12 / 10, "time_mean": (2 + 12 + 12) / 6}
# A total, over the integral of a level.
ANSWERS["ratio"] = 12 / (2 + 12 + 12)
REPORT = [*(f"env.report.{kind}={kind}" for kind in KINDS), "env.report.ratio=sum/time_mean"]


class Reporting:
    observation_space, action_space = spaces.Discrete(5), spaces.Discrete(2)

    def reset(self, key):
        return 0, TimeStep(observation=0)

    def step(self, key, count, action):
        info = dict.fromkeys(KINDS, jnp.array(VALUES)[count])
        info["deep"] = {"pair": jnp.ones(2), "one": 1}
        ended = count == 3
        return count + 1, TimeStep(
            observation=count + 1, duration=count + 1, terminated=ended, info=info
        )


class ReportingSimulator(gymnasium.Env):
    observation_space, action_space = Reporting.observation_space, Reporting.action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return 0, {}

    def step(self, action):
        info = dict.fromkeys(KINDS, VALUES[self.count]) if self.count < 3 else {}
        self.count += 1
        return self.count, 0.0, self.count == 4, False, {**info, "d_ts": self.count}


class ReportingTeam(Reporting):
    """Two members, who report the single agent's figure plus and minus one."""

    num_members = 2

    def reset(self, key):
        return 0, TimeStep(observation=jnp.zeros(2, int))

    def step(self, key, count, action):
        count, step = super().step(key, count, action)
        info = {kind: step.info[kind] + jnp.array([1, -1]) for kind in KINDS}
        return count, step.replace(observation=jnp.full(2, count), info=info)


def idle(observation, action_mask):
    return 0


@pytest.mark.slow
@pytest.mark.parametrize("env", [Reporting, ReportingSimulator])
def test_every_kind_reaches_the_log_the_plot_and_the_summary(env, tmp_path):
    # Rollouts of 6 steps cut episodes in two, and a row of the log holds whole ones.
    sizes = "learner.rollout_steps=6", "log_every=48", "total_steps=96"
    config = bare(*REPORT, *sizes)
    result = jaxgae.train(config, env=env, out=tmp_path / "run")
    for kind, answer in ANSWERS.items():
        assert [row[f"info.{kind}"] for row in result.metrics] == pytest.approx([answer] * 2)
        assert result.summary["eval"]["info"][kind] == pytest.approx([answer])
    assert not [name for name in result.metrics[0] if name.startswith("_")]
    (line,) = jaxgae.plot(tmp_path / "run", metric="info.time_mean").axes[0].lines
    assert line.get_ydata() == pytest.approx([ANSWERS["time_mean"]] * 2)
    longer = jaxgae.resume(tmp_path / "run", env=env, total_steps=144)
    assert longer.metrics[-1]["info.sum"] == pytest.approx(12)


def test_members_amounts_add_up_and_their_levels_are_averaged():
    found = jaxgae.evaluate(idle, settings(*REPORT), env=ReportingTeam()).info
    assert found == pytest.approx({**ANSWERS, "sum": 24, "rate": 2.4, "ratio": 24 / 26})


def test_held_steps_all_count():
    found = jaxgae.evaluate(
        idle, settings(*REPORT, "env.hold.ticks=[2]", "env.hold.chosen_by=chance"), env=Reporting()
    ).info
    # Per decision: (2 + 6) / 2 and then 4. The second's level of 4 stands for all of its time.
    level = 14 + 4 * 7
    assert found == pytest.approx({**ANSWERS, "time_mean": level / 10, "ratio": 12 / level})


def test_a_cut_episode_counts_up_to_the_cut():
    with pytest.warns(UserWarning, match="per episode, but no episode ended"):
        found = jaxgae.evaluate(idle, settings(*REPORT, "eval.max_steps=2"), env=Reporting()).info
    assert found == pytest.approx(
        {"sum": None, "last": None, "mean": 4, "rate": 8 / 3, "time_mean": 14 / 3, "ratio": 8 / 14}
    )


@pytest.mark.parametrize(
    ("report", "message"),
    [
        ({"lat": "sum"}, "names 'lat', but the environment's info has .*'last'"),
        ({"deep.pair": "sum"}, r"must be one number.* has shape \(2,\)"),
        ({"sum": "total"}, "env.report.sum: should be 'sum', 'last'"),
    ],
)
def test_a_figure_that_cannot_be_read_is_named(report, message):
    def trace():
        algorithm = jaxgae.make_algorithm({"env": {"report": report}}, env=Reporting())
        jax.eval_shape(lambda key: algorithm.step(algorithm.init(key)), jax.random.key(0))

    with pytest.raises(ConfigError, match=message):
        trace()


def test_a_key_that_a_simulator_never_gives_has_no_value():
    config = settings("env.report.lat=sum", "constraints.Rate.at_most=1")
    with pytest.warns(UserWarning, match="had no '(lat|Rate)' in evaluation"):
        (row,) = jaxgae.compare({"idle": idle}, config, env=ReportingSimulator).table
    assert (row["info"], row["verdicts"]) == ({"lat": None, "Rate": None}, {"Rate": "undecided"})


class Spilling(ReportingSimulator):
    def step(self, action):
        return *super().step(action)[:4], {"spills": 1} if action else {}


def test_a_key_that_only_another_contestant_brings_about_is_0():
    rules, config = {"idle": idle, "rash": lambda seen, mask: 1}, settings("env.report.spills=sum")
    table = jaxgae.compare(rules, config, env=Spilling).table
    assert [row["info"]["spills"] for row in table] == [0, 4]


@pytest.mark.slow
def test_a_run_gives_no_value_for_a_key_that_was_never_reported():
    sizes = "learner.rollout_steps=6", "log_every=48", "total_steps=96"
    config = bare("env.report.spills=sum", "env.report.spils=sum", *sizes)
    with pytest.warns(UserWarning, match="had no 'spils'"):
        result = jaxgae.train(config, env=Spilling)
    found = result.summary["eval"]["info"]
    assert [row["info.spils"] for row in result.metrics] + found["spils"] == [None] * 3
    assert found["spills"][0] in range(5)
