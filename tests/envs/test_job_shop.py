import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxgae
from jaxgae.cli import app
from jaxgae.envs import JobShop
from jaxgae.models.agent import Agent
from jaxgae.models.architecture import Architecture
from jaxgae.policies.policy import Policy
from jaxgae.problems import job_shop_sampling
from jaxgae.problems.job_shop import Schedule

MACHINES, TIMES = ((0, 1, 2), (2, 0, 1)), ((3, 12, 2), (4, 1, 7))
PAIRS = "2 3\n0 3 1 12 2 2\n2 4 0 1 1 7\n"
TAILLARD = """\
Nb of jobs, Nb of Machines, Time seed, Machine seed, Upper bound, Lower bound
    2    3  123456  654321  22  20
Times
 3 12  2
 4  1  7
Machines
 1  2  3
 3  1  2
"""
COLLECTION = f"""\
This file has 2 instances.
 ++++++++++
 instance one
 ++++++++++
 A 1x2 shop (Table 1, instance 5)
 1 2
 0 5 1 6
 ++++++++++
 instance two
 ++++++++++
 Another
{PAIRS} ++++++++++ EOF
"""


def read(tmp_path, text, **kwargs):
    (path := tmp_path / "shop.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return JobShop(file=path, **kwargs)


@pytest.mark.parametrize(
    ("text", "instance"),
    [
        (PAIRS, None),
        ("\ufeff# a note\r\n\r\n" + PAIRS.replace(" ", "\t").replace("\n", " \r\n").strip(), None),
        (PAIRS.replace(" ", ",").replace("2,3\n", "2,3,,,,\n"), None),
        ('My shop\n"2";"3"\n1;3.0;2;12;3;2\n3;4;1;1;2;7 # from 1\n', None),
        (PAIRS.replace("12", "1.200000000000000000e+01"), None),
        ("2 3\n0 3.000 1 12.000 2 2.000\n2 4.000 0 1.000 1 7.000\n", None),
        (TAILLARD, None),
        ("2 3\n3 12 2\n4 1 7\n1 2 3\n3 1 2", None),
        ("2 3\nMachines:\n1 2 3\n3 1 2\nTimes:\n3 12 2\n4 1 7", None),
        (TAILLARD.replace("12  2", "11  2") + TAILLARD, 2),
        (COLLECTION, "two"),
        ("2 3\n3 12 2\n4 1 7\nMachines\n1 2 3\n3 1 2", None),
        ("2 3\nmachine 1,time 1\n0,3,,1,12,,2,2\n2,4,,0,1,,1,7\n", None),
        (f"Größe\n{PAIRS}".encode("cp1252"), None),
        (PAIRS.encode("utf-16"), None),
    ],
)
def test_a_file_gives_its_instance_however_it_is_saved(text, instance, tmp_path):
    shop = read(tmp_path, text, instance=instance).replace(delay=1)
    assert (shop.machines, shop.times) == (MACHINES, TIMES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no line gives the number of jobs"),
        ("0 3 1 12\n", "line 1 should give"),
        (PAIRS + "0 3 1 1 2 2\n", "line 4"),
        (PAIRS[:-12], "ends before the 2 jobs"),
        (PAIRS.replace(" 12", ""), "line 2 has 5 numbers, but needs pairs"),
        (PAIRS.replace("12", "l2"), "line 2 has 'l2'"),
        (PAIRS.replace("12", "1.5"), "line 2 has 1.5"),
        ("2 3\n3 0 12 1 2 2\n4 2 1 0 7 1\n", "line 2 has machine 12, .* first in each pair"),
        (PAIRS.replace("12", "1.000"), "line 2 has 1.000, which is unclear: write 1 or 1000"),
        (PAIRS.replace("2 3", "2 jobs, 3 machines"), "line 1 counts as a title.* 'jobs'"),
        (COLLECTION, "set instance to one of one, two"),
        (PAIRS + "1 1\n", "line 4 is one too many"),
        (PAIRS.replace("0 3", "O 3"), "line 2 has 'O'"),
        ("2 3\nO 3\n1 1\n", "line 2 counts as a title, since it has 'O'"),
        (PAIRS.replace("1 7", "#N/A #N/A"), "line 3 has '#N/A'"),
        (PAIRS.replace("1 7", "1 -1"), "line 3 has -1"),
        (TAILLARD.replace("3  1  2", "3  1  5"), "line 8 has machine 5"),
        ("2 3\n0,1\n2,,0,1,,2\n", "line 3 separates numbers by ',' and by ',,'"),
        ("2\t3\n0\t1\n2\t\t0\t1\t\t2\n", "line 3 separates"),
        ("2 3\n0 1,001,002\n2 4\n", "line 2 separates"),
        ("2 3\n0;1\n2;1,2;0;1,2\n", "line 3 separates"),
        ("2 3 1.5\n1 2 1 5 2 6\n1 1 3 4\n", "flexible job shop"),
        ("2 3\n1 2 1 2 2 3\n1 1 3 4\n", "flexible job shop"),
        ("2 3\n2 1 0 5 1 2 6\n1 1 1 4\n", "flexible job shop"),
    ],
)
def test_a_bad_file_is_named(text, message, tmp_path):
    with pytest.raises(ValueError, match=f"shop.txt.*{message}"):
        read(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        "3 4\n0 2 1 3\n1 1\n2 5 0 1 2 4\n",
        "3 4\n0 2 1 3 -1 -1\n1\t1 -1 -1\n2 5 0 1 2 4 -1 -1\n",
        "3,4,,,,\n0,2,1,3,,\n1,1,-1,-1,-1,-1\n2,5,0,1,2,4\n",
    ],
)
def test_jobs_may_differ_in_length_and_return_to_a_machine(text, tmp_path):
    shop = read(tmp_path, text)
    assert (shop.machines, shop.times) == (((0, 1), (1,), (2, 0, 2)), ((2, 3), (1,), (5, 1, 4)))
    assert shop.max_episode_steps == 6


def test_mistakes_in_the_arguments_are_named(tmp_path):
    with pytest.raises(ValueError, match="one instance, which is not 'ta01'"):
        read(tmp_path, PAIRS, instance="ta01")
    with pytest.raises(ValueError, match="Set the others to null"):
        read(tmp_path, PAIRS, num_jobs=10)
    with pytest.raises(ValueError, match="use a coarser unit"):
        read(tmp_path, PAIRS.replace("12", "1e30"))
    with pytest.raises(ValueError, match=r"have \[2, 1\] machines, but \[1, 2\] times"):
        JobShop(machines=[[0, 1], [0]], times=[[1], [1, 1]])
    with pytest.raises(ValueError, match="times must list whole numbers"):
        JobShop(machines=[[0]], times=[[0.5]])
    with pytest.raises(ValueError, match="expected a policy or a rule"):
        JobShop().schedule("spt")
    with pytest.raises(ValueError, match="seed must be a whole number"):
        JobShop().schedule(JobShop().rules()["spt"], 1.5)
    shop = JobShop(machines=[[0]], times=[[3]])
    assert shop.schedule(shop.rules()["spt"], jax.numpy.int32(1)).makespan == 3


def dispatched(machines, times, rule):
    """An independent dispatcher, which never lets a machine wait."""
    done, job_free, machine_free = [0] * len(times), [0] * len(times), {}
    starts, lengths = np.full_like(times, -1), (machines >= 0).sum(1)
    while left := [job for job, count in enumerate(done) if count < lengths[job]]:
        can = {j: max(job_free[j], machine_free.get(machines[j, done[j]], 0)) for j in left}
        keys = {
            "fcfs": lambda j: job_free[j],
            "spt": lambda j: times[j, done[j]],
            "mwkr": lambda j: -times[j, done[j] :].sum(),
            "mopnr": lambda j: done[j] - lengths[j],
        }
        job = min((j for j in left if can[j] == min(can.values())), key=keys[rule])
        starts[job, done[job]] = can[job]
        job_free[job] = machine_free[machines[job, done[job]]] = can[job] + times[job, done[job]]
        done[job] += 1
    return starts


@pytest.mark.parametrize("name", ["fcfs", "spt", "mwkr", "mopnr"])
def test_a_rule_gives_the_schedule_of_an_independent_dispatcher(name):
    shop = JobShop(num_jobs=6, num_machines=4, max_time=9)
    rule = shop.rules()[name]
    for seed in range(5):
        found = shop.schedule(rule, seed)
        np.testing.assert_array_equal(found.starts, dispatched(found.machines, found.times, name))


def uneven_shop_in_milliseconds():
    """Its times are too close for float32 to tell apart, and add up to almost 2 ** 31."""
    rng, lengths = np.random.default_rng(0), (3, 1, 5, 3, 2, 3, 4)
    machines = [rng.integers(3, size=length) for length in lengths]
    return JobShop(machines=machines, times=[10**8 + rng.integers(4, size=n) for n in lengths])


@pytest.mark.parametrize("name", ["fcfs", "spt", "mwkr", "mopnr"])
def test_the_rules_are_exact_on_unequal_jobs_in_milliseconds(name):
    shop = uneven_shop_in_milliseconds()
    found = shop.schedule(shop.rules()[name])
    np.testing.assert_array_equal(found.starts, dispatched(found.machines, found.times, name))


@pytest.mark.slow
def test_the_return_is_exactly_the_makespan_in_milliseconds():
    shop = uneven_shop_in_milliseconds()
    rule = shop.rules()["spt"]
    scores, schedule = jaxgae.evaluate(rule, {"eval.episodes": 2}, env=shop), shop.schedule(rule)
    assert int(np.float32(schedule.makespan)) != schedule.makespan
    assert (scores.mean_return, *scores.steps) == (-schedule.makespan, 21, 21)
    (axes,) = schedule.plot().axes
    assert (len(axes.patches), axes.get_title()) == (21, f"makespan {schedule.makespan}")


def test_random_play_is_feasible_and_is_paid_its_makespan():
    shop = JobShop(num_jobs=5, num_machines=3, delay=1)

    def play(key):
        def step(carry, key):
            floor, mask = carry
            floor, row = shop.step(key, floor, jax.random.categorical(key, jax.numpy.log(mask)))
            return (floor, row.action_mask), row

        floor, first = shop.reset(key)
        return jax.lax.scan(step, (floor, first.action_mask), jax.random.split(key, 15))

    (floors, _), rows = jax.device_get(
        jax.jit(jax.vmap(play))(jax.random.split(jax.random.key(0), 200))
    )
    schedules = list(map(Schedule, floors.machines, floors.times, floors.starts))
    for schedule in schedules:
        schedule.check()
    makespans = [schedule.makespan for schedule in schedules]
    np.testing.assert_array_equal([-rows.reward.sum(1), rows.duration.sum(1)], [makespans] * 2)
    assert rows.duration.min() == 0
    assert rows.terminated.tolist() == [[False] * 14 + [True]] * 200
    assert (np.sort(floors.machines) == [0, 1, 2]).all()
    assert (floors.times.min(), floors.times.max()) == (1, 99)


def test_waiting_can_beat_every_schedule_that_never_waits():
    shop = JobShop(machines=[[0, 1, 2], [1, 0, 2]], times=[[5, 1, 1], [1, 1, 9]])

    def makespans(shop):
        for order in set(itertools.permutations([0, 0, 0, 1, 1, 1])):
            choices = iter(order)
            try:
                yield shop.schedule(lambda seen, mask, choices=choices: next(choices)).makespan
            except ValueError:
                continue

    assert (min(makespans(shop.replace(delay=0))), min(makespans(shop.replace(delay=1)))) == (
        16,
        12,
    )


@functools.cache
def untrained(scale=0.5, as_set=True):
    """A policy for two jobs, with random weights, which remembers all that it can."""
    shop = JobShop(num_jobs=2)
    sets = {"sets": (("jobs",),), "choose_from": 0, "set_hidden": (8,)} if as_set else {}
    memory = {"memory": "gru", "memory_size": 8, "previous": ("action", "reward", "duration")}
    architecture = Architecture(
        hidden=(8,), masked=True, normalize_observations=False, **sets, **memory
    )
    agent, rng = (
        Agent(shop.observation_space, shop.action_space, architecture),
        np.random.default_rng(0),
    )
    shapes = jax.eval_shape(agent.init, jax.random.key(0))
    return Policy(agent, jax.tree.map(lambda x: np.float32(rng.normal(0, scale, x.shape)), shapes))


def uneven_shop(seed):
    """All have one size, though their jobs' lengths differ. Some operations take no time."""
    rng = np.random.default_rng(seed)
    lengths = 6, 1, *rng.integers(3, 7, size=5)
    machines = [rng.permutation(6)[:length] % 5 for length in lengths]
    return JobShop(machines=machines, times=[rng.integers(9, size=n) for n in lengths], delay=1)


@pytest.mark.slow
def test_the_first_samples_are_the_greedy_pass_forwards_and_backwards():
    policy, winners = untrained(), set()
    for shop in map(uneven_shop, range(12)):
        turned = {
            name: [row[::-1] for row in getattr(shop, name)] for name in ("machines", "times")
        }
        greedy, backwards = shop.schedule(policy), shop.replace(**turned).schedule(policy)
        best = shop.schedule(policy, samples=2)
        assert best.makespan == min(greedy.makespan, backwards.makespan)
        winners.add(best.makespan == greedy.makespan)
        if best.makespan == greedy.makespan:
            np.testing.assert_array_equal(best.starts, greedy.starts)
        ends = best.starts + best.times
        for job, index in np.argwhere(best.starts > 0):
            others = best.machines == best.machines[job, index]
            others[job] = np.arange(6) < index
            assert best.starts[job, index] in ends[others], "it could have started earlier"
    assert winners == {True, False}


@pytest.mark.slow
def test_samples_depend_on_the_seed_alone_and_share_a_program(monkeypatch, compilations):
    policy, shop = untrained(), uneven_shop(0)
    whole = shop.schedule(policy, samples=41)
    monkeypatch.setattr(job_shop_sampling, "_MOST_ENTRIES", 2 * 7 * 64)
    np.testing.assert_array_equal(shop.schedule(policy, samples=41).starts, whole.starts)

    compilations.clear()
    assert (shop.schedule(policy, seed=1, samples=41).starts != whole.starts).any()
    makespans = [shop.schedule(policy, samples=count).makespan for count in (2, 9, 41, 200)]
    assert makespans == sorted(makespans, reverse=True)
    assert makespans[-1] < makespans[0]
    uneven_shop(1).replace(delay=0.5).schedule(untrained(0), samples=2)
    assert not compilations


@pytest.mark.slow
def test_sampling_finds_an_optimum_that_the_greedy_pass_misses():
    shop = JobShop(machines=[[0, 1, 2], [1, 0, 2]], times=[[5, 1, 1], [1, 1, 9]], delay=1)
    # With equal logits it takes job 0 whenever it may, and so puts off job 1's long operation.
    assert shop.schedule(untrained(0)).makespan > 12
    assert shop.schedule(untrained(0), samples=64).makespan == 12


def test_what_cannot_be_sampled_is_refused():
    shop = JobShop(num_jobs=3)
    for samples in 0, -1, 2.0, True, "512":
        with pytest.raises(ValueError, match="samples must be a whole number of at least 1"):
            shop.schedule(untrained(), samples=samples)
    with pytest.raises(ValueError, match="a rule has no probabilities"):
        shop.schedule(shop.rules()["spt"], samples=2)
    with pytest.raises(ValueError, match=r"Discrete\(2\)\), but the shop has .*Discrete\(3\)"):
        shop.schedule(untrained(as_set=False), samples=2)


@pytest.mark.parametrize(
    ("starts", "message"),
    [
        ([[0, 2, 15], [0, 4, 15]], "operation 1 of job 0 starts at 2, before 3"),
        ([[0, 3, 15], [0, 4, 14]], "machine 1 has jobs 0 and 1 at once, at time 14"),
        ([[0, 3, 15], [-1, 4, 15]], "operation 0 of job 1"),
    ],
)
def test_the_checker_names_a_fault(starts, message):
    good = Schedule(*map(np.array, (MACHINES, TIMES, [[0, 3, 15], [0, 4, 15]])))
    good.check()
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(good, starts=np.array(starts)).check()


def test_the_gantt_chart_has_a_bar_for_each_operation():
    shop = JobShop(machines=MACHINES, times=TIMES)
    (axes,) = shop.schedule(shop.rules()["spt"]).plot().axes
    bars = [(round(bar.get_center()[1]), bar.get_x(), bar.get_width()) for bar in axes.patches]
    assert bars == [(0, 0, 3), (1, 3, 12), (2, 15, 2), (2, 0, 4), (0, 4, 1), (1, 15, 7)]
    assert axes.get_title() == "makespan 22"


def test_a_frame_shows_the_operations_that_have_started():
    shop, key = JobShop(machines=MACHINES, times=TIMES), jax.random.key(0)
    empty, _ = jax.jit(JobShop.reset)(shop, key)
    frames = list(map(shop.render, (empty, jax.jit(JobShop.step)(shop, key, empty, 0)[0])))
    assert [(frame.shape, frame.dtype) for frame in frames] == [((168, 720, 3), np.uint8)] * 2
    assert [np.ptp(frame, axis=-1).any() for frame in frames] == [False, True]


@pytest.mark.slow
def test_the_command_compares_standard_rules_on_a_file(tmp_path):
    named = "env.id=JobShop", f"env.kwargs.file={read(tmp_path, TAILLARD).file}", "eval.episodes=2"
    outcome = CliRunner().invoke(app, ["compare", "rule:spt", "rule:mwkr", *named])
    assert outcome.output.count("-22") == 2, outcome.output
    assert "its rules are fcfs" in CliRunner().invoke(app, ["compare", "rule:x", *named]).output


@pytest.mark.slow
def test_a_warm_up_that_takes_a_part_of_the_makespan_is_refused():
    shop = JobShop(machines=MACHINES, times=TIMES)
    with pytest.raises(jaxgae.ConfigError, match=r"its return would lack eval\.warmup_steps"):
        jaxgae.evaluate(shop.rules()["spt"], {"eval": {"episodes": 1, "warmup_steps": 2}}, env=shop)
