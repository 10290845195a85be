"""The stages of a search on scripted scores, and then whole searches as users run them."""

import json
import math
import shutil
import types
from collections import Counter
from pathlib import Path

import pytest
from typer.testing import CliRunner

import jaxgae
from experiments import tuning as experiment
from jaxgae.api.survey import Survey
from jaxgae.cli import app
from jaxgae.evaluation.scores import summarize_scores
from tests.scripted import Scripted
from tests.toys import Wage, bare

pytestmark = pytest.mark.usefixtures("unplotted")

# 128 iterations, whose own clip lies outside the range.
CONFIG = bare("total_steps=32768", "learner.clip=1")
CLIP = {"learner.clip": (0.1, 0.9)}
JOBS = jaxgae.Config.load("job_selection", "total_steps=16384", "eval.max_steps=100")
RATES = {"learner.learning_rate": [0, 3e-3, 1e30]}


@pytest.fixture
def script(monkeypatch):
    """In place of training, `score(clip, share)` gives a rate, a summary's fields, or None to fail.

    `runs` gathers the config and the schedules' length of each.
    """
    found = types.SimpleNamespace(runs=[], score=lambda clip, share: -abs(clip - 0.3))

    def launch(call, plan, folders):
        for (index, folder), config, start in zip(
            folders.items(), plan.configs, plan.starts, strict=True
        ):
            given = found.score(config.learner.clip, config.total_steps / CONFIG.total_steps)
            rate, more = given if isinstance(given, tuple) else (given, {})
            found.runs.append((config, start.hyperparameters.iterations))
            seeds = config.num_seeds
            scores = summarize_scores([None] * seeds) | {"reward_rate": [rate] * seeds}
            failures = ["it diverged" if rate is None else None] * seeds
            summary = {"steps": config.total_steps, "eval": scores, "failures": failures, **more}
            call.results[index] = types.SimpleNamespace(summary=summary, policy=print)
            if folder:
                folder.path.mkdir()
                folder.summary.touch()

    monkeypatch.setattr("jaxgae.api.trials.launch", launch)
    monkeypatch.setattr("jaxgae.reports.plots.save", lambda *_, **__: None)
    return found


def lengths(script):
    return Counter(config.iterations for config, _ in script.runs)


@pytest.mark.slow
def test_a_fifth_go_on_with_schedules_of_their_own_length_and_other_seeds(script):
    best = jaxgae.tune(CONFIG, CLIP, env=Wage)
    assert lengths(script) == {8: 40, 32: 8, 128: 2 + 3}
    assert all(config.iterations == schedule for config, schedule in script.runs)
    seeds = {(config.iterations, config.seed) for config, _ in script.runs}
    assert len(seeds) == len({seed for _, seed in seeds}) == 3 + 3
    assert {config.learner.clip for config, _ in script.runs[-3:]} == {*best.settings.values()}
    assert [row["mean"] for row in best.table] == sorted(best.to_pandas()["mean"], reverse=True)
    assert [steps for steps, _ in best.table[0]["history"]] == [2048, 8192, 32768]
    # Optuna has learned from the scores, since the last trials lie nearer the best than the first.
    gaps = [abs(config.learner.clip - 0.3) for config, _ in script.runs]
    assert sum(gaps[24:40]) < sum(gaps[:16])


def test_a_short_run_has_the_batches_of_a_full_one(script):
    config = {"total_steps": 2**22, "max_devices": 1, "time.gamma": 0.9, "time.lam": 0.9}
    jaxgae.tune({**config, "learner.entropy_weight": 0}, CLIP, trials=6, env=Wage)
    sizes = {(x.env.num_envs, x.learner.rollout_steps, x.learner.epochs) for x, _ in script.runs}
    assert (sizes, lengths(script).keys()) == ({(32, 256, 2)}, {128, 512})


def test_trials_that_leave_nothing_to_the_survey_keep_what_it_chose(script):
    ranges = {"time.gamma": [0.9], "time.lam": [0.8, 0.9], "learner.entropy_weight": [0]}
    best = jaxgae.tune({"max_devices": 1}, ranges, env=Wage)
    assert all(config.learner.common_noise for config, _ in script.runs)
    assert best.settings["learner.common_noise"] is True


def test_the_full_length_decides_and_the_configs_own_settings_reach_it(script):
    script.score = lambda clip, share: clip if share < 1 else -clip
    choices = {"learner.clip": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]}
    assert jaxgae.tune(CONFIG, choices, env=Wage).settings == {"learner.clip": 0.5}
    best = jaxgae.tune(jaxgae.Config.load(CONFIG, "learner.clip=0.2"), choices, env=Wage)
    assert (best.settings, best.table[0]["is_own"]) == ({"learner.clip": 0.2}, True)
    half_life = jaxgae.tune(CONFIG, {"time.half_life": (1.0, 100.0)}, trials=1, env=Wage).settings
    assert half_life["time.half_life"] == pytest.approx(math.log(0.5) / math.log(0.99))


def test_the_default_horizon_is_tried_and_trials_share_one_environment_and_survey(
    script, monkeypatch
):
    made, surveys, measured = [], [], Survey._measured
    monkeypatch.setattr(Survey, "_measured", lambda *x: surveys.append(0) or measured(*x))
    config = jaxgae.Config.load(CONFIG, "time.gamma=null")
    ranges = {"time.horizon_decisions": (3.0, 3000.0)}
    best = jaxgae.tune(config, ranges, trials=3, env=lambda: made.append(0) or Wage(lasts=7.0))
    assert (len(made), len(surveys)) == (1, 1)
    assert best.table[0]["is_own"]
    usual = jaxgae.make_algorithm(config, env=Wage(lasts=7.0)).starts[0].hyperparameters
    assert best.settings["time.horizon_decisions"] == pytest.approx(1 / (7 * usual.discount_rate))


def test_where_the_leaders_diverge_late_the_next_best_gets_its_turn(script):
    script.score = lambda clip, share: None if share == 1 and clip > 0.35 else clip
    best = jaxgae.tune(CONFIG, {"learner.clip": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]}, env=Wage)
    assert (best.settings, best.scores) == ({"learner.clip": 0.3}, [0.3] * 3)
    assert [row["failure"] for row in best.table] == [None] * 3 + ["it diverged"] * 3


@pytest.mark.parametrize(("limit", "winner"), [(0.35, 0.3), (0.01, 0.1)])
def test_keeping_a_limit_comes_first_and_then_coming_near_it(script, limit, winner):
    class Costly(Wage):
        def step(self, key, state, action):
            return (), jaxgae.TimeStep(observation=0, info={"cost": 1.0})

    def score(clip, share):
        verdict = {"met": [clip < limit], "verdict": ["met" if clip < limit else "broken"]}
        return clip, {"constraints": {"cost": {"value": [clip], **verdict}}}

    script.score = score
    config = jaxgae.Config.load(CONFIG, {"constraints.cost.at_most": limit})
    best = jaxgae.tune(config, {"learner.clip": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]}, env=Costly)
    assert best.settings == {"learner.clip": winner}
    assert ("3 seed(s) missed a constraint" in repr(best)) == (winner > limit)


def test_settings_that_cannot_go_together_are_a_poor_trial(script):
    ranges = {"network.attention_size": [4, 8], "network.attention_heads": [4, 8]}
    failed = jaxgae.tune(CONFIG, ranges, env=Wage).table[-1]
    assert (*failed["settings"].values(), failed["failed_seeds"]) == (4, 8, 1)
    assert "must divide" in failed["failure"]


@pytest.mark.slow
def test_a_trial_that_raises_spoils_none_that_it_was_launched_with(script):
    script.score = lambda clip, share: 1 / (clip - 0.2)
    config = jaxgae.Config.load(CONFIG, "max_devices=2")
    table = jaxgae.tune(config, {"learner.clip": [0.1, 0.2, 0.3]}, env=Wage).table
    assert [row["mean"] for row in table] == pytest.approx([10, -10, None])
    assert table[2]["failure"].startswith("ZeroDivisionError")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*holds this search")
@pytest.mark.parametrize("stop", [11, 19, 24])
def test_a_stopped_search_ends_as_an_unbroken_one_and_repeats_no_run(script, tmp_path, stop):
    whole, usual = jaxgae.tune(CONFIG, CLIP, trials=18, env=Wage), script.score
    runs, script.runs = script.runs, []

    def stopping(clip, share):
        if len(script.runs) == stop:
            raise KeyboardInterrupt
        return usual(clip, share)

    script.score = stopping
    with pytest.raises(KeyboardInterrupt):
        jaxgae.tune(CONFIG, CLIP, trials=18, env=Wage, out=tmp_path)
    assert len(jaxgae.recover().table) == min(stop, 18)
    script.score = usual
    resumed = jaxgae.tune(CONFIG, CLIP, trials=18, env=Wage, out=tmp_path)
    assert (resumed.table, resumed.scores, script.runs) == (whole.table, whole.scores, runs)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*holds this search")
def test_a_folder_serves_one_search(script, tmp_path):
    def tune(config=CONFIG, ranges=CLIP, **changes):
        return jaxgae.tune(config, ranges, **{"trials": 2, "env": Wage(), **changes}, out=tmp_path)

    usual, script.score = script.score, lambda clip, share: None
    with pytest.raises(jaxgae.TrainingError, match=r"every trial failed.*it diverged"):
        tune(trials=3)
    script.score = usual
    tune()
    others = {"config": bare(), "ranges": {"learner.clip": (0.1, 0.8)}, "trials": 3}
    for name, other in {**others, "rank_by": "return", "env": Wage(pay=2.0)}.items():
        with pytest.raises(jaxgae.ConfigError, match=r"different search|another environment"):
            tune(**{name: other})
    with pytest.raises(jaxgae.ConfigError, match="different sweep"):
        jaxgae.sweep(CONFIG, [{}], env=Wage(), out=tmp_path)
    log, plan = tmp_path / "trials.jsonl", tmp_path / "plan.json"
    log.write_text(log.read_text().replace('"failures"', '"failure"', 1))
    with pytest.raises(jaxgae.ConfigError, match=r"line 1 of .* is damaged"):
        tune()
    plan.write_text(plan.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(jaxgae.ConfigError, match="newer jaxgae"):
        tune()


@pytest.mark.parametrize(
    ("ranges", "options", "message"),
    [
        ({"seed": (0, 9)}, {}, "luckiest"),
        ({"eval.episodes": (1, 9)}, {}, "scored alike"),
        ({"env.kwargs.pay": (1.0, 9.0)}, {}, "easiest would win"),
        ({"env.duration": (1.0, 9.0)}, {}, "easiest would win"),
        ({"env.hold.decision_cost": (0.0, 1.0)}, {}, "easiest would win"),
        ({"time.lam": (0.5, 1.5)}, {}, "time.lam"),
        ({"learner.epochs": (1.0, 4.0)}, {}, "learner.epochs"),
        ({"learner.lr": (0.1, 0.2)}, {}, "learning_rate"),
        (CLIP, {"rank_by": "reward"}, "rank_by"),
        (CLIP, {"trials": 0}, "trials"),
        (CLIP, {"env": "Cartpole"}, "CartPole"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(script, tmp_path, ranges, options, message):
    with pytest.raises(jaxgae.ConfigError, match=message):
        jaxgae.tune(CONFIG, ranges, **{"env": Wage, **options}, out=tmp_path)
    assert (script.runs, list(tmp_path.iterdir())) == ([], [])


@pytest.mark.slow
def test_the_command_compiles_once_and_its_folder_gives_the_policy(tmp_path, compilations):
    arguments = "job_selection", "total_steps=16384", "eval.max_steps=100", "--out", str(tmp_path)
    outcome = CliRunner().invoke(app, ["tune", *arguments, "learner.learning_rate=0,3e-3,1e30"])
    assert outcome.exit_code == 0, outcome.output
    assert "the winner, trial 0, trained again: reward rate 1.3" in outcome.output
    assert (tmp_path / "tuning.png").stat().st_size > 0

    compilations.clear()
    jaxgae.tune(jaxgae.Config.load(JOBS, "total_steps=5120"), {"time.lam": (0.5, 0.8)}, trials=6)
    with pytest.warns(UserWarning, match="holds this search"):
        best = jaxgae.tune(JOBS, RATES, out=tmp_path)
    assert compilations == []
    assert "finite" in best.table[-1]["failure"]
    assert best.policy(2).act([0, 1, 2])[0].tolist() == [1, 0, 0]
    stored = [json.loads((run / "config.json").read_text()) for run in best.run_dirs]
    assert [config["seed"] for config in stored] == [1, 2, 3]
    swept = jaxgae.sweep(JOBS, [row["settings"] for row in best.table[:2]])
    assert [row["mean"] for row in swept.table] == [row["mean"] for row in best.table[:2]]


@pytest.mark.slow
def test_a_stored_search_opens_with_all_its_trials(script, tmp_path):
    """It was stopped before its winner was trained again."""
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/search_1", tmp_path / "search")
    ranges = {"learner.learning_rate": (1e-5, 1e-2, "log"), "time.lam": [0.5, 0.85]}
    with pytest.warns(UserWarning, match="holds this search"):
        best = jaxgae.tune(JOBS, ranges, trials=6, out=folder)
    assert {config.seed for config, _ in script.runs} == {1, 2, 3}
    rows = map(json.loads, (folder / "trials.jsonl").read_text().splitlines())
    rates = [row["eval"]["reward_rate"] for row in rows if (row["share"], row["fresh"]) == (1, 0)]
    assert (len(best.table), best.table[0]["scores"]) == (6, max(rates))


@pytest.mark.slow
def test_a_simulator_that_crashes_under_some_settings_is_searched_on():
    licences = set()

    class Licensed(Scripted):
        def step(self, action):
            licences.add(self)
            if len(licences) > 2:
                raise OSError("the licence server is down")
            return super().step(action)

        def close(self):
            licences.discard(self)

    config = bare("total_steps=512", "eval.episodes=2", "env.num_envs=2")
    best = jaxgae.tune(config, {"env.num_envs": [4, 2]}, env=Licensed)
    assert (best.settings, best.failed_seeds) == ({"env.num_envs": 2}, 0)
    assert "licence server" in best.table[1]["failure"]
    assert best.mean == pytest.approx(
        jaxgae.evaluate(best.policy(), config, env=Scripted).mean_return
    )


@pytest.mark.slow
def test_the_experiment_prints_its_table(capsys):
    experiment.main({"jobs": JOBS}, ranges={"learner.learning_rate": [0, 3e-3]}, seeds=2)
    assert "| the place of `tune`'s winner among the full runs | 1 |" in capsys.readouterr().out
