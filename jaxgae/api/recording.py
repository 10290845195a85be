"""Recording the decisions of a policy or a rule."""

import contextlib
import dataclasses

from jaxgae.api.defaults import with_info_kinds
from jaxgae.api.environments import make_driver
from jaxgae.api.evaluation import Contestant, config_of, player_of
from jaxgae.api.limits import check_evaluation_memory
from jaxgae.api.plan import watched_measures
from jaxgae.api.policies import discounting_in
from jaxgae.config import ConfigSource
from jaxgae.config.sources import updated
from jaxgae.core.errors import ConfigError
from jaxgae.core.types import EnvSource
from jaxgae.envs.parameters import is_count
from jaxgae.evaluation.decisions import decision_table, headers_of
from jaxgae.evaluation.evaluator import LEAST_RUNS, Episodes, usual_episodes
from jaxgae.evaluation.recorder import Recorder, advantages
from jaxgae.policies.policy import Explore, Policy
from jaxgae.reports.progress import wait_display
from jaxgae.reports.recording import Recording
from jaxgae.training import resources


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
        if not isinstance(policy, Policy):
            driver.check_readings()
    steps, gains = recorded.steps, None
    if isinstance(policy, Policy) and (
        discounting := policy._discounting or discounting_in(config.time)
    ):
        gains = advantages(steps, actor.agent, discounting, spec.reward_at)
    time = steps.outcome.timestep.duration.sum(dtype=float)
    return Recording(decision_table(recorded, spec, gains), spec, float(time))
