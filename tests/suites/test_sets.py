"""Other libraries' lists of jobs and items, as sets."""

import pytest

import jaxgae
from jaxgae.envs import JobShop
from tests.suites import jssenv, using


@pytest.mark.parametrize("config", ["experiments/configs/knapsack_sets.toml", jssenv.CONFIG])
def test_a_config_trains_and_resumes(config, tmp_path):
    using.assert_trains_and_resumes(config, tmp_path)


def test_first_come_first_served_takes_as_long_in_jssenv_as_in_our_own_shop():
    shop = JobShop(file=jssenv.instance_file("ta01"))
    theirs = jaxgae.evaluate(jssenv.longest_waiting, jssenv.CONFIG)
    assert theirs.info["clock"] == shop.schedule(shop.rules()["fcfs"]).makespan
