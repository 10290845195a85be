"""Starting a run from the weights of a policy or of another run."""

import os
import warnings

import jax

from jaxgae.api.parts import Parts
from jaxgae.core import spaces
from jaxgae.core.errors import ConfigError
from jaxgae.core.records import misfit
from jaxgae.models.agent import Agent, Weights
from jaxgae.models.kinds import check_same_kinds, kinds_of
from jaxgae.policies.policy import Policy, read_policy
from jaxgae.storage import checkpoints
from jaxgae.storage.folder import RunFolder

# With one of these changed, the same parameters would be another policy.
_SAME_FOR_ANY_MODEL = (
    *("previous", "squash", "normalize_observations", "compress"),
    *("own_clocks", "critic", "critic_only", "counts", "sets", "choose_from"),
)
_SAME_FOR_OURS = ("hidden", "activation", "shared", "memory", "set_hidden")


def starting_policies(parts: Parts) -> list[Policy]:
    """Return the policies that the seeds take in turn: a run gives one for each good seed."""
    origin = parts.start_from
    if origin is None or callable(origin):  # A rule is imitated once the algorithm is built.
        return []
    if isinstance(origin, Policy):
        return [origin]
    if not isinstance(origin, str | os.PathLike):
        raise ConfigError(
            "start_from must be a policy, its file, a run folder or a rule, not a "
            + type(origin).__name__
        )
    try:
        if (folder := RunFolder(origin)).path.is_file():
            return [read_policy(folder.path, parts.network, parts.model)]
        checkpoint = checkpoints.last_good(folder)
        good = [index for index, failure in enumerate(checkpoint.failures) if not failure]
        return [checkpoint.policy(index, parts.network, parts.model) for index in good or [0]]
    except ConfigError as error:
        raise ConfigError(f"start_from: {error}") from None


def weights_for(agent: Agent, policy: Policy) -> Weights:
    """Return a policy's weights, if they mean the same to this agent."""
    theirs = policy._agent.fitted_to(agent.observation_space)
    check_same_kinds(kinds_of(theirs), agent, "start_from")
    pairs = {
        "observation space": (theirs.observation_space, agent.observation_space),
        "action space": (theirs.actions.space, agent.actions.space),
    }
    for name, (old, new) in pairs.items():
        if not spaces.interchangeable(old, new):
            raise ConfigError(f"start_from has the {name} {old}, but the environment has {new}")
    if difference := spaces.first_difference(theirs.actions.space, agent.actions.space, "action"):
        warnings.warn(
            f"under start_from {difference}, so actions are stretched to fit", stacklevel=2
        )
    if theirs.encoder.layouts != agent.encoder.layouts:
        raise ConfigError(f"start_from was trained with network.images as {theirs.encoder.layouts}")
    for name in _SAME_FOR_ANY_MODEL + _SAME_FOR_OURS * (not agent.has_own_model):
        old, new = getattr(theirs.architecture, name), getattr(agent.architecture, name)
        if old != new:
            raise ConfigError(f"start_from was trained with {name} = {old}, but this run has {new}")
    if fault := misfit(policy._weights, jax.eval_shape(agent.init, jax.random.key(0))):
        raise ConfigError(
            f"start_from needs the [network], network= and model= that it was trained with: {fault}"
        )
    return policy._weights
