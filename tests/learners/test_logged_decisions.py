"""Starting from a recording, a DataFrame or a CSV file."""

import json

import chex
import numpy as np
import onnx
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxgae
from jaxgae import Config, ConfigError, exact
from jaxgae.api.agents import make_agent
from jaxgae.api.logged_decisions import digest, read_log
from jaxgae.api.parts import Parts
from jaxgae.models.agent import bare_agent
from jaxgae.models.architecture import Conventions
from jaxgae.policies.policy import Policy
from tests.scripted import Counting, Scripted, driven
from tests.teams.unlike import JaxCrew
from tests.toys import bare

NAMES = {"env.observation_names": ["count"], "env.action_names": ["slow", "=fast", "NA"]}
LOG = pd.DataFrame({"action": ["slow", "=fast", "NA"], "note": "any", "count": [1, 2, 0]})


def read(origin, names=NAMES):
    with driven(Scripted, names) as driver:
        return read_log(origin, driver.spec, bare_agent(driver.spec)).logged


@pytest.mark.parametrize("actions", [LOG["action"], [-1, 0, 1], [-1.0, "0", " NA"]])
def test_an_action_is_its_name_or_its_number(actions):
    logged = read(LOG.assign(action=actions))
    assert logged.action.tolist() == [-1, 0, 1]
    assert logged.observation.tolist() == [[1], [2], [0]]
    assert logged.action_mask.all()


def test_a_recording_its_table_and_its_file_are_read_alike(tmp_path):
    config = Config.load(NAMES, "env.num_envs=2")
    recording = jaxgae.record(lambda seen, mask: int(seen[0] % 2) - 1, config, env=Scripted)
    recording.to_csv(tmp_path / "log.csv")
    logged = read(recording, {})
    assert logged.action.tolist() == [-1, 0, -1]
    assert logged.action_mask[:, 2].tolist() == [True, False, False]
    chex.assert_trees_all_equal(logged, read(recording.to_pandas()), read(tmp_path / "log.csv"))
    with driven("Maintenance") as other, pytest.raises(ConfigError, match="observation_space is"):
        read_log(recording, other.spec, bare_agent(other.spec))


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (LOG[:0], "no rows"),
        (LOG.rename(columns={"count": "Counts"}), "needs the column 'count'.*did you mean Counts"),
        (LOG.rename(columns={"note": "count"}), "two columns 'count'"),
        (LOG.drop(columns="action"), "needs the column 'action'"),
        (LOG.assign(action=["slow", "slw", "NA"]), "row 1.*'slw'.*did you mean slow"),
        (LOG.assign(action=[0, 1, 2]), "row 2.*is 2.*numbered from -1"),
        (LOG.assign(action=[0, 0.5, 1]), "row 1.*is 0.5"),
        (LOG.assign(action=["slow", None, "NA"]), "row 1.*'action'"),
        (LOG.assign(count=[1, np.nan, 0]), "row 1.*'count' is nan, which is no finite"),
        (LOG.assign(count=["1", "2", "0,5"]), "row 2.*'0,5', which is no number"),
        (LOG.assign(count=pd.Timestamp("2020-01-01")), "row 0.*no number"),
        (LOG.assign(**{"allowed.slow": 1}), "needs the column 'allowed.=fast'"),
        (LOG.assign(**{f"allowed.{x}": [1, 0, 1] for x in LOG["action"]}), "row 1.*forbids"),
    ],
)
def test_a_bad_log_is_refused(log, message):
    with pytest.raises(ConfigError, match=f"start_from: .*{message}"):
        read(log)


def test_numbers_are_not_guessed_at_where_names_look_like_them():
    names = NAMES | {"env.action_names": ["0", "1", "2"]}
    assert read(LOG.assign(action=["0", "1", "1"]), names).action.tolist() == [-1, 0, 0]
    with pytest.raises(ConfigError, match="must come as text"):
        read(LOG.assign(action=[0, 1, 1]), names)


def test_a_sweep_tells_logs_apart_that_print_alike():
    first = pd.DataFrame({"action": np.zeros(1000, int)})
    second = first.assign(action=(first.index == 500).astype(int))
    assert digest(first) == digest(first.copy()) != digest(second)


@pytest.mark.slow
@pytest.mark.usefixtures("unplotted")
def test_a_run_starts_as_its_log_with_true_values_and_resumes_without_it(tmp_path):
    (file := tmp_path / "log.csv").write_text("offer,action\n0,accept\n1,1\n2,reject\n")
    config = Config.load("job_selection", "total_steps=65536", "eval.episodes=0")
    out = tmp_path / "run"
    jaxgae.train(config, start_from=file, out=out, callbacks=[lambda report: True])
    first, offers = jaxgae.load_policy(out), [0, 1, 2]
    assert first.act(offers)[0].tolist() == [1, 1, 0]
    rate = json.loads((out / "config.json").read_text())["time"]["discount_rate"]
    tables = jaxgae.envs.JobSelection().tables()
    values = exact.evaluate(tables, first.probabilities(offers), discount_rate=rate).values
    assert np.asarray(first.value(offers)) == pytest.approx(values, rel=0.05)

    first.to_onnx(tmp_path / "policy.onnx")
    found = {x.key: json.loads(x.value) for x in onnx.load(tmp_path / "policy.onnx").metadata_props}
    assert found == {"observation_names": ["offer"], "action_names": ["reject", "accept"]}
    file.unlink()
    assert jaxgae.resume(out, total_steps=1024).steps == 1024


def test_each_member_is_dealt_the_episodes_of_its_kind_in_order():
    """The file is by time, so its episodes and members are mixed. Only the critic sees "secret"."""
    steps = {"episode": [0, 1, 0, 1], "member": "scout", "action": [0, 1, 1, 0]}
    scouts = pd.DataFrame(steps | {"observation": [10, 10.2, 10.1, 10.3]})
    lifters = pd.DataFrame(steps | {"member": "lifter", "load[0]": 100, "load[1]": 101})
    log = pd.concat([scouts, lifters.assign(action=0.5)]).sort_index()
    config = Config.load({"network": {"memory": "gru", "critic_only": ["secret"]}})
    with driven(JaxCrew()) as driver:
        spec, agent = driver.spec, make_agent(config, driver.spec, Parts(), Conventions())
    rows, before = read_log(log, spec, agent).batch(0, (5, 1, 3))
    assert_allclose(rows.observation["scout"][:, 0, 0, 0], [10, 10.1, 10.2, 10.3, 10])
    assert rows.first[:, 0, 0].tolist() == [True, False, True, False, True]
    assert before.action["scout"][1:4, 0, 0].tolist() == [0, 1, 1]
    assert_allclose(rows.observation["scout"][:2, 0, 2, 0], [10.2, 10.3])
    assert (rows.action["lifter"][:, 0, 1] == 0.5).all()
    for column in ("episode", "member"):
        with pytest.raises(ConfigError, match=f"needs the column '{column}'"):
            read_log(log.drop(columns=column), spec, agent)


@pytest.mark.slow
def test_a_memory_learns_what_only_an_earlier_row_shows():
    """In each episode of three steps, the log keeps naming the first of its random cues."""
    cues = np.random.default_rng(0).integers(2, size=(40, 3))
    log = pd.DataFrame({"observation": cues.ravel(), "action": cues[:, 0].repeat(3)})
    sizes = "network.memory_size=4", "learner.rollout_steps=6", "learner.imitation_steps=120"
    config = bare("network.memory=gru", "network.shared=true", *sizes)
    algorithm = jaxgae.make_algorithm(
        config, env=Counting, start_from=log.assign(episode=log.index // 3)
    )
    policy = Policy(algorithm.agent, algorithm.starts[0].weights)
    first, memory = policy.act([[0], [0], [1], [1]])
    later, _ = policy.act([[0], [1], [0], [1]], memory)
    assert first.tolist() == later.tolist() == [0, 0, 1, 1]
