"""Constrained JobSelection beside its exact optimum, which is a random policy."""

import jaxgae
from experiments.common import SEEDS, print_table, run_all
from jaxgae import envs, exact

KEY, LIMIT = "accepted_2", 0.02


def main() -> None:
    env = envs.JobSelection()
    tables, offers = env.tables(), env.table_observations()
    best = exact.solve(tables, objective="average", constraints={KEY: {"at_least": LIMIT}})
    (run,) = run_all({"": jaxgae.Config.load("constrained_jobs", SEEDS)}).values()
    rows = []
    for seed, policy in enumerate(run.policies()):
        scored = exact.evaluate(tables, policy.probabilities(offers), objective="average")
        shares = scored.reward_rate / best.reward_rate, scored.info[KEY] / LIMIT
        rows.append((seed, *(f"{100 * share:.1f}" for share in shares)))
    print(f"the optimal rate is {best.reward_rate:.6f}")
    print_table(("seed", "% of the optimal rate", "% of the limit"), rows)


if __name__ == "__main__":
    main()
