import gymnasium
import jax
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

import jaxgae
from jaxgae.core import padding
from tests.policies.making import randomized
from tests.rollouts import collect_rows, random_weights
from tests.scripted import driven
from tests.toys import settings

JOB = spaces.Dict(pay=spaces.Box(1, 2, ()), kind=spaces.Discrete(2, start=1))
SMALL = "network.set_hidden=[16]", "time.gamma=0", "env.max_items=5", "eval.episodes=0"
SMALL += ("network.shared=true",)


def jobs(rng, count):
    return tuple({"pay": rng.uniform(1, 2), "kind": rng.integers(1, 3)} for _ in range(count))


def worth(job):
    return job["pay"] * (job["kind"] == 2)


class Desk(gymnasium.Env):
    """Up to five jobs wait, of which only the second kind pays. The last choice takes none."""

    observation_space, action_space = spaces.Sequence(JOB), spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.jobs = jobs(self.np_random, self.np_random.integers(6))
        return self.jobs, {}

    def step(self, action):
        return (), 0.5 if action == 5 else worth(self.jobs[action]), True, False, {}


def chain(rng, count):
    """Return a path through the nodes whose first is marked, and the node two edges on."""
    order = rng.permutation(count)
    nodes = np.float32(np.arange(count) == order[0])[:, None]
    links = np.column_stack([order[:-1], order[1:]])
    return spaces.GraphInstance(nodes, np.ones(count - 1, int), links), order[2]


class Maze(gymnasium.Env):
    observation_space = spaces.Dict(graph=spaces.Graph(spaces.Box(0, 1, (1,)), spaces.Discrete(2)))
    action_space = spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.graph, self.goal = chain(self.np_random, self.np_random.integers(3, 6))
        return {"graph": self.graph}, {}

    def step(self, action):
        return {"graph": self.graph}, float(action == self.goal), True, False, {}


@pytest.mark.slow
def test_a_policy_chooses_from_a_sequence_of_any_length(tmp_path):
    config = settings(*SMALL, "network.choose_from=observation", "total_steps=8192")
    jaxgae.train(config, env=Desk, out=tmp_path / "run")
    policy, rng = jaxgae.load_policy(tmp_path / "run"), np.random.default_rng(0)
    assert policy.act(())[0] == 5
    for count in (3, 9):
        waiting = [own for own in (jobs(rng, count) for _ in range(30)) if any(map(worth, own))]
        gains = [worth(own[policy.act(own)[0]]) / max(map(worth, own)) for own in waiting]
        assert np.mean(gains) > 0.97


@pytest.mark.slow
def test_messages_find_the_node_two_edges_on(tmp_path):
    config = settings(*SMALL, "env.max_edges=4", "network.choose_from=graph", "total_steps=4096")
    jaxgae.train(config, env=Maze).policy().save(tmp_path / "policy")
    policy, rng = jaxgae.load_policy(tmp_path / "policy"), np.random.default_rng(0)
    for count in (3, 4, 5, 9):
        graph, goal = chain(rng, count)
        assert policy.act({"graph": graph})[0] == goal

    larger = policy.resized({"graph": 12, "graph.links": 20})
    seen = padding.padded(larger.observation_space, {"graph": graph})
    chances = policy.probabilities({"graph": graph})
    np.testing.assert_allclose(larger.probabilities(seen), np.pad(chances, (0, 3)), atol=1e-6)
    larger.to_onnx(tmp_path / "policy.onnx")
    inputs = {f"observation.graph.{key}": x[None] for key, x in seen["graph"].items()}
    inputs["observation.graph.edges"] = inputs["observation.graph.edges"].astype(np.int32)
    assert onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, inputs)[0] == goal


class Desks(ParallelEnv):
    possible_agents = ("a", "b")

    def observation_space(self, name):
        return spaces.Sequence(spaces.Box(0, 9, (2,)), stack=True)

    def action_space(self, name):
        return spaces.Discrete(5)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {"a": np.zeros((1, 2)), "b": np.zeros((3, 2))}, {"a": {}, "b": {}}

    def step(self, actions):
        assert (actions["a"], actions["b"] < 3) == (0, True)
        seen, infos = self.reset()
        return seen, {"a": 1, "b": 1}, *[{"a": False, "b": False}] * 2, infos


class DeskAndLamp(Desks):
    """Only the first member has a queue, and it lies inside another key."""

    def observation_space(self, name):
        desk = spaces.Dict(desk=spaces.Dict(queue=super().observation_space(name)))
        return desk if name == "a" else spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        seen, infos = super().reset()
        return {"a": {"desk": {"queue": seen["a"]}}, "b": 1}, infos

    def step(self, actions):
        return super().step({**actions, "b": 0})


@pytest.mark.slow
def test_unlike_members_act_on_a_sequence_as_it_comes():
    chooses = "env.max_items=5", "network.choose_from=desk.queue", "time.horizon_decisions=10"
    algorithm = jaxgae.make_algorithm(settings(*chooses), env=DeskAndLamp)
    policy = randomized(algorithm.agent)
    seen = DeskAndLamp().reset()[0]
    np.testing.assert_allclose(policy.probabilities(seen)["a"], [1, 0, 0, 0, 0])
    with pytest.raises(ValueError, match=r"6 items in .* env.max_items is 5"):
        policy.act({"a": {"desk": {"queue": np.ones((6, 2))}}})


def counter(sim, agent, rng):
    def process():
        waiting = []
        while len(waiting) < 5:
            waiting += jobs(rng, 1)
            assert (yield agent.decide(waiting)) < len(waiting)
            agent.pay(2)
            yield sim.timeout(1)

    sim.process(process())


def simpy_desk():
    return jaxgae.envs.from_simpy(counter, spaces.Sequence(JOB), spaces.Discrete(5))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("env", [Desks, simpy_desk])
def test_teams_and_simpy_models_never_choose_padding(env):
    algorithm = jaxgae.make_algorithm(settings(*SMALL, "network.choose_from=observation"), env=env)
    algorithm.rehearse()
    agent, weights = algorithm.agent, random_weights(algorithm.agent)
    _, rows = collect_rows(algorithm.driver, agent, weights, 64, "sample")
    assert (np.asarray(rows.total_reward) == 2).all()


@pytest.mark.slow
def test_random_actions_never_choose_padding():
    """The desk raises an IndexError if they do."""
    chooses = "env.max_items=5", "network.choose_from=observation", "time.horizon_decisions=10"
    algorithm = jaxgae.make_algorithm(settings(*chooses, "learner.warmup_steps=8"), env=Desk)
    policy = algorithm.policy(algorithm.init(jax.random.key(0)))
    seen = padding.padded(policy.observation_space, jobs(np.random.default_rng(0), 2))
    many = jax.tree.map(lambda x: np.stack([x] * 64), seen)
    choice = policy.choose(many, explore="random", key=jax.random.key(0))
    assert set(choice.action.tolist()) == {0, 1, 5}
    np.testing.assert_allclose(choice.log_prob, -np.log(3), rtol=1e-6)


@pytest.mark.parametrize(
    ("env", "overrides", "message"),
    [
        (Desk, [], "is a Sequence: set env.max_items"),
        (Maze, ["env.max_items=5"], "part 'graph' is a Graph: set env.max_edges"),
        (Desk, ["env.max_items=2"], r"gave \d items in the observation, but env.max_items is 2"),
        (Maze, ["env.max_items.graph=5", "env.max_edges=1"], r"\d edges in .* env.max_edges is 1"),
    ],
)
def test_a_missing_or_too_small_size_is_named(env, overrides, message):
    with pytest.raises((jaxgae.ConfigError, jaxgae.TrainingError), match=message):
        jaxgae.train(settings(*overrides), env=env)


@pytest.mark.parametrize(
    ("edge_space", "setting"),
    [
        (None, "seed=0"),
        (spaces.Discrete(2), "env.max_edges=0"),
        (spaces.Box(0, 1, (3,)), "env.max_edges.graph=0"),
    ],
)
def test_a_graph_may_have_no_edges(edge_space, setting):
    class Islands(Maze):
        observation_space = spaces.Dict(graph=spaces.Graph(spaces.Box(0, 1, (1,)), edge_space))

        def reset(self, *, seed=None, options=None):
            return {"graph": spaces.GraphInstance(np.ones((2, 1)), None, None)}, {}

    with driven(Islands, "env.max_items=3", setting) as driver:
        graph = driver.reset(jax.random.key(0))[1].observation["graph"]
    assert (graph["present"][0].tolist(), graph["linked"].any()) == ([1, 1, 0], False)
