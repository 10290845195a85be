"""What a wrapper gives, hides or drops reaches the learner, or the wrapper is named."""

import contextlib
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from pettingzoo.utils import BaseParallelWrapper

import jaxgae
from tests.scripted import Counting, CountingTeam, driven, play

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class MaskShown(Counting):
    """Allows action 0 on even counts and action 1 on odd ones."""

    observation_space = spaces.Dict(
        count=Counting.observation_space, action_mask=spaces.MultiBinary(2)
    )

    def observe(self):
        return {"count": super().observe(), "action_mask": np.eye(2, dtype="i1")[self.count % 2]}


def flattened():
    return wrappers.FlattenObservation(MaskShown())


class VectorMasks(VectorWrapper):
    reward_at = "end"

    def action_masks(self):
        return np.eye(2)[np.array(self.unwrapped.get_attr("count")) % 2]


class TeamMasks(BaseParallelWrapper):
    reward_at = "end"

    def action_masks(self):
        return dict.fromkeys(self.agents, np.eye(2)[self.inner.count % 2])


class MemberMasks(TeamMasks):
    def action_masks(self, name):
        return super().action_masks()[name]


class RowMasks(TeamMasks):
    def action_masks(self):
        return np.array([*super().action_masks().values()])


class TeamCounts(BaseParallelWrapper):
    def observation_space(self, name):
        return Counting.observation_space

    def reset(self, **keywords):
        return self._counts(*self.env.reset(**keywords))

    def step(self, actions):
        return self._counts(*self.env.step(actions))

    def _counts(self, observations, *rest):
        return {name: own["count"] for name, own in observations.items()}, *rest


HIDDEN = {
    "flattened": flattened,
    "flattened, deeper": lambda: wrappers.FrameStackObservation(flattened(), 2),
    "filtered": lambda: wrappers.FilterObservation(MaskShown(), ["count"]),
    "in a vector": lambda: SyncVectorEnv([flattened] * 2),
    "same step": lambda: SyncVectorEnv([flattened] * 2, autoreset_mode=AutoresetMode.SAME_STEP),
    "flattened vector": lambda: wrappers.vector.FlattenObservation(SyncVectorEnv([MaskShown] * 2)),
    "in a team": lambda: TeamCounts(CountingTeam(MaskShown)),
}
MASKED = {
    "vector wrapper": lambda: VectorWrapper(VectorMasks(SyncVectorEnv([Counting] * 2))),
    "team wrapper": lambda: TeamMasks(CountingTeam()),
    "as rows": lambda: RowMasks(CountingTeam()),
    "by member": lambda: MemberMasks(CountingTeam()),
}


@pytest.mark.parametrize("name", MASKED)
def test_masks_are_read_through_the_whole_stack(name):
    with driven(MASKED[name]) as driver:
        allowed = np.array([seen.action_mask.argmax(-1) for _, seen in play(driver, 6)])
    assert (allowed.T == [1, 0, 1, 0, 0, 1]).all()


def test_one_mask_for_a_whole_team_is_refused():
    team = CountingTeam()
    team.action_masks = [1, 0]
    with pytest.raises(jaxgae.TrainingError, match="action_masks without a row for each"):
        driven(team)


@pytest.mark.parametrize("name", ["vector wrapper", "team wrapper"])
def test_so_is_reward_timing(name):
    with driven(MASKED[name]) as driver:
        assert driver.spec.reward_at == "end"


@pytest.mark.parametrize("name", HIDDEN)
def test_a_wrapper_that_hides_a_mask_is_refused(name):
    named = "(Observation|TeamCounts) hides the observation's action_mask"
    with pytest.raises(jaxgae.ConfigError, match=named):
        driven(HIDDEN[name])


def test_a_mask_in_info_mends_that():
    env = wrappers.FlattenObservation(MaskShown(lambda count: {"action_mask": [0, 1]}))
    with driven(env) as driver:
        assert play(driver, 1)[0][1].action_mask.tolist() == [[False, True]] * 2


def timed():
    """Step n lasts n."""
    return Counting(report=lambda count: {"d_ts": count, "now": count * (count + 1) / 2})


class Twice(gymnasium.Wrapper):
    def __init__(self, env, report=lambda first, last: last):
        super().__init__(env)
        self.report = report

    def step(self, action):
        assert isinstance(self.env, Counting)
        *outcome, first = self.env.step(action)
        if outcome[2]:
            return *outcome, first
        *outcome, last = self.env.step(action)
        return *outcome, self.report(first, last)


def skipping():
    return wrappers.MaxAndSkipObservation(timed(), 2)


def durations(env, *overrides, steps=4):
    with driven(env, *overrides) as driver:
        return [step.duration[-1] for step, _ in play(driver, steps)]


@pytest.mark.parametrize(
    ("env", "overrides", "expected"),
    [
        (skipping, [], [3, 7, 5, 3]),
        (skipping, ["env.clock_key=now"], [3, 7, 5, 3]),
        (lambda: SyncVectorEnv([skipping] * 2), [], [3, 7, 5, 3]),
        (lambda: wrappers.MaxAndSkipObservation(skipping(), 2), [], [10, 5, 10, 5]),
        (lambda: Twice(timed(), lambda a, b: {"d_ts": a["d_ts"] + b["d_ts"]}), [], [3, 7, 5, 3]),
        (lambda: Twice(timed(), lambda a, b: {"d_ts": 0.5}), [], [0.5, 0.5, 5, 0.5]),
        (lambda: Twice(Counting()), [], [1, 1, 1, 1]),
    ],
)
def test_skipped_steps_count_once(env, overrides, expected):
    assert durations(env, *overrides) == expected


class TeamTwice(BaseParallelWrapper):
    def step(self, actions):
        self.env.step(actions)
        return self.env.step(actions)


class VectorTwice(VectorWrapper):
    step = lambda self, actions: [self.env.step(actions) for _ in range(2)][1]  # noqa: E731


@pytest.mark.parametrize(
    "env",
    [
        lambda: Twice(timed()),
        lambda: Twice(timed(), lambda first, last: first),
        lambda: TeamTwice(CountingTeam(timed)),
    ],
)
def test_a_users_wrapper_loses_no_durations(env):
    assert durations(env, steps=2) == [3, 7]


def test_a_wrapper_that_drops_durations_is_refused_unless_they_are_fixed():
    with pytest.raises(jaxgae.TrainingError, match="lost its duration in Twice"):
        durations(Twice(timed(), lambda a, b: {}))
    assert durations(Twice(timed(), lambda a, b: {}), "env.duration=2", steps=2) == [2, 2]


def test_an_instance_is_left_as_it_was():
    env = wrappers.MaxAndSkipObservation(timed(), 2)
    assert durations(env) == [3, 7, 5, 3]
    assert not {"step", "reset"} & {*vars(env), *vars(env.env), *vars(env.unwrapped)}


def test_a_vector_wrapper_that_loses_durations_is_refused():
    with pytest.raises(jaxgae.TrainingError, match="VectorTwice takes several steps"):
        durations(VectorTwice(SyncVectorEnv([timed])))


def test_a_wrapper_that_skips_seldom_and_between_others():
    class Passing(gymnasium.Wrapper):
        def step(self, action):
            return self.env.step(action)

    class Seldom(gymnasium.Wrapper):
        def step(self, action):
            if self.unwrapped.steps == 1200:
                self.env.step(action)
            return self.env.step(action)

    env = Passing(Seldom(Passing(timed())))
    assert durations(env, "env.num_envs=1", steps=1202)[-3:] == [5, 1 + 2, 3]
    assert not any("step" in vars(layer) for layer in (env, env.env, env.env.env, env.unwrapped))


def costly():
    """Only the first of each two steps costs anything."""
    return Counting(lambda count: {"level": count} | ({"bill": {"cost": 3}} if count % 2 else {}))


@pytest.mark.parametrize(
    "env",
    [
        lambda: wrappers.MaxAndSkipObservation(costly(), 2),
        lambda: SyncVectorEnv([lambda: wrappers.MaxAndSkipObservation(costly(), 2)]),
        lambda: TeamTwice(CountingTeam(costly)),
    ],
)
def test_figures_that_are_summed_count_the_skipped_steps(env):
    with driven(env) as driver:
        driver.expose_info(["bill.cost", "level"], summed=["bill.cost"])
        infos = [step.info for step, _ in play(driver, 2)]
    assert [{key: {*x.flat} for key, x in info.items()} for info in infos] == [
        {"bill.cost": {3}, "level": {2}},
        {"bill.cost": {3}, "level": {4}},
    ]


@pytest.mark.parametrize("kind", [wrappers.NormalizeObservation, wrappers.NormalizeReward])
def test_statistics_that_keep_changing_are_refused(kind):
    env = kind(Counting())
    for route in env, SyncVectorEnv([lambda: env]):
        with pytest.raises(jaxgae.ConfigError, match=f"{kind.__name__} keeps changing"):
            driven(route)
    env.update_running_mean = False
    assert durations(env) == [1] * 4


def test_so_are_a_vectors():
    with pytest.raises(jaxgae.ConfigError, match="NormalizeReward keeps changing"):
        driven(wrappers.vector.NormalizeReward(SyncVectorEnv([Counting])))


@pytest.mark.slow
def test_wrappers_in_the_processes_of_a_vector_count_too():
    with contextlib.closing(AsyncVectorEnv([lambda: Twice(timed())], context="spawn")) as vector:
        assert durations(vector) == durations(vector, "env.clock_key=now") == [3, 7, 5, 3]
        vector.reset()
        assert vector.step([0])[-1]["d_ts"] == 2, "it is left as it was"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (flattened, "hides the observation's"),
        (lambda: wrappers.NormalizeObservation(Counting()), "keeps changing"),
    ],
)
def test_and_are_refused_there(make, message):
    with contextlib.closing(AsyncVectorEnv([make], context="spawn")) as vector:
        with pytest.raises(jaxgae.ConfigError, match=message):
            driven(vector)
        assert vector.get_attr("length") == (5,)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_a_vectors_episode_statistics_stay_right(mode):
    makers = [functools.partial(Counting, length=length) for length in (2, 5)]
    vector = wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv(makers, autoreset_mode=mode))
    durations(vector, steps=12)
    assert set(vector.length_queue) == set(vector.return_queue) == {2, 5}
