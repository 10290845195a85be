"""`explain` from end to end, on problems whose trees are known."""

import re

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence
from typer.testing import CliRunner

import jaxgae
from jaxgae import exact
from jaxgae.cli import app
from jaxgae.envs import JobSelection
from tests.compatibility.cases_2 import Yard
from tests.policies.making import random_policy

pytestmark = pytest.mark.slow

NAMES = 'env.observation_names=["offer"]', 'env.action_names=["reject", "accept"]'
OFFERS = jaxgae.Config.load("job_selection", *NAMES, "eval.max_steps=100")
SMALL = {"eval": {"episodes": 4}}


@pytest.fixture(autouse=True)
def small_rounds(monkeypatch):
    monkeypatch.setattr("jaxgae.api.explanation._LEAST_DECISIONS", 1)


def every_job(offer, action_mask):
    return 1


def no_long_jobs(offer, action_mask):
    return int(offer < 2)


def short_jobs(offer, action_mask):
    return int(offer == 0)


def odd_jobs(offer, action_mask):
    return int(offer != 1)


class Quiz(gymnasium.Env):
    """Shows random observations for 200 steps, and pays `pay(observation, action)`."""

    def __init__(self, observation_space, action_space, pay=lambda seen, action: 0.0):
        self.observation_space, self.action_space, self.pay = observation_space, action_space, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.seen, self.steps = self.observation_space.sample(), 0
        return self.seen, {}

    def step(self, action):
        reward, self.seen = float(self.pay(self.seen, action)), self.observation_space.sample()
        self.steps += 1
        return self.seen, reward, self.steps == 200, False, {}


def test_the_story_of_a_known_rule():
    story = jaxgae.explain(short_jobs, OFFERS, against=every_job, seed=3)
    assert [story.rule(offer) for offer in range(3)] == [1, 0, 0]
    assert (story.rule.leaves, story.agreement, story.kept) == (2, 1, 1)
    assert set(jaxgae.record(story.rule, OFFERS).to_pandas().query("offer > 0").action) == {
        "reject"
    }
    (row,) = story.differences
    assert row == {
        "share": pytest.approx(0.5, abs=0.015),
        "rule": "accept",
        "policy": "reject",
        "where": "offer > 0",
        "covered": 1,
    }
    assert re.search(r"accept +# (49|50|51)% of decisions", str(story))
    assert "keeps 100% of the policy's gain on the rule." in str(story)
    # The tree is compiled into an evaluation, and scores there as it does when it is called.
    players = {"rule": every_job, "tree": story.rule.__call__, "policy": short_jobs}
    assert story.comparison.table == jaxgae.compare(players, OFFERS, seed=3).table


def test_the_share_that_is_kept_is_the_solvers():
    tables = JobSelection().tables()
    story = jaxgae.explain(short_jobs, OFFERS, against=no_long_jobs, leaves=1)
    rule, tree, policy = (
        exact.evaluate(tables, [own(x, None) for x in range(3)], objective="average").reward_rate
        for own in (no_long_jobs, story.rule, short_jobs)
    )
    low, high = story.kept_interval
    assert story.kept == pytest.approx((tree - rule) / (policy - rule), abs=high - low)
    assert low < story.kept < high < 0
    assert story.agreement == pytest.approx(0.5, abs=0.015)


@pytest.mark.parametrize(
    ("against", "words"),
    [
        (None, "The tree is within noise of the policy"),
        (odd_jobs, "The policy's gain on the rule is within noise"),
        (short_jobs, "The policy is worse than the rule"),
    ],
)
def test_no_share_is_given_of_a_gain_that_is_not_there(against, words):
    story = jaxgae.explain(odd_jobs, OFFERS, against=against)
    assert (story.kept, story.kept_interval) == (None, None)
    assert words in str(story)
    assert bool(story.differences) == (against is short_jobs)


def test_the_command(tmp_path):
    (tmp_path / "offer_rules.py").write_text(
        "def short(offer, mask): return int(offer == 0)\ndef every(offer, mask): return 1"
    )
    words = ["python:offer_rules:short", "--config", "job_selection", *NAMES, "eval.max_steps=100"]
    words += ["--against", "python:offer_rules:every", "--out", "tree.svg"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        patch.syspath_prepend(tmp_path)
        outcome = CliRunner().invoke(app, ["explain", *words])
        refused = CliRunner().invoke(app, ["explain", *words, "--leaves", "0"])
    assert outcome.stdout.startswith("if offer == 0:\n    accept"), outcome.output
    assert "keeps 100%" in outcome.stdout
    assert "offer &gt; 0" in (tmp_path / "tree.svg").read_text()
    assert (refused.exit_code, refused.output.count("\n")) == (2, 1)


def test_a_teams_members_share_the_tree_and_only_their_decisions_count():
    """A busy member goes on seeing the offer that it took, which is mostly a long one."""
    config = jaxgae.Config.load("job_crew", *NAMES, "eval.max_steps=100")
    story = jaxgae.explain(no_long_jobs, config)
    assert str(story.rule) == "if offer <= 1:\n    accept\nelse:\n    reject"
    assert re.search(r"accept +# (79|80|81)% of decisions", str(story))
    assert story.comparison.table[1]["gain"] == 0


def test_a_rules_dear_mistakes_are_found_by_what_the_trees_earn():
    """One split can serve the common case, which pays 1, or the rare one, which pays 100."""

    def rule(seen, action_mask):
        return 2 if seen[0] == 9 else int(seen[1] > 2)

    def pay(seen, action):
        return (action == rule(seen, None)) * (100 if action == 2 else 1)

    story = jaxgae.explain(
        rule, SMALL, env=Quiz(MultiDiscrete([10, 5]), Discrete(3), pay), leaves=2
    )
    assert story.rule([9, 0]) == story.rule([9, 4]) == 2


class Ridge(Quiz):
    """The first entry is 1 for good after a wrong answer, which the rule alone never gives."""

    def reset(self, **arguments):
        self.seen = super().reset(**arguments)[0] * [0, 1]
        return self.seen, {}

    def step(self, action):
        fell = action != self.rule(self.seen, None) or (self.seen[0] and self.steps % 4)
        seen, _, *rest = super().step(action)
        self.seen = np.array([bool(fell), seen[1]])
        return self.seen, -float(self.seen[0]), *rest

    @staticmethod
    def rule(seen, action_mask):
        return 2 if seen[0] else seen[1] % 2


def test_the_tree_learns_the_way_back_from_its_own_mistakes():
    story = jaxgae.explain(
        Ridge.rule, SMALL, env=Ridge(MultiDiscrete([10, 5]), Discrete(3)), leaves=4
    )
    assert [story.rule([1, second]) for second in range(5)] == [2] * 5


def test_a_policys_tree_has_all_parts_of_its_action_and_none_of_the_critics_inputs():
    seen = Dict(image=Box(0, 255, (9, 9, 1), np.uint8), place=Box(-1, 1, (1,)))
    taken = Dict(force=Box(-9, 9, (1,)), gears=MultiDiscrete([2, 3]))
    policy = random_policy(seen, taken, critic_only=("image",), channels=())
    story = jaxgae.explain(policy, SMALL, env=Quiz(seen, taken), leaves=24)
    assert story.agreement > 0.9
    places = np.linspace(-1, 1, 100, dtype=np.float32)[:, None]
    wanted, _ = policy.act({"place": places})
    found = [story.rule({"place": place}) for place in places]
    assert np.mean([own["gears"] for own in found] == wanted["gears"]) > 0.95
    forces = [own["force"] for own in found]
    np.testing.assert_allclose(forces, wanted["force"], atol=0.1 * np.ptp(wanted["force"]))


def test_a_rule_that_remembers_is_refused_but_may_be_the_baseline():
    class Alternating:
        last = 0

        def __call__(self, offer, action_mask):
            self.last = 1 - self.last
            return self.last

    with pytest.raises(jaxgae.ConfigError, match="So it remembers"):
        jaxgae.explain(Alternating(), OFFERS)
    rows = jaxgae.explain(short_jobs, OFFERS, against=Alternating()).differences
    assert [row["share"] for row in rows] == pytest.approx([0.25, 0.25], abs=0.015)


@pytest.mark.parametrize(
    ("seen", "architecture", "words"),
    [
        (Box(0, 255, (9, 9, 1), np.uint8), None, "is an image"),
        (Dict(jobs=Sequence(Discrete(2))), None, "'jobs' is a sequence"),
        (Dict(a=Box(0, 1, (2048,)), b=Box(0, 1, (2048,))), None, "come to 4,098"),
        (Discrete(2), {"memory": "gru"}, "remembers earlier steps"),
        (Discrete(2), {"previous": ("reward",)}, "remembers earlier steps"),
    ],
)
def test_what_no_tree_can_serve_is_refused_before_any_step(seen, architecture, words):
    policy = random_policy(seen, Discrete(2), **architecture) if architecture else every_job
    env = Quiz(seen, Discrete(2), lambda *_: pytest.fail("a step was taken"))
    with pytest.raises(jaxgae.ConfigError, match=words):
        jaxgae.explain(policy, {"env": {"max_items": 99}}, env=env)


def test_a_team_of_several_kinds_and_bad_arguments_are_refused():
    with pytest.raises(jaxgae.ConfigError, match="several kinds of member"):
        jaxgae.explain(every_job, env=Yard())
    for arguments, words in [({"leaves": 2.5}, "whole number"), ({"against": "fifo"}, "not a str")]:
        with pytest.raises(jaxgae.ConfigError, match=words):
            jaxgae.explain(every_job, OFFERS, **arguments)
