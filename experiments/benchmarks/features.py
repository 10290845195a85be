"""What a user waits for in each feature, at a small and a large size, beside its plain case.

    python -m experiments.benchmarks.features [FEATURE ...] [--small]

A first call includes whatever no earlier row has compiled. Later calls alternate with the plain
case, and the table has their medians. In rows that are marked "steps", a later call counts only
the time of its training steps.
"""

import argparse
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import jaxgae
from experiments import job_shop
from experiments.benchmarks.alternating import USUAL_PPO, median_and_range, ratios
from jaxgae import Config, TimeStep, exact

HEADING = "feature", "size", "first call, s", "later, s", "beside", "its time, s", "ratio (range)"
# With these given, there is no survey or evaluation to compile.
PLAIN = Config.load(USUAL_PPO, "env.id=JobSelection", "learner.rollout_steps=32", "eval.episodes=0")

# One that returns a float gives the seconds of it that count, once it is compiled.
Call = Callable[[], Any]


class Bench(NamedTuple):
    is_large: bool
    rounds: int
    folder: Path

    def sized(self, small: Any, large: Any) -> Any:
        return large if self.is_large else small

    def training(self) -> tuple[str, Config]:
        """Return a description and the run that several features are added to."""
        envs, steps = self.sized((16, 16_384), (128, 65_536))
        config = Config.load(PLAIN, {"env.num_envs": envs, "total_steps": steps})
        return f"{steps:,} steps of {envs} environments", config

    def beside(self, size: str, name: str, plain: Call, calls: dict[str, Call]) -> Iterator[str]:
        """Yield a row for each of the calls."""
        calls = {name: plain, **calls}
        first = {key: timed(call)[0] for key, call in calls.items()}
        rounds = [{key: timed(call)[1] for key, call in calls.items()} for _ in range(self.rounds)]
        later = {key: [each[key] for each in rounds] for key in calls}
        for key in list(calls)[1:]:
            yield row(key, size, first[key], later[key], name, later[name])


def timed(call: Call) -> tuple[float, float]:
    """Return the seconds of the whole call, and those that count."""
    started = time.perf_counter()
    own = call()
    whole = time.perf_counter() - started
    return whole, own if isinstance(own, float) else whole


def row(name: str, size: str, first: float, own: list, beside: str, plain: list) -> str:
    ratio = ratios(own, plain)
    ratio = median_and_range(ratio) if ratio[1:] else f"{ratio[0]:.3g}"
    first, later, other = (f"{statistics.median(x):.3g}" for x in ([first], own, plain))
    return f"| {' | '.join([name, size, first, later, beside, other, ratio])} |"


def train(config: Config, *overrides: Any, **parts: Any) -> Any:
    return jaxgae.train(Config.load(config, *overrides), progress=False, **parts)


def steps_of(config: Config, *overrides: Any, **parts: Any) -> Call:
    return lambda: train(config, *overrides, **parts).metrics[-1]["wall_time"]


def untrained(*overrides: Any) -> Any:
    algorithm = jaxgae.make_algorithm(Config.load(PLAIN, "env.num_envs=4", *overrides))
    return algorithm.policy(jax.jit(algorithm.init)(jax.random.key(0)))


def short_jobs(offer, action_mask, longest=0):
    return offer <= longest


class Desk:
    """Takes one of some jobs, each with a price and a cost."""

    def __init__(self, jobs: int) -> None:
        self.observation_space = spaces.Dict(jobs=spaces.Box(0, 1, (jobs, 2)))
        self.action_space = spaces.Discrete(jobs)

    def reset(self, key):
        jobs = jax.random.uniform(key, self.observation_space["jobs"].shape)
        return jobs, TimeStep(observation={"jobs": jobs})

    def step(self, key, jobs, action):
        following, seen = self.reset(key)
        return following, seen.replace(reward=jobs[action, 0] - jobs[action, 1])


class Ring(gymnasium.Env):
    """Each node of a ring has a price, and action 1 earns that of the first."""

    observation_space = spaces.Graph(spaces.Box(0, 1, (1,)), None)
    action_space = spaces.Discrete(2)

    def __init__(self, nodes: int) -> None:
        self.links = np.column_stack([np.arange(nodes), np.roll(np.arange(nodes), 1)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prices = self.np_random.random((len(self.links), 1), np.float32)
        return spaces.GraphInstance(self.prices, None, self.links), {}

    def step(self, action):
        reward = float(action * self.prices[0, 0])
        return self.reset()[0], reward, False, False, {}


class Traders:
    """Half of the members say yes or no to a price, and the others choose an amount."""

    def __init__(self, members: int) -> None:
        self.observation_spaces = (spaces.Box(-1, 1, (1,)),) * members
        self.action_spaces = (spaces.Discrete(2), spaces.Box(-1, 1, ())) * (members // 2)

    def reset(self, key):
        prices = jax.random.uniform(key, (len(self.action_spaces), 1), minval=-1)
        return prices, TimeStep(observation=tuple(prices))

    def step(self, key, prices, actions):
        following, seen = self.reset(key)
        return following, seen.replace(group_reward=jnp.array(actions) @ prices[:, 0])


def evaluation(bench: Bench) -> Iterator[str]:
    runs, steps = bench.sized((16, 100), (128, 500))
    config = Config.load(PLAIN, {"eval": {"episodes": runs, "max_steps": steps}})
    score = functools.partial(jaxgae.evaluate, config=config, progress=False)
    rules = {str(x): functools.partial(short_jobs, longest=x) for x in range(3)}
    calls = {
        "evaluating a Python rule": functools.partial(score, short_jobs),
        "evaluating a jitted rule": functools.partial(score, jax.jit(short_jobs)),
        "`compare` of 3 Python rules": lambda: jaxgae.compare(rules, config, progress=False),
    }
    plain = functools.partial(score, untrained())
    yield from bench.beside(f"{runs} runs of {steps} steps", "evaluating a policy", plain, calls)

    episodes, rule, env = bench.sized(1, 8), job_shop.RULES["edd"], job_shop.make_env()

    def own_loop() -> None:
        for seed in range(episodes):
            (seen, info), ended = env.reset(seed=seed), [False]
            while not any(ended):
                seen, _, *ended, info = env.step(rule(seen, info["action_mask"]))

    simpy = functools.partial(
        score, rule, env=job_shop.make_env, config={"eval.episodes": episodes}
    )
    size, calls = f"{episodes} x 400 hours", {"evaluating a rule in a SimPy model": simpy}
    yield from bench.beside(size, "a loop over `env.step`", own_loop, calls)


def defaults(bench: Bench) -> Iterator[str]:
    """The share of a run that follows its last step. SimPy's default run would take minutes."""
    simpy = {"env.id": "python:experiments.job_shop:make_env", "env.num_envs": 16}
    for name, config in bench.sized(
        {"a SimPy model, with 1/32 of the default steps": {**simpy, "total_steps": 2**16}},
        {"CartPole": "cartpole", "JobSelection": "job_selection", "CrissCross": "criss_cross"},
    ).items():
        marks = [time.perf_counter()]
        result = train(config, callbacks=[lambda _, marks=marks: marks.append(time.perf_counter())])
        ended = time.perf_counter()
        own, beside = ended - marks[-1], f"the whole run of {result.steps:,} steps"
        yield row("default evaluation", name, own, [own], beside, [ended - marks[0]])


def imitation(bench: Bench) -> Iterator[str]:
    size, config = bench.training()
    calls = {
        "a run from a policy": functools.partial(train, config, start_from=train(config).policy()),
        "a run that first imitates a rule": lambda: train(config, start_from=short_jobs),
    }
    yield from bench.beside(size, "a plain run", lambda: train(config), calls)


def constraints(bench: Bench) -> Iterator[str]:
    size, config = bench.training()
    calls = {"steps under a constraint": steps_of(config, "constraints.accepted_2.at_least=0.02")}
    yield from bench.beside(size, "without it", steps_of(config), calls)


def sets(bench: Bench) -> Iterator[str]:
    jobs, steps = bench.sized((8, 4096), (64, 1024))
    network = {"sets": ["jobs"], "choose_from": "jobs"}
    config = Config.load(PLAIN, {"total_steps": steps, "env.num_envs": 16, "network": network})
    calls = {"steps with attention": steps_of(config, "network.set_attention=1", env=Desk(jobs))}
    size = f"{steps:,} steps, a set of {jobs}"
    yield from bench.beside(size, "the set without", steps_of(config, env=Desk(jobs)), calls)


def graphs(bench: Bench) -> Iterator[str]:
    nodes = bench.sized(8, 64)
    limits = {"num_envs": 16, "max_items": nodes, "max_edges": nodes}
    config = Config.load(PLAIN, {"total_steps": 1024, "env": limits})
    plain, messages = (
        steps_of(config, {"network.message_steps": count}, env=functools.partial(Ring, nodes))
        for count in (0, 2)
    )
    size, calls = f"1,024 steps, {nodes} nodes", {"steps on a graph, with 2 messages": messages}
    yield from bench.beside(size, "its nodes as a set", plain, calls)


def teams(bench: Bench) -> Iterator[str]:
    members, steps = bench.sized((2, 4096), (32, 1024))
    config = Config.load(PLAIN, {"total_steps": steps, "env.num_envs": 16})
    crew = jaxgae.envs.JobCrew(num_members=members)
    calls = {
        f"steps of a team on own clocks, `{name}`": steps_of(config, {"algorithm": name}, env=crew)
        for name in ("ppo", "mappo", "poca")
    }
    calls["steps of a team of two kinds, `ppo`"] = steps_of(config, env=Traders(members))
    yield from bench.beside(
        f"{steps:,} steps, {members} members", "one agent", steps_of(config), calls
    )


def sweeps(bench: Bench) -> Iterator[str]:
    config = Config.load(PLAIN, "total_steps=8192", "env.num_envs=16", "eval.episodes=4")
    config = Config.load(config, "eval.max_steps=100")
    rates = np.geomspace(1e-4, 1e-2, bench.sized(2, 8)).tolist()

    def one_by_one() -> None:
        for rate in rates:
            train(config, {"learner.learning_rate": rate})

    grid = {"learner.learning_rate": rates}
    calls = {"a sweep": lambda: jaxgae.sweep(config, grid, progress=False)}
    yield from bench.beside(f"{len(rates)} runs of 8,192 steps", "one by one", one_by_one, calls)


def checkpoints(bench: Bench) -> Iterator[str]:
    size, config = bench.training()
    steps, folders = config.total_steps, (bench.folder / str(x) for x in itertools.count())
    totals, first = itertools.count(2 * steps, steps), bench.folder / "0"
    often = {"checkpoint_every": steps // 4}
    calls = {
        "a run with 4 checkpoints and a plot": lambda: train(config, often, out=next(folders)),
        "resuming that for as long again": lambda: jaxgae.resume(
            first, total_steps=next(totals), progress=False
        ),
        "loading its policy, and acting": lambda: jaxgae.load_policy(first).act(0),
    }
    yield from bench.beside(size, "a plain run", lambda: train(config), calls)


def export(bench: Bench) -> Iterator[str]:
    size, network = bench.sized(
        ("64 x 64", {}), ("512 x 512 and an LSTM", {"hidden": [512, 512], "memory": "lstm"})
    )
    policy = untrained({"network": network})
    calls = {
        "export to ONNX": lambda: policy.to_onnx(bench.folder / "policy.onnx"),
        "export to StableHLO": lambda: policy.export().serialize(),
    }
    yield from bench.beside(size, "`save`", lambda: policy.save(bench.folder / "policy"), calls)


def solver(bench: Bench) -> Iterator[str]:
    tables = jaxgae.envs.CrissCross(regime=bench.sized("IL", "BM")).tables()
    solve = functools.partial(exact.solve, tables, objective="average")
    score = functools.partial(exact.evaluate, tables, solve().policy, objective="average")
    size = f"{tables.num_states:,} states"
    yield from bench.beside(size, "scoring one policy", score, {"the solver": solve})


def commands(bench: Bench) -> Iterator[str]:
    """Each is launched twice, so that the second finds its programs in the cache on disk."""
    if bench.is_large:
        return
    variables = {**os.environ, "XDG_CACHE_HOME": str(bench.folder)}
    runs, totals = (bench.folder / str(x) for x in itertools.count()), itertools.count(2**17, 2**16)
    run, sizes = bench.folder / "0", ("total_steps=65536", "eval.max_steps=500")
    rule = "python:experiments.benchmarks.features:short_jobs"

    def python(*arguments: Any) -> None:
        words = [sys.executable, *map(str, arguments)]
        if (ran := subprocess.run(words, env=variables, capture_output=True, text=True)).returncode:
            sys.exit(ran.stderr)

    command = functools.partial(python, "-m", "jaxgae")
    calls = {
        "`jaxgae train`": lambda: command("train", "job_selection", *sizes, "--out", next(runs)),
        "`jaxgae resume`": lambda: command("resume", run, f"total_steps={next(totals)}"),
        "`jaxgae compare` with a rule": lambda: command("compare", rule, run),
        "`jaxgae export`": lambda: command("export", run, "--out", bench.folder / "policy.onnx"),
    }
    size, plain = "65,536 steps, scored on 128 x 500", lambda: python("-c", "import jax")
    yield from bench._replace(rounds=1).beside(size, "importing JAX", plain, calls)


FEATURES = {
    feature.__name__: feature
    for feature in (
        *(evaluation, defaults, imitation, constraints, sets, graphs),
        *(teams, sweeps, checkpoints, export, solver, commands),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("features", nargs="*", help=f"by default all: {', '.join(FEATURES)}")
    parser.add_argument("--small", action="store_true", help="leave out the large size")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := [name for name in options.features if name not in FEATURES]:
        parser.error(f"there is no feature {unknown[0]!r}: choose among {', '.join(FEATURES)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    print(f"| {' | '.join(HEADING)} |\n" + "|---" * len(HEADING) + "|")
    sizes = [False] if options.small else [False, True]
    for name, is_large in itertools.product(options.features or FEATURES, sizes):
        with tempfile.TemporaryDirectory() as folder:
            for line in FEATURES[name](Bench(is_large, options.rounds, Path(folder))):
                print(line, flush=True)


if __name__ == "__main__":
    main()
