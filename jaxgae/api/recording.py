"""Recording the decisions of a policy or a rule."""

import contextlib
import dataclasses

import numpy as np

from jaxgae.api.defaults import with_info_kinds, with_measured_settings
from jaxgae.api.environments import make_driver
from jaxgae.api.evaluation import Contestant, config_of, player_of
from jaxgae.api.limits import check_evaluation_memory
from jaxgae.api.parts import Parts
from jaxgae.api.plan import watched_measures
from jaxgae.api.survey import Findings
from jaxgae.config import Config, ConfigSource
from jaxgae.config.sources import updated
from jaxgae.core.errors import ConfigError
from jaxgae.core.spec import Spec
from jaxgae.core.types import EnvSource
from jaxgae.envs.parameters import is_count
from jaxgae.estimators.decay import rate_of
from jaxgae.evaluation.decisions import decision_table, headers_of
from jaxgae.evaluation.evaluator import LEAST_RUNS, Episodes, usual_episodes
from jaxgae.evaluation.recorder import Recorded, Recorder, advantages
from jaxgae.learners.timing import Timing
from jaxgae.policies.policy import Explore
from jaxgae.reports.progress import wait_display
from jaxgae.reports.recording import Recording
from jaxgae.training import resources

# The rate of the whole evaluation counts this many times as much as that of the recorded rows.
_OUTWEIGHS = 1e6


def record(
    policy: Contestant,
    config: ConfigSource | None = None,
    *,
    env: EnvSource = None,
    seed: int = 0,
    episodes: int | None = 1,
    explore: Explore | None = None,
    progress: bool | None = None,
) -> Recording:
    """Keep the decisions of a policy or a rule in the first `episodes` that `evaluate` plays.

    With None, those are all of them. An episode's rows are the steps that `evaluate` counts, so its
    rewards add up to its return. The result has `to_pandas()`, `to_csv(path)` and `plot()`, and
    serves as `start_from`. The other arguments are as in `evaluate`.

    >>> import jaxgae
    >>> def short_jobs_only(offer, action_mask):
    ...     return int(offer == 0)
    >>> config = jaxgae.Config.load("job_selection", "eval.max_steps=300")
    >>> table = jaxgae.record(short_jobs_only, config).to_pandas()
    >>> len(table), table.groupby("offer")["action"].first().tolist()
    (300, ['accept', 'reject', 'reject'])
    """
    if not (episodes is None or is_count(episodes)):
        raise ConfigError(f"episodes must be a whole number of at least 1, not {episodes!r}")
    config, count = config_of(config, env), episodes and int(episodes)
    played = config.eval.episodes and max(config.eval.episodes, count or 0)
    check_evaluation_memory(updated(config, {"eval.episodes": played or count}))
    driver = make_driver(config.env, env, most_envs=min(played or LEAST_RUNS, LEAST_RUNS))
    with contextlib.closing(driver), wait_display("recording", progress) as show:
        if not played:
            played = count if count and count > usual_episodes(driver) else None
        config = with_info_kinds(config, driver.spec)
        limits = config.eval.max_steps, watched_measures(config, driver), config.eval.warmup_steps
        actor, weights = player_of(policy, driver.spec, explore)
        names = driver.spec.names.otherwise(actor.agent.names)
        spec = dataclasses.replace(driver.spec, names=names)
        headers_of(spec)  # Names that clash are refused before anything is played.
        recorder = Recorder(driver, actor, played, *limits, count, resources.free_memory())
        recorded = recorder.record(weights, Episodes(seed), show)
        if weights is None:
            driver.check_readings()
    steps = recorded.steps
    gains = weights and advantages(steps, actor.agent, _timing(config, spec, recorded))
    time = steps.outcome.timestep.duration.sum(dtype=float)
    return Recording(decision_table(recorded, spec, gains), spec, float(time))


def _timing(config: Config, spec: Spec, recorded: Recorded) -> Timing:
    """A policy does not know how it was trained, so what the config leaves out is chosen anew.

    That horizon is only near the one in training. Taking out the reward rate makes up for it.
    """
    timestep, given = recorded.steps.outcome.timestep, config.time
    terminates = bool(timestep.terminated.any())
    found = Findings(float(timestep.duration.mean()), 1.0, 1.0, terminates, terminates)
    time = with_measured_settings(config, Parts(), spec, lambda: found).time
    is_average = time.objective == "average"
    is_known = given.has_discount and given.horizon_decisions is None
    timing = Timing(
        discount_rate=np.float32(time.beta),
        trace_rate=np.float32(rate_of(time.lam)),
        reward_at=spec.reward_at if time.use_durations else "start",
        lam_per=time.lam_per,
        use_durations=time.use_durations,
        average=is_average,
        centres=is_average or not (is_known or terminates),
    )
    if spec.members or not (timing.centres and time.use_durations and recorded.reward_rate):
        return timing
    # Centred on the recorded rows alone, a good episode would look ordinary.
    rate = recorded.reward_rate - time.beta * recorded.steps.value.mean(dtype=float)
    elapsed = _OUTWEIGHS * found.duration
    return timing.replace(earned=np.float32(rate * elapsed), elapsed=np.float32(elapsed))
