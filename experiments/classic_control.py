"""The shipped configs on CartPole, Acrobot and Pendulum, where every step lasts 1."""

import jaxgae
from experiments.common import SEEDS, print_table, run_all, with_interval


def main() -> None:
    names = "cartpole", "acrobot", "pendulum"
    runs = run_all({name: jaxgae.Config.load(name, SEEDS) for name in names})
    rows = []
    for name, run in runs.items():
        returns = run.scores("return")
        seeds = ", ".join(f"{value:.1f}" for value in returns)
        rows.append((name, f"{run.summary['steps']:,}", with_interval(returns, 1), seeds))
    print_table(("config", "steps", "return", "each seed"), rows)


if __name__ == "__main__":
    main()
