"""PPO against the job shop's rules: from scratch, and started from the best of them."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import jaxgae
from experiments.common import interval, print_table, with_interval
from experiments.job_shop import RULES

CONFIG = "experiments/configs/simpy_job_shop.toml"
BEST_RULE = "patient atcs"
LOOK_EVERY = 16_384
# An eighth of the default run, since the question is who passes the rule first.
BUDGET = "total_steps=262_144", "learner.imitation_steps=32_768"
# Progress is watched on one set of episodes, and the last policies are scored on another.
WATCHING_SEED, SCORING_SEED = 1000, 2000


class Snapshot(NamedTuple):
    """`steps` and `seconds` include any imitation."""

    steps: int
    seconds: float
    policy: Any


def snapshots(config: jaxgae.Config, seed: int, rule: Any) -> list[Snapshot]:
    """Train, and keep the policy after the first update, every LOOK_EVERY steps and at the end."""
    imitated = config.learner.imitation_steps if rule else 0
    kept, started = [], time.perf_counter()

    def keep(report: Any) -> None:
        if not kept or report.steps % LOOK_EVERY == 0 or report.steps >= config.total_steps:
            seconds = time.perf_counter() - started
            kept.append(Snapshot(imitated + report.steps, seconds, report.policy()))

    config = jaxgae.Config.load(config, f"seed={seed}", "log_every=1", "eval.episodes=0")
    jaxgae.train(config, start_from=rule, callbacks=[keep], progress=False)
    return kept


def first_to_pass(
    run: list[Snapshot], config: jaxgae.Config, baseline: np.ndarray
) -> Snapshot | None:
    """Return the first snapshot whose paired 95% interval on the rule lies above zero."""
    for snapshot in run:
        gains = jaxgae.evaluate(snapshot.policy, config, seed=WATCHING_SEED).returns - baseline
        print(f"  {snapshot.steps:,} steps: {with_interval(gains, 0)}", flush=True)
        mean, half_width = interval(gains)
        if mean > half_width:
            return snapshot
    return None


def main(*overrides: str, seeds: Sequence[int] = (0, 1, 2)) -> None:
    config = jaxgae.Config.load(CONFIG, *BUDGET, *overrides)
    episodes = config.eval.episodes
    watching = jaxgae.Config.load(config, f"env.num_envs={episodes}")
    baseline = jaxgae.evaluate(RULES[BEST_RULE], watching, seed=WATCHING_SEED).returns
    policies, rows = {}, []
    for start, rule in ("scratch", None), ("the rule", RULES[BEST_RULE]):
        for seed in seeds:
            name, run = f"PPO from {start}, seed {seed}", snapshots(config, seed, rule)
            print(f"{name}, gain on {BEST_RULE}:")
            passed, policies[name] = first_to_pass(run, watching, baseline), run[-1].policy
            when = (f"{passed.steps:,}", round(passed.seconds)) if passed else ("never", "")
            rows.append((name, *when, round(run[-1].seconds)))
    print_table(("run", "steps to pass the rule", "seconds to pass it", "seconds in all"), rows)
    scoring = jaxgae.Config.load(watching, f"eval.episodes={2 * episodes}")
    contestants = {BEST_RULE: RULES[BEST_RULE], **RULES, **policies}
    print(jaxgae.compare(contestants, scoring, seed=SCORING_SEED))


if __name__ == "__main__":
    main()
