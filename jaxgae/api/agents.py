"""From a config and a spec to an agent, or to one for each kind of member."""

import functools
from collections.abc import Callable, Iterable, Mapping

from gymnasium import Space

from jaxgae.api.parts import Parts
from jaxgae.config import Config
from jaxgae.core import masks, spaces
from jaxgae.core.errors import ConfigError
from jaxgae.core.roster import Roster
from jaxgae.core.spec import Spec
from jaxgae.models.agent import Agent
from jaxgae.models.architecture import Architecture, Conventions
from jaxgae.models.encoder import counted_leaves, image_layouts
from jaxgae.models.kinds import KindsAgent
from jaxgae.models.sets import chosen_set, set_leaves

_CRITICS = {"ppo": "own", "a2c": "own", "mappo": "central", "poca": "counterfactual"}


def make_agent(config: Config, spec: Spec, parts: Parts, conventions: Conventions) -> Agent:
    return agent_by_kind(config, spec, functools.partial(_agent, parts, conventions))


def agent_by_kind(config: Config, spec: Spec, build: Callable[[Config, Spec], Agent]) -> Agent:
    """`build` makes the agent of one kind, which for most environments is all that there is."""
    roles = config.network.member_roles
    if spec.roster is None:
        if roles is not None:
            raise ConfigError(
                "network.member_roles is for a team, but this environment has one agent"
            )
        return build(config, spec)
    roster = spec.roster.with_roles(roles, "network.member_roles")
    if len(roster.kinds) == 1:
        return build(config, spec)
    agents = {}
    for name, places in roster.kinds.items():
        kind = spec.of_members(places)
        agents[name] = build(_without_others_parts(config, kind, roster), kind)
    return KindsAgent(roster, agents)


def _agent(parts: Parts, conventions: Conventions, config: Config, spec: Spec) -> Agent:
    critic = _CRITICS[config.algorithm]
    if critic != "own" and spec.members is None:
        raise ConfigError(
            f"{config.algorithm} trains a team, but this environment has one agent: "
            'use algorithm = "ppo"'
        )
    if parts.model is not None and config.network.memory != "none":
        raise ConfigError("network.memory cannot go with model: a model has its own memory")
    is_ours = parts.network is None and parts.model is None
    images = image_layouts(spec.observation_space, config.network.images, warn=is_ours)
    sets = set_leaves(spec.observation_space, config.network.sets)
    chosen, others = chosen_set(
        config.network.choose_from, sets, spec.observation_space, spec.action_space
    )
    keys = config.network.critic_only
    architecture = config.as_record(
        Architecture,
        images=images,
        sets=sets,
        choose_from=chosen,
        other_choices=others,
        counts=counted_leaves(spec.observation_space, config.network.counts, images),
        masked=spec.masked and bool(masks.branch_sizes(spec.action_space)),
        critic_only=tuple(sorted({*(spec.critic_only if keys is None else keys)})),
        members=spec.members,
        own_clocks=spec.own_clocks,
        critic=critic,
        constrained=bool(config.constraints),
        conventions=conventions,
    )
    modules = parts.network, parts.model
    return Agent(spec.observation_space, spec.action_space, architecture, *modules, spec.names)


def _without_others_parts(config: Config, kind: Spec, roster: Roster) -> Config:
    """A setting may name a part that only some kinds observe. One that none has is refused."""
    network = config.network
    foreign = _part_names(roster.observation_spaces) - _part_names([kind.observation_space])
    images = network.images
    if isinstance(images, Mapping):
        images = {name: layout for name, layout in images.items() if name not in foreign}
    keys = kind.critic_only if network.critic_only is None else network.critic_only

    def kept(names: Iterable) -> tuple:
        return tuple(x for x in names if not foreign & ({x} if isinstance(x, str) else {*x}))

    changes = {
        "images": images,
        "critic_only": kept(keys),
        "sets": kept(network.sets),
        "choose_from": None if network.choose_from in foreign else network.choose_from,
        "counts": network.counts if isinstance(network.counts, bool) else kept(network.counts),
    }
    return config.model_copy(update={"network": network.model_copy(update=changes)})


def _part_names(each: Iterable[Space]) -> set[str]:
    """Return the dotted paths of all leaves and of what holds them, and the keys at the top."""
    paths = [name.split(".") for space in each for name, _ in spaces.named_leaves(space)]
    inner = {".".join(keys[: end + 1]) for keys in paths for end in range(len(keys))}
    return inner | {key for space in each if isinstance(space, Mapping) for key in space}
