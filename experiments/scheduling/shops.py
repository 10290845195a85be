"""A job-shop policy that is trained on 10 x 10, beside the rules at larger sizes.

The first argument may be a folder with Taillard's ta01 to ta10. Others override the config.
Each ± is a 95% interval over the shops.
"""

import sys
from pathlib import Path

import numpy as np

import jaxgae
from experiments.common import print_table, run_all, with_interval
from jaxgae.envs import JobShop

SEEDS, SAMPLES = range(3), 512
SIZES = (10, 10), (15, 15), (20, 20), (30, 20)
# The least makespans of ta01 to ta10.
OPTIMA = np.array([1231, 1244, 1218, 1175, 1224, 1238, 1227, 1217, 1274, 1241])


def random_shops(policies: dict, config: jaxgae.Config, sizes: tuple = SIZES) -> None:
    rows, scoring = [], jaxgae.Config.load(config, "env.kwargs=null")
    for jobs, machines in sizes:
        shop = JobShop(**config.env.kwargs).replace(num_jobs=jobs, num_machines=machines)
        # On other instances than those that any run was scored on.
        scored = jaxgae.compare(shop.rules() | policies, scoring, env=shop, seed=1000).evaluations
        spans = {name: -own.returns for name, own in scored.items()}
        ours = np.array([spans[name] for name in policies])
        gains = 100 * (spans["mwkr"] - ours) / spans["mwkr"].mean()
        rules = (f"{spans[name].mean():.0f}" for name in shop.rules())
        each = ", ".join(f"{gain:.1f}" for gain in gains.mean(1))
        rows.append(
            (
                f"{jobs} x {machines}",
                *rules,
                f"{ours.mean():.0f}",
                with_interval(gains.mean(0), 1),
                each,
            )
        )
    print_table(("shop", *shop.rules(), "PPO", "% below mwkr", "each seed"), rows)


def taillard(policies: dict, config: jaxgae.Config, folder: Path) -> None:
    delay = JobShop(**config.env.kwargs).delay
    shops = [JobShop(file=folder / f"ta{number:02}", delay=delay) for number in range(1, 11)]

    def spans(player: object, samples: int | None = None) -> np.ndarray:
        return np.array([shop.schedule(player, samples=samples).makespan for shop in shops])

    def cells(found: np.ndarray) -> tuple[str, str]:
        return f"{found[0]:.0f}", with_interval(100 * (found / OPTIMA - 1), 1)

    rows = [(name, *cells(spans(rule)), "", "") for name, rule in shops[0].rules().items()]
    each = {name: (spans(policy), spans(policy, SAMPLES)) for name, policy in policies.items()}
    each["PPO, mean"] = tuple(np.mean([*each.values()], 0))
    rows += [(name, *cells(greedy), *cells(sampled)) for name, (greedy, sampled) in each.items()]
    gap, sampling = "% above the optima", f"best of {SAMPLES}"
    print_table(("policy", "ta01", gap, f"ta01, {sampling}", f"{gap}, {sampling}"), rows)


def main(arguments: list[str], sizes: tuple = SIZES) -> None:
    overrides = [text for text in arguments if "=" in text]
    configs = {seed: jaxgae.Config.load("job_shop", *overrides, f"seed={seed}") for seed in SEEDS}
    policies = {f"PPO, seed {seed}": run.policies()[0] for seed, run in run_all(configs).items()}
    random_shops(policies, configs[0], sizes)
    if arguments and "=" not in arguments[0]:
        taillard(policies, configs[0], Path(arguments[0]))


if __name__ == "__main__":
    main(sys.argv[1:])
