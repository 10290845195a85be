"""Standard benchmarks beside published PPO scores. Arguments choose among the configs."""

import sys

import jaxgae
from experiments.common import print_table, run_all

# The number of seeds, and a published score.
TASKS = {
    "hopper": (3, "2383 (CleanRL, Hopper-v4, 1M)"),
    "breakout": (1, "28 (gymnax, 10M)"),
}


def main(names: list[str]) -> None:
    configs = {
        (name, seed): jaxgae.Config.load(f"experiments/configs/{name}.toml", f"seed={seed}")
        for name in names
        for seed in range(TASKS[name][0])
    }
    runs, rows = run_all(configs), []
    for name in names:
        returns = [run.scores("return")[0] for case, run in runs.items() if case[0] == name]
        mean, each = sum(returns) / len(returns), ", ".join(f"{value:.0f}" for value in returns)
        config = configs[name, 0]
        rows.append((config.env.id, f"{config.total_steps:,}", f"{mean:.0f}", each, TASKS[name][1]))
    print_table(("environment", "steps", "return", "each seed", "published"), rows)


if __name__ == "__main__":
    main(sys.argv[1:] or list(TASKS))
