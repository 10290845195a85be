"""A simulator's limited key is refused as misspelt only beside a near twin."""

import pytest
from gymnasium.vector import SyncVectorEnv

import jaxgae
from tests.scripted import Counting, CountingTeam
from tests.toys import settings

pytestmark = pytest.mark.slow


def reporting():
    """It reports a spill only on each episode's third step."""
    return Counting(lambda count: {"cost": 1, "late_1": 0} | ({"spills": 1} if count == 3 else {}))


def config(key, *overrides):
    return settings("total_steps=256", f"constraints.{key}.at_most=1", *overrides)


@pytest.mark.parametrize(
    ("key", "meant", "env"),
    [
        ("spils", "spills", reporting),
        ("spillss", "spills", reporting),
        ("csot", "cost", reporting),
        ("Late1", "late_1", lambda: SyncVectorEnv([reporting] * 4)),
        ("spils", "spills", lambda: CountingTeam(reporting)),
    ],
)
def test_a_slip_is_refused_before_training(key, meant, env):
    with pytest.raises(jaxgae.ConfigError, match=f"names '{key}'.* had only '{meant}'"):
        jaxgae.train(config(key, f"env.report.{meant}=sum"), env=env)


@pytest.mark.parametrize("key", ["spills", "crashes", "lost", "late_2", "late_12"])
def test_a_rare_event_is_not(key):
    algorithm = jaxgae.make_algorithm(config(key), env=reporting)
    assert algorithm.driver.spec.info == (key,)


def test_a_slip_in_a_limited_ratio_is_refused():
    with pytest.raises(jaxgae.ConfigError, match=r"names 'spils'.* had only 'spills'"):
        jaxgae.train(config("share", "env.report.share=spils/cost"), env=reporting)


def test_a_near_twin_is_taken_once_both_are_reported():
    both = config("spill", "env.report.spill=sum", "env.report.spills=sum")
    assert {*jaxgae.make_algorithm(both, env=reporting).driver.spec.info} == {"spill", "spills"}
