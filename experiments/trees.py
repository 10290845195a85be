"""How much of a trained policy a small tree keeps. An argument names the folder of the runs."""

import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import jaxgae
from experiments import job_shop
from experiments.common import RUNS, print_table
from experiments.panel.polling import Polling
from experiments.panel.scores import share_of_optimum

EXACT = {
    "Admission": (
        jaxgae.envs.Admission,
        {"observation_names": ["quick", "slow", "class"], "action_names": ["reject", "admit"]},
    ),
    "polling": (
        Polling,
        {
            "observation_names": ["queue_1", "queue_2", "position"],
            "action_names": ["serve", "switch", "wait"],
        },
    ),
}
JOB_SHOP = Path(__file__).parent / "configs/simpy_job_shop.toml"
HOUR = 3600.0
SHOP = {
    "kwargs": {"unit": HOUR},
    "observation_names": job_shop.OBSERVATION_NAMES,
    "action_names": job_shop.ACTION_NAMES,
}


def trained(folder: Path, config: jaxgae.Config, env: Any = None) -> Any:
    """A finished run is read back."""
    if not (folder / "summary.json").exists():
        jaxgae.train(jaxgae.Config.load(config, "eval.episodes=0"), env=env, out=folder)
    return jaxgae.load_policy(folder)


def exact_share(env: Any, rule: Any) -> float:
    """Ask a rule about every state, and have the solver score it."""

    def act(observations: np.ndarray, action_mask: np.ndarray | None) -> tuple[list[int], None]:
        masks = [None] * len(observations) if action_mask is None else action_mask
        return list(map(rule, observations, masks)), None

    return share_of_optimum(env, SimpleNamespace(act=act))


def exact(folder: Path, *overrides: str, names: Sequence[str] = tuple(EXACT)) -> None:
    """The solver's own policy is explained too, as a rule that has no probabilities."""
    rows = []
    for name in names:
        env, section = EXACT[name][0](), EXACT[name][1]
        config = jaxgae.Config.load({"env": section}, *overrides)
        best = jaxgae.exact.solve(env.tables(), objective="average").policy
        table = dict(zip(map(tuple, env.table_observations().tolist()), best, strict=True))
        teachers = {"trained": trained(folder / name, config, env)}
        teachers["optimal"] = lambda seen, mask, table=table: table[tuple(seen.tolist())]
        for label, teacher in teachers.items():
            story = jaxgae.explain(teacher, config, env=env, leaves=12)
            own = (exact_share if callable(teacher) else share_of_optimum)(env, teacher)
            shares = f"{own:.2f}", f"{exact_share(env, story.rule):.2f}"
            rows.append((name, label, story.rule.leaves, f"{story.agreement:.1%}", *shares))
            print(f"{name}, {label}:\n{story.rule}\n", flush=True)
    print_table(("problem", "policy", "leaves", "agreement", "policy, %", "tree, %"), rows)


def shop(folder: Path, *overrides: str) -> None:
    """The clock is in seconds, as in `experiments.defaults`."""
    config = jaxgae.Config.load(JOB_SHOP, {"env": SHOP}, "eval.episodes=128", *overrides)
    policy = trained(folder / "job shop", config)
    rule = job_shop.in_unit(job_shop.patient_atcs, HOUR)
    print(jaxgae.explain(policy, config, against=rule, leaves=24))


if __name__ == "__main__":
    for part in (exact, shop):
        part(Path(sys.argv[1]) if sys.argv[1:] else RUNS / "trees")
