"""What a wrapper gives, hides or drops reaches the learner, or the wrapper is named."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from pettingzoo.utils import BaseParallelWrapper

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
    "by member": lambda: MemberMasks(CountingTeam()),
}


@pytest.mark.parametrize("name", MASKED)
def test_masks_are_read_through_the_whole_stack(name):
    with driven(MASKED[name]) as driver:
        allowed = np.array([seen.action_mask.argmax(-1) for _, seen in play(driver, 6)])
    assert (allowed.T == [1, 0, 1, 0, 0, 1]).all()


@pytest.mark.parametrize("name", ["vector wrapper", "team wrapper"])
def test_so_is_reward_timing(name):
    with driven(MASKED[name]) as driver:
        assert driver.spec.reward_at == "end"


@pytest.mark.parametrize("name", HIDDEN)
def test_a_wrapper_that_hides_a_mask_is_named(name):
    named = "(Observation|TeamCounts) hides the observation's action_mask"
    with pytest.warns(UserWarning, match=named), driven(HIDDEN[name]) as driver:
        assert not driver.spec.masked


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
    ("env", "message", "expected"),
    [
        (lambda: Twice(timed()), "Twice takes several .* adds them up", [3, 7]),
        (lambda: TeamTwice(CountingTeam(timed)), "TeamTwice .* adds them up", [3, 7]),
        (lambda: VectorTwice(SyncVectorEnv([timed])), "VectorTwice .* too short", [2, 4]),
        (lambda: Twice(timed(), lambda a, b: {}), "Twice drops the duration", [1, 1]),
    ],
)
def test_a_users_wrapper_that_loses_durations_is_named(env, message, expected):
    with pytest.warns(UserWarning, match=message):
        assert durations(env, steps=2) == expected


def test_an_instance_is_left_as_it_was():
    env = wrappers.MaxAndSkipObservation(timed(), 2)
    assert durations(env) == [3, 7, 5, 3]
    assert not {"step", "reset"} & {*vars(env), *vars(env.env), *vars(env.unwrapped)}


def test_only_a_wrapper_that_skips_is_listened_to_for_good():
    class Passing(gymnasium.Wrapper):
        def step(self, action):
            return self.env.step(action)

    env = Passing(wrappers.MaxAndSkipObservation(Passing(timed()), 2))
    with driven(env, "env.num_envs=1") as driver:
        assert [step.duration[0] for step, _ in play(driver, 1200)] == [3, 7, 5] * 400
        assert not {"step"} & {*vars(env), *vars(env.unwrapped)}


def normalised():
    return wrappers.NormalizeObservation(wrappers.MaxAndSkipObservation(flattened_and_timed(), 2))


def flattened_and_timed():
    return wrappers.FlattenObservation(MaskShown(timed().report))


@pytest.mark.parametrize("env", [normalised, lambda: SyncVectorEnv([normalised])])
def test_statistics_that_the_policy_never_gets(env):
    with pytest.warns(UserWarning, match="keeps statistics|hides") as caught:
        assert durations(env) == [3, 7, 5, 3]
    assert "NormalizeObservation keeps statistics" in str(caught[0].message)


def test_wrappers_in_the_processes_of_a_vector_are_named():
    with pytest.warns(UserWarning, match="Observation") as caught:
        durations(lambda: AsyncVectorEnv([normalised], context="spawn"))
    said = " ".join(str(warning.message) for warning in caught)
    for phrase in "keeps statistics", "hides the observation's", "MaxAndSkipObservation reports":
        assert phrase in said


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_a_vectors_episode_statistics_stay_right(mode):
    makers = [functools.partial(Counting, length=length) for length in (2, 5)]
    vector = wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv(makers, autoreset_mode=mode))
    durations(vector, steps=12)
    assert set(vector.length_queue) == set(vector.return_queue) == {2, 5}
