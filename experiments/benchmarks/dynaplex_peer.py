"""DynaPlex's Deep Controlled Learning on lost sales, with a penalty of 9 and a lead time of 4.

    taskset -c 0 PEER/bin/python -m experiments.benchmarks.dynaplex_peer .venv/bin/python

PEER is a virtual environment with dynaplex 1.14 and PyTorch. The argument is our own Python, which
scores each generation's table of orders exactly. DCL gets three advantages that our learner lacks:
it starts from a tuned rule, it knows bounds on the best orders, and it branches from any state.
"""

import argparse
import subprocess
import tempfile
import time
from importlib.metadata import version

import dynaplex
import numpy as np
import torch
from dynaplex.modelling import DiscreteDist, const_dataclass
from dynaplex.models.lost_sales import LostSalesFeaturizer, LostSalesMDP, State
from dynaplex.validation import policy

# For each generation: states to label for each second of the budget, rollouts for each action, and
# hidden layers. A rule's rollouts are far quicker than a network's, so the first has the most.
GENERATIONS = (70, 400, (32, 32)), (45, 200, (64, 64))
ROLLOUTS = {"h": 16, "slots": 4096, "checks": False}
FITTING = {"loss": "soft_ce", "lr": 2e-3, "batch_size": 128, "epochs": 150, "patience": 40}
# The stock on hand and the three orders on their way, as in experiments/panel/lost_sales.py.
STATES = 36, 16, 16, 16
SCORE = """
import sys, numpy
from experiments.panel.lost_sales import LostSales
orders, problem = numpy.load(sys.argv[1]), LostSales(penalty=9, lead_time=4)
print(-problem.rate_of(lambda seen: orders[tuple(seen.astype(int).T)]))
"""


@policy
@const_dataclass(slots=True)
class CappedBaseStock:
    """Order up to 29, but at most 5 at once. That costs 6.912, and the optimum 6.836."""

    mdp: LostSalesMDP

    def get_action(self, state: State) -> int:
        return max(0, min(5, 29 - state.on_hand - state.pipeline.sum()))


def exact_cost(agent: "dynaplex.NNAgent", mdp: LostSalesMDP, python: str) -> float:
    states, orders = np.argwhere(np.ones(STATES)), np.arange(mdp.num_actions)
    allowed = (states.sum(1, keepdims=True) + orders <= mdp.max_system_inv) | (orders == 0)
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        np.save(file.name, agent.act(dict.fromkeys(agent.spec, states), allowed).reshape(STATES))
        return float(subprocess.check_output([python, "-c", SCORE, file.name]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="a Python that has jaxgae")
    parser.add_argument("--seconds", type=float, default=240, help="about this many CPU seconds")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    mdp = LostSalesMDP(p=9.0, h=1.0, leadtime=4, demand_dist=DiscreteDist.poisson(5.0))
    rule, agent = CappedBaseStock(mdp), None
    print(f"dynaplex {version('dynaplex')}, with {ROLLOUTS} and {FITTING}")
    for generation, (pace, rollouts, hidden) in enumerate(GENERATIONS):
        states = round(pace * options.seconds)
        sizes = {"n": states, "m": rollouts, "generation": generation, "seed": options.seed}
        labelled = dynaplex.collect_samples(
            mdp, rule, features=LostSalesFeaturizer, rollout_agent=agent, **sizes, **ROLLOUTS
        )
        labelled_at, network = time.process_time(), dynaplex.MLP(hidden)
        agent = dynaplex.train_network(labelled, network=network, seed=options.seed, **FITTING)
        spent = f"labelled at {labelled_at:.0f} and fitted at {time.process_time():.0f} CPU seconds"
        cost = exact_cost(agent, mdp, options.python)
        print(
            f"{states} states, {rollouts} rollouts, {hidden}: {spent}, cost {cost:.4f}", flush=True
        )


if __name__ == "__main__":
    main()
