"""From the names on a command line to policies, rules and the config that they are scored by."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxgae.api.environments import call_factory, find_factory, import_named
from jaxgae.api.evaluation import Contestant, config_of
from jaxgae.api.parts import named_modules
from jaxgae.api.policies import load_policy
from jaxgae.api.run_config import stored_config
from jaxgae.api.scenarios import Scenarios
from jaxgae.api.trust import check_trusted
from jaxgae.config import Config
from jaxgae.config.sources import at_commas, parse_override
from jaxgae.core.errors import ConfigError, TrainingError
from jaxgae.core.files import as_json
from jaxgae.models.modules import Module
from jaxgae.policies.policy import Policy
from jaxgae.storage.checkpoints import Step, chosen
from jaxgae.storage.folder import RunFolder

# These say how a policy is scored, or how fast, and not on what.
_OF_NO_ACCOUNT = {"num_envs", "workers", "report", "observation_names", "action_names"}


def evaluation_overrides(overrides: Sequence[str], episodes: int | None) -> list[str]:
    if others := [text for text in overrides if not text.startswith(("env.", "eval."))]:
        raise ConfigError(f"evaluation can change the env and eval sections, not {others[0]}")
    return [*overrides, *([] if episodes is None else [f"eval.episodes={episodes}"])]


def step_of(text: str | None) -> Step:
    if text is not None and text.replace("_", "").isdecimal():
        return int(text.replace("_", ""))
    if text not in (None, "best"):
        raise ConfigError(f"--step must be best or a whole number, not {text}")
    return None if text is None else "best"


def policy_at(path: Path, step: str | None, seed_index: int = 0) -> Policy:
    """Unlike `load_policy`, this imports the network or model that a run's config names."""
    network, model = _modules_at(path) if path.is_dir() else (None, None)
    return load_policy(
        path, seed_index=seed_index, step=step_of(step), network=network, model=model
    )


def policies_of(run_dir: Path, step: str | None) -> tuple[dict[int, Policy], list[str | None]]:
    """Return the policy of each seed that has not failed, by index, and every seed's failure."""
    folder, wanted = RunFolder(run_dir), step_of(step)
    modules = _modules_at(run_dir)
    checkpoint = chosen(folder, None if wanted == "best" else wanted)
    good = {
        index: (chosen(folder, wanted, index) if wanted == "best" else checkpoint).policy(
            index, *modules
        )
        for index, failure in enumerate(checkpoint.failures)
        if not failure
    }
    if not good:
        raise TrainingError(f"every seed of this run failed: {checkpoint.failures[0]}")
    return good, checkpoint.failures


def single(
    name: str, overrides: Sequence[str], source: str | None, step: str | None, seed_index: int
) -> tuple[Contestant, Config]:
    """Return one policy or rule, and the config that it is scored by."""
    players, config = contest([name, *overrides], source, None, step)
    if not players:
        raise ConfigError(f"name a policy or a rule before {name}")
    if Path(name).exists():
        return policy_at(Path(name), step, seed_index), config
    return next(iter(players.values())), config


def contest(
    arguments: Sequence[str], source: str | None, episodes: int | None, step: str | None
) -> tuple[dict[str, Contestant], Config]:
    """A run of several seeds gives a contestant for each."""
    overrides = [text for text in arguments if "=" in text and not Path(text).exists()]
    names = [text for text in arguments if text not in overrides]
    runs = [name for name in names if Path(name).is_dir()]
    for name in names:
        if not (name.startswith(("python:", "rule:")) or Path(name).exists()):
            raise ConfigError(
                f"{name} is no run folder, saved policy, rule:NAME or python:MODULE:NAME"
            )
    config = _common_config(runs, source, evaluation_overrides(overrides, episodes))
    contestants: dict[str, Contestant] = {}
    for name in names:
        label = name if (short := name.partition(":")[2]) in names else short
        if name.startswith("python:"):
            contestants[label] = import_named(name, "compare")
        elif name.startswith("rule:"):
            contestants[label] = _standard_rule(name, config)
        elif name in runs:
            good, failures = policies_of(Path(name), step)
            first = _config_at(Path(name)).seed
            for index, policy in good.items():
                contestants[name + f" seed {first + index}" * (len(failures) > 1)] = policy
        else:
            contestants[name] = load_policy(name)
    return contestants, config


def scenarios_named(texts: Sequence[str]) -> Scenarios | None:
    """Read each NAME:KEY=VALUE,KEY=VALUE. Either side may stand alone."""
    found: dict[str, dict[str, Any]] = {}
    for text in texts:
        name, _, listed = text.partition(":")
        name, listed = (text, text) if "=" in name else (name, listed)
        if name in found:
            raise ConfigError(f"two scenarios are named {name!r}: give one as NAME:KEY=A,OTHER=B")
        parts = [part.removeprefix("env.kwargs.") for part in at_commas(listed) if part]
        if bad := [part for part in parts if "=" not in part]:
            raise ConfigError(f"a scenario has the form NAME:KEY=A,OTHER=B: cannot read {bad[0]}")
        found[name] = dict(parse_override(f"env.kwargs.{part}") for part in parts)
        if len(found[name]) < len(parts):
            raise ConfigError(f"the scenario {name!r} gives one argument twice")
    return found or None


def _common_config(runs: list[str], source: str | None, overrides: list[str]) -> Config:
    if source is None and runs:
        source = runs[0]
        first, *others = (dict(_config_at(Path(run), *overrides).env) for run in runs)
        for run, env in zip(runs[1:], others, strict=True):
            if keys := [
                key
                for key in env.keys() - _OF_NO_ACCOUNT
                if env[key] or first[key]
                if _differ(env[key], first[key])
            ]:
                raise ConfigError(
                    f"{run} and {source} differ in env.{min(keys)}: say where all are to be "
                    f"scored, as with --config {source}"
                )
    config = config_of(source, None, *overrides)
    if config.env.id is None:
        raise ConfigError("no run names the environment: give --config, or env.id=...")
    return config


def _differ(first: object, second: object) -> bool:
    return json.loads(as_json(first)) != json.loads(as_json(second))


def _standard_rule(name: str, config: Config) -> Contestant:
    """Find one among the environment's `rules()`."""
    env = call_factory(find_factory(config.env.id), config.env.kwargs)
    rules: dict[str, Contestant] = getattr(env, "rules", dict)()
    name = name.removeprefix("rule:")
    if name not in rules:
        known = f"its rules are {', '.join(rules)}" if rules else "name yours as python:MODULE:NAME"
        raise ConfigError(f"{config.env.id} has no rule {name!r}: {known}")
    return rules[name]


def _modules_at(run_dir: Path) -> tuple[Module, ...]:
    check_trusted(
        RunFolder(run_dir), config := _config_at(run_dir), ["network.id", "network.model"]
    )
    return named_modules(config)


def _config_at(run_dir: Path, *overrides: str) -> Config:
    """An environment that was given as an object is not needed here."""
    return stored_config(RunFolder(run_dir).read_config(), *overrides, env=object())
