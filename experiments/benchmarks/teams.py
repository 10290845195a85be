"""Throughput and peak memory of the team algorithms on JobCrew, by the size of the team.

python -m experiments.benchmarks.teams
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from experiments.benchmarks.alternating import peak_megabytes

SIZES = (2, 8, 32)
MEMBER_STEPS = 2**19
CONFIG = "experiments/configs/large_crew.toml"


def measure(algorithm: str, members: int) -> str:
    import jaxgae

    overrides = f"algorithm={algorithm}", f"env.kwargs.num_members={members}", "eval.max_steps=1"
    config = jaxgae.Config.load(CONFIG, *overrides, f"total_steps={MEMBER_STEPS // members}")
    speed = jaxgae.train(config, progress=False).summary["steps_per_second"]
    return f"{speed:,.0f}; {peak_megabytes():,.0f} MB"


if __name__ == "__main__":
    print("| | " + " | ".join(f"{size} members" for size in SIZES) + " |\n|---|---|---|---|")
    # A new process for each case, as a peak never falls.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name in ("ppo", "mappo", "poca"):
            cells = pool.map(measure, [name] * len(SIZES), SIZES)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
