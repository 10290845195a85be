"""The settings that a user leaves out, chosen to suit the environment. See docs/config.md.

Nothing here has a unit of time or money, or looks at a name or at the wall clock.
"""

import math
from collections.abc import Callable
from typing import Any

from gymnasium.spaces import Box

from jaxgae.api.parts import Parts
from jaxgae.api.survey import Findings, possible_counts
from jaxgae.config import Config
from jaxgae.config.sources import is_given, updated
from jaxgae.core import masks, spaces
from jaxgae.core.errors import ConfigError
from jaxgae.core.spec import Spec
from jaxgae.envs.driver import Driver
from jaxgae.learners.optimizer import adam
from jaxgae.models.architecture import Architecture
from jaxgae.models.encoder import image_layouts
from jaxgae.models.sets import set_leaves

Values = dict[str, Any]
Measure = Callable[[], Findings | None]

# A JAX environment's steps cost less than learning from them, and a simulator's cost more.
_JAX_STEPS, _SIMULATOR_STEPS, _LARGE_NETWORK_STEPS = 2**22, 2**21, 2**20
_USUAL_ENVS, _FEWEST_ENVS = 32, 4
# A long run can average away the noise of a far horizon, and has updates to spare.
_LONG_RUN, _LONG_RUN_ENVS, _LONG_RUN_HORIZON = 2**25, 64, 3000
# A batch holds whole episodes where it can: one of only their starts unlearns their ends.
_ROLLOUT_STEPS = 256
_USUAL_BATCH = _USUAL_ENVS * _ROLLOUT_STEPS
# In decisions. A scored return has no discount, so its horizon only has to keep values finite.
_RATE_HORIZON, _RETURN_HORIZON = 300, 10_000
# A user's learner has to find the level of its values itself, so it looks less far ahead.
_UNCENTRED_HORIZON = 100
_LEARNING_RATE, _CAUTIOUS_LEARNING_RATE, _USUAL_WIDTH = 3e-3, 1e-3, 64
_ENTROPY, _CAUTIOUS_ENTROPY = 0.1, 0.01
# Once a team always wins, its advantages are the critic's noise, and at our learning rate one
# unchecked update on those can undo a joint plan that chance will never find again.
_TEAM_KL = 0.03
_SPARSE = 0.001
# A policy that is left in a backlog never meets the short queues that it has to keep.
_RUNAWAY_STEPS = 512
# What a goal pays must reach back over many steps. Elsewhere a long trace mostly adds luck.
_GOAL_LAM = 0.95
# With that luck taken out, a longer trace leans less on the critic in states that it seldom meets.
_COMMON_NOISE_LAM = 0.92


def most_envs(config: Config) -> int:
    """Return how many environments a run can use, before it is known what they are."""
    steps = config.total_steps if "total_steps" in config.model_fields_set else _JAX_STEPS
    return max(_batch(steps) // _ROLLOUT_STEPS, _FEWEST_ENVS)


def with_sizes_and_rates(
    config: Config, parts: Parts, driver: Driver, earlier: Architecture | None
) -> Config:
    """Choose what needs no survey. `parts` are complete, and `earlier` is any starting policy's."""
    config = updated(config, {"env.num_envs": driver.num_envs})
    config = _unless_given(config, {"total_steps": _total_steps(config, driver)})
    chosen = {
        **_batches(config, parts, driver),
        "learner.learning_rate": _learning_rate(config, parts, driver.spec),
        "network.compress": parts.network is None and parts.model is None,
    }
    if parts.learner is not None:  # It may carry episodes over from one rollout to the next.
        chosen["learner.restarts"] = False
    if driver.spec.members and "learning_rate" not in config.learner.model_fields_set:
        chosen["learner.target_kl"] = _TEAM_KL
    if earlier:
        chosen |= {"network.activation": earlier.activation, "network.compress": earlier.compress}
    if earlier and driver.spec.roster is None:
        chosen["network.counts"] = _counts_setting(earlier.counts)
    return _unless_given(config, chosen)


def with_info_kinds(config: Config, spec: Spec) -> Config:
    """Report a key of a limit or a ratio as the environment says, lest a level be added up."""
    report, terms = config.env.report, {key for own in config.env.ratios.values() for key in own}
    kinds = {key: kind for key, kind in spec.info_kinds if key in {*config.constraints, *terms}}
    for key, kind in kinds.items():
        is_summed = report.get(key) in ("sum", "rate") or key in config.env.ratios
        if is_summed and kind not in ("sum", "rate"):
            raise ConfigError(f'{key!r} has no total or rate: set env.report.{key} = "{kind}"')
    if running := [key for key in sorted(terms) if (kinds | report).get(key) == "last"]:
        raise ConfigError(
            f'a ratio adds up what each step brings, but {running[0]!r} is a running total ("last")'
            ": have the environment give each step's own amount"
        )
    return updated(config, {"env.report": kinds | report}) if kinds else config


def with_measured_settings(config: Config, parts: Parts, driver: Driver, survey: Measure) -> Config:
    """Choose the rest. The environment is surveyed only if that is needed."""
    spec = driver.spec
    if _is_open(config, "learner.restarts") and (found := survey()) and found.runs_away:
        config = updated(config, {"learner.restarts": _RUNAWAY_STEPS})
    if _may_share_noise(config, parts, driver) and (found := survey()) and found.goes_on:
        config = updated(config, {"learner.common_noise": True})
    if "entropy_weight" not in config.learner.model_fields_set:
        weight = _entropy_weight(parts, spec, survey)
        config = updated(config, {"learner.entropy_weight": weight})
    if "lam" not in config.time.model_fields_set and (found := survey()) and found.has_goal:
        config = updated(config, {"time.lam": _GOAL_LAM})
    if config.learner.common_noise:
        config = _unless_given(config, {"time.lam": _COMMON_NOISE_LAM})
    if _may_count(config, parts, spec) and (found := survey()):
        config = updated(config, {"network.counts": _counts_setting(found.counts)})
    return _with_discount(config, parts, survey)


def _is_open(config: Config, key: str) -> bool:
    """A config that leaves nothing else to the survey is spared it."""
    others = "time.lam", "learner.entropy_weight"
    is_complete = all(is_given(config, x) for x in others) and not _needs_horizon(config)
    return not (is_complete or is_given(config, key))


def _may_share_noise(config: Config, parts: Parts, driver: Driver) -> bool:
    """Few environments have too little variety to spare, and a user's part expects none of it."""
    return (
        _is_open(config, "learner.common_noise")
        and driver.compiled
        and not driver.spec.members
        and driver.num_envs >= _USUAL_ENVS
        and not (parts.learner or parts.loss or parts.transform or config.constraints)
    )


def _may_count(config: Config, parts: Parts, spec: Spec) -> bool:
    """Values over a far horizon turn on which queues are empty, which scores blur.

    Over a near one, counts learn no better. The rows of a set share their statistics.
    """
    network = config.network
    is_compressed = network.compress and config.learner.normalize_observations
    return (
        "counts" not in network.model_fields_set
        and config.total_steps >= _LONG_RUN
        and is_compressed
        and parts.network is None
        and parts.model is None
        and bool(possible_counts(spec))
        and not set_leaves(spec.observation_space, network.sets)
    )


def _counts_setting(names: tuple[str, ...]) -> bool | tuple[str, ...]:
    """An observation that is one box has no name."""
    return bool(names) if names in [(), ("",)] else names


def _needs_horizon(config: Config) -> bool:
    time = config.time
    return time.objective != "average" and bool(time.horizon_decisions or not time.has_discount)


def _with_discount(config: Config, parts: Parts, survey: Measure) -> Config:
    """Return the config with the rate at which gamma ** (a horizon of mean durations) = 1 / e."""
    time, horizon = config.time, config.time.horizon_decisions
    if not _needs_horizon(config):
        return config
    if (found := survey()) is None:
        raise ConfigError("an environment of traced values cannot be measured: set time.half_life")
    duration = found.duration if time.use_durations else 1
    if horizon and not duration:
        raise ConfigError(
            "time.horizon_decisions needs decisions that take time, but no random one did: "
            "set time.half_life instead"
        )
    if parts.learner is not None:
        horizon = horizon or _UNCENTRED_HORIZON
    usual = _LONG_RUN_HORIZON if config.total_steps >= _LONG_RUN else _RATE_HORIZON
    horizon = horizon or (_RETURN_HORIZON if found.terminates else usual)
    rate = 1 / (horizon * duration) if duration else 0.0
    return updated(config, {"time.discount_rate": rate, "time.horizon_decisions": None})


def _unless_given(config: Config, values: Values) -> Config:
    return updated(config, {key: x for key, x in values.items() if not is_given(config, key)})


def _total_steps(config: Config, driver: Driver) -> int:
    """Each member of a team, and each step of a memory or an image, costs the network more."""
    is_large = config.network.memory != "none" or _has_images(config, driver.spec)
    steps = (
        _LARGE_NETWORK_STEPS if is_large else _JAX_STEPS if driver.compiled else _SIMULATOR_STEPS
    )
    if members := driver.spec.members:
        return max(steps // _power_of_two(4 * members), 2**18)
    return steps


def _batch(total_steps: int, num_envs: float = math.inf) -> int:
    """Return the steps of one rollout of all environments: a short run needs its updates too."""
    num_envs = int(min(num_envs, _LONG_RUN_ENVS if total_steps >= _LONG_RUN else _USUAL_ENVS))
    return min(max(_power_of_two(total_steps // 128), 512), max(num_envs, 16) * _ROLLOUT_STEPS)


def _batches(config: Config, parts: Parts, driver: Driver) -> Values:
    learner, num_envs, given = config.learner, driver.num_envs, config.learner.model_fields_set
    length = learner.sequence_length or 1
    if config.algorithm == "a2c":
        steps = math.lcm(learner.rollout_steps, length)
        return {"learner.rollout_steps": steps, "learner.epochs": 1, "learner.minibatches": 1}
    steps = learner.rollout_steps
    if "rollout_steps" not in given:
        batch = _batch(config.total_steps, num_envs)
        steps = min(max(_power_of_two(batch // num_envs), 128), 1024)
        whole = length * learner.minibatches if "minibatches" in given else length
        whole = max(whole // math.gcd(whole // length, num_envs), 1)
        steps = math.ceil(steps / whole) * whole
    # Only its model knows whether it has a memory.
    whole_sequences = config.network.memory != "none" or parts.model is not None
    pieces = num_envs * steps // ((learner.sequence_length or steps) if whole_sequences else 1)
    # With steps to spare, a fresh one teaches more than another pass over an old one.
    spare = config.total_steps if driver.compiled and num_envs * steps >= _USUAL_BATCH else 0
    return {
        "learner.rollout_steps": steps,
        "learner.epochs": 1 if spare >= _LONG_RUN else 2 if spare >= _JAX_STEPS else 4,
        "learner.minibatches": math.gcd(8 if num_envs * steps >= 2048 else 4, pieces),
    }


def _learning_rate(config: Config, parts: Parts, spec: Spec) -> float:
    """One step of Adam moves a layer's outputs in proportion to its width."""
    is_ours = parts.network is None and parts.model is None and parts.optimizer is adam
    plain = is_ours and parts.start_from is None and not _has_images(config, spec)
    width = max([_USUAL_WIDTH, *config.network.hidden])
    return min(
        _LEARNING_RATE * _USUAL_WIDTH / width, math.inf if plain else _CAUTIOUS_LEARNING_RATE
    )


def _entropy_weight(parts: Parts, spec: Spec, survey: Measure) -> float:
    """An action that looks bad under the first policy may be the best under a later one.

    So the bonus starts large, unless it would widen a Gaussian without bound, scramble a policy
    that was learned before, drown a rare reward, or keep a goal out of reach. Entropy adds up over
    an action's entries, and its advantage does not.
    """
    is_continuous = any(isinstance(leaf, Box) for (leaf,) in spaces.leaves(spec.action_space))
    if is_continuous or parts.start_from is not None:
        return _CAUTIOUS_ENTROPY
    if (found := survey()) and (found.has_goal or found.rewarded < _SPARSE):
        return _CAUTIOUS_ENTROPY
    return max(_ENTROPY / max(len(masks.branch_sizes(spec.action_space)), 1), _CAUTIOUS_ENTROPY)


def _has_images(config: Config, spec: Spec) -> bool:
    setting = config.network.images if spec.roster is None else None
    return set(image_layouts(spec.observation_space, setting, warn=False)) != {"flat"}


def _power_of_two(number: int) -> int:
    """Round down to one, or up to 1."""
    return 1 << max(number.bit_length() - 1, 0)
