"""What a SimPy model's requests, payments and figures become."""

import copy
import pickle
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import simpy
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.utils.env_checker import check_env

import jaxgae
from jaxgae.adapters.simulators import simpy_agent
from jaxgae.adapters.simulators.steps import PAYMENTS_KEY, Misreport
from jaxgae.envs import from_simpy


def make(model, until=None):
    return from_simpy(model, Discrete(100), Discrete(3), until)


def play(model, until=None, action=1):
    """Return an episode's observations, its (reward, duration)s, its ending and its infos."""
    env = make(model, until)
    observation, info = env.reset(seed=0)
    seen, steps, infos, terminated, truncated = [observation], [], [info], False, False
    while not (terminated or truncated):
        observation, reward, terminated, truncated, info = env.step(action)
        seen.append(observation)
        steps.append((reward, info["d_ts"]))
        infos.append(info)
    assert terminated != truncated
    return seen, steps, "terminated" if terminated else "truncated", infos


def ticking(sim, every=1):
    while True:
        yield sim.timeout(every)


def test_sums_and_rates_keep_their_times():
    def model(sim, agent, rng):
        agent.pay(100)
        agent.pay_rate(-1)
        yield sim.timeout(7)
        action = yield agent.decide(4)
        agent.pay(action)
        agent.pay(2)
        yield sim.timeout(2)
        agent.pay_rate(3)
        yield sim.timeout(1)
        agent.pay(5)
        yield agent.decide(6)
        yield sim.timeout(4)

    seen, steps, ending, infos = play(model)
    assert (seen, steps, ending) == ([4, 6, 6], [(9, 3), (12, 4)], "terminated")
    assert sorted(infos[1][PAYMENTS_KEY]) == [(-2, 0, 2), (3, 0, 0), (3, 2, 1), (5, 3, 0)]


def test_processes_that_start_together_see_each_others_actions():
    def model(sim, agent, rng):
        stock = [10]

        def clerk(name):
            for _ in range(2):
                taken = yield agent.decide(stock[0])
                stock[0] -= taken
                agent.pay(name)
                yield sim.timeout(5)

        for name in (1, 2):
            sim.process(clerk(name))

    assert play(model)[:2] == ([10, 9, 8, 7, 7], [(1, 0), (2, 5), (1, 0), (2, 5)])


@pytest.mark.parametrize(("lazy", "expected"), [(False, [2, 2, 2]), (True, [2, 1])])
def test_requests_woken_by_one_event_are_fresh_only_as_functions(lazy, expected):
    answers = []

    def model(sim, agent, rng):
        jobs, bell = [2], sim.timeout(1)

        def machine(name):
            yield bell
            question = lambda: jobs[0], lambda: np.arange(3) < jobs[0]
            action = yield agent.decide(*(part if lazy else part() for part in question))
            answers.append((name, action))
            yield sim.timeout(0)
            jobs[0] -= 1

        for name in "abc":
            sim.process(machine(name))

    seen, steps, _, infos = play(model, action=0)
    assert seen[:-1] == expected
    assert [info["action_mask"].sum() for info in infos[:-1]] == expected
    assert answers == [("a", 0), ("b", 0), ("c", None if lazy else 0)]
    assert {duration for _, duration in steps} == {0}


def test_an_interrupted_process_is_not_asked():
    def model(sim, agent, rng):
        bell = sim.timeout(1)

        def first():
            yield bell
            yield agent.decide(1)
            waiting.interrupt()

        def second():
            yield bell
            try:
                yield agent.decide(2)
            except simpy.Interrupt:
                yield sim.timeout(3)
                yield agent.decide(3)

        sim.process(first())
        waiting = sim.process(second())

    assert play(model)[:2] == ([1, 3, 3], [(0, 3), (0, 0)])


def test_a_decision_without_a_mask_allows_everything():
    def model(sim, agent, rng):
        yield agent.decide(0, action_mask=[False, True, True])
        yield agent.decide(0)

    assert [info["action_mask"].tolist() for info in play(model)[3][:2]] == [[0, 1, 1], [1, 1, 1]]


@pytest.mark.parametrize(("until", "decisions"), [(0.5, 1), (8, 2), (9, 3)])
def test_until_truncates_at_a_decision_and_loses_nothing(until, decisions):
    def model(sim, agent, rng):
        agent.pay_rate(1)
        while True:
            yield agent.decide(sim.now)
            yield sim.timeout(4)
            agent.pay(10)

    seen, steps, ending, _ = play(model, until)
    assert (seen[-1], steps, ending) == (4 * decisions, [(14, 4)] * decisions, "truncated")


def test_a_model_that_runs_on_without_asking_terminates_at_until():
    def model(sim, agent, rng):
        yield agent.decide(0)
        agent.pay_rate(1)
        while True:
            yield sim.timeout(4)
            agent.pay(100)

    assert play(model, until=10)[1:3] == ([(210, 10)], "terminated")


@pytest.mark.parametrize(
    ("leave", "last_step"),
    [
        (lambda agent: agent.pay_rate(-2), (-14, 10)),
        (lambda agent: agent.report_level(queue=1), (0, 10)),
        (lambda agent: None, (0, 3)),
    ],
)
def test_what_accrues_runs_on_to_until_when_events_run_out(leave, last_step):
    def model(sim, agent, rng):
        yield agent.decide(0)
        yield sim.timeout(3)
        leave(agent)

    assert play(model, until=10)[1:3] == ([last_step], "terminated")


@pytest.mark.parametrize("until", [None, 10])
@pytest.mark.parametrize("raises", [False, True])
def test_a_model_may_stop_itself(until, raises):
    def model(sim, agent, rng):
        sim.process(ticking(sim))
        agent.pay_rate(-1)
        yield agent.decide(0)
        end = sim.timeout(2.5)
        end.callbacks += [] if raises else [simpy.core.StopSimulation.callback]
        yield end
        raise simpy.core.StopSimulation

    assert play(model, until)[1:3] == ([(-2.5, 2.5)], "terminated")


def test_means_and_last_values_are_those_of_the_reports():
    def model(sim, agent, rng):
        for waits in [1], [], [2, 6, 3]:
            yield agent.decide(0)
            for wait in waits:
                agent.report(wait=wait, latest=wait, total=wait)

    config = {"env": {"report": {"wait": "mean", "latest": "last", "total": "sum"}}}
    score = jaxgae.evaluate(lambda seen, mask: 0, config, env=make(model))
    assert score.info == pytest.approx({"wait": 3, "latest": 3, "total": 12})


def test_amounts_add_up_and_levels_are_averaged_over_time():
    def model(sim, agent, rng):
        agent.report(late=50)
        agent.report_level(queue=2)
        yield sim.timeout(1)
        yield agent.decide(0)
        agent.report(late=1)
        yield sim.timeout(3)
        agent.report(late=True)
        agent.report_level(queue=6, heat=5)
        yield sim.timeout(1)
        yield agent.decide(0)
        agent.report_level(queue=9)
        yield agent.decide(0)
        yield sim.timeout(2)

    figures = [[info.get(key) for key in ("late", "queue", "heat")] for info in play(model)[3][1:]]
    assert figures == [[2, 3, 5], [None, 9, 5], [None, 9, 5]]


def drawing(sim, agent, rng):
    state = {"level": np.zeros(1), "kind": 0}
    while True:
        state["level"][0] = rng.random()
        action = yield agent.decide(state, action_mask=[1, 1])
        yield sim.timeout(rng.exponential(size=1 + action).sum())


def make_drawing():
    return from_simpy(drawing, Dict(level=Box(0, 1), kind=Discrete(2)), Discrete(2), 5)


def test_it_is_a_gymnasium_environment():
    check_env(make_drawing(), skip_render_check=True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_running_environment_can_be_copied(duplicate):
    env = make_drawing()
    first, _ = env.reset(seed=1)
    twin = duplicate(env)
    with pytest.raises(gymnasium.error.ResetNeeded):
        twin.step(0)
    assert env.step(1)[0] != first
    # What the first episode drew has no effect on the second.
    assert env.reset()[0] == twin.reset()[0] != first
    assert twin.reset(seed=1)[0] == first


def test_an_episode_with_nothing_to_decide_is_drawn_again():
    def model(sim, agent, rng):
        if rng.random() < 0.5:
            yield agent.decide(7)

    assert {make(model).reset(seed=seed)[0] for seed in range(20)} == {7}


def asks_then(mistake):
    def model(sim, agent, rng):
        yield agent.decide(0)
        yield mistake(sim, agent) or sim.timeout(1)

    return model


@pytest.mark.parametrize(
    ("model", "until", "message"),
    [
        (lambda sim, agent, rng: None, None, "no decision before running out of events"),
        (lambda sim, agent, rng: ticking(sim), 10, "no decision before reaching `until`"),
        (lambda sim, agent, rng: ticking(sim), None, "ran 500 events, to time 499, without asking"),
        (lambda sim, agent, rng: ticking(sim, 0), 10, "ran 500 events, to time 0, without asking"),
        (lambda sim, agent, rng: agent.decide(0), None, "without yielding it"),
        (lambda sim, agent, rng: sim.run(until=5), None, r"called sim.run\(\)"),
        (asks_then(lambda sim, agent: agent.decide(0) and None), None, "without yielding it"),
        (asks_then(lambda sim, agent: agent.decide(0, [1, 1, 0])), None, "none with its first"),
        (asks_then(lambda sim, agent: agent.pay(np.nan)), None, "agent.pay a value that is not"),
        (asks_then(lambda sim, agent: agent.pay_rate("1")), None, "pay_rate a value that is not"),
        (asks_then(lambda sim, agent: agent.report(late=[1])), None, "late a value that is not"),
        (asks_then(lambda sim, agent: agent.report(d_ts=1)), None, "choose another name"),
        (
            asks_then(lambda sim, agent: agent.report(n=1) or agent.report_level(n=1)),
            None,
            "both as an amount and as a level",
        ),
    ],
)
def test_a_mistake_in_the_model_is_named(model, until, message, monkeypatch):
    monkeypatch.setattr(simpy_agent, "MOST_EVENTS", 500)
    with pytest.raises(Misreport, match=message):
        play(model, until)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda sim: None, Discrete(1), Discrete(1)), r"function of \(sim, agent, rng\)"),
        ((simpy.Environment(), Discrete(1), Discrete(1)), r"function of \(sim, agent, rng\)"),
        ((drawing, Discrete(1), 3), "action_space must be a Gymnasium space"),
        ((drawing, Discrete(1), Discrete(1), 0), "until must be a positive time"),
        ((drawing, Discrete(1), Discrete(1), "5"), "until must be a positive time"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(jaxgae.ConfigError, match=message):
        from_simpy(*arguments)


@pytest.mark.slow
def test_simpy_is_needed_only_for_a_model():
    code = "import sys; sys.modules['simpy'] = None; import jaxgae.envs as e; e.from_simpy(0, 0, 0)"
    outcome = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "simpy is not installed: pip install 'jaxgae[simpy]'" in outcome.stderr


def test_what_follows_until_without_a_decision_does_not_count():
    def model(sim, agent, rng):
        yield agent.decide(0)
        agent.pay_rate(-1)
        yield sim.timeout(15)
        agent.pay(100)

    assert play(model, until=10)[1:3] == ([(-10, 10)], "terminated")


def test_an_event_of_another_simulation_is_refused():
    with pytest.raises(Misreport, match=r"another simpy\.Environment"):
        play(asks_then(lambda sim, agent: simpy.Environment().timeout(1)))


def test_a_bare_model_is_sent_to_from_simpy():
    with pytest.raises(jaxgae.ConfigError, match="from_simpy"):
        jaxgae.train({}, env=lambda sim, agent, rng: None)


def test_a_level_is_never_added_up():
    def model(sim, agent, rng):
        agent.report_level(queue=6)
        yield agent.decide(0)
        yield sim.timeout(4)

    def compared(**report):
        config = {"env": {"report": report}, "constraints": {"queue": {"at_most": 2}}}
        return jaxgae.compare({"rule": lambda seen, mask: 0}, config, env=make(model)).table[0]

    for report in {}, {"queue": "sum"}:
        with pytest.raises(jaxgae.TrainingError, match='queue = "time_mean"'):
            compared(**report)
    row = compared(queue="time_mean")
    assert (row["info"], row["unmet"]) == ({"queue": 6}, ["queue"])
