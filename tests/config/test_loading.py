import math
from pathlib import Path

import pytest

import jaxgae
from jaxgae import Config, ConfigError
from jaxgae.config.fields import all_keys
from jaxgae.config.sources import parse_axis
from tests.toys import Bandit, Everything

SHIPPED = sorted(Path(__file__).parents[2].glob("configs/*.toml"))


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_shipped_configs_load_by_path_and_by_name(path):
    assert Config.load(path) == Config.load(path.stem)
    assert Config.load(path).env.id


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_files_as_people_save_them(tmp_path, encoding):
    path = tmp_path / "größe 1.toml"
    path.write_bytes("\ufefftotal_steps = 1e6\r[time]\r\nlam = 1 # λ\r\n".encode(encoding))
    config = Config.load(path)
    assert (config.total_steps, config.time.lam) == (1_000_000, 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", b"seed: 1", "is YAML"),
        ("a.toml", b"env:\n  id: CartPole", "looks like YAML"),
        ("a.toml", b"[time]\ngamma = 0,99", "`gamma = 0,99` has a comma"),
        ("a.toml", "seed = 1 # Größe".encode("cp1252"), "not UTF-8"),
        ("a.toml", b"[network]\nshared = TRUE", "`shared = TRUE`, write true or false"),
        ("a.toml", "seed =\N{NO-BREAK SPACE}1".encode(), "no-break space"),
        ("a.toml", b"#" * (2**20 + 1), "1 MiB"),
        ("a.toml", b"[time]\ngamma = 0.9\nhalf_life = 3", "gamma and half_life both"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        Config.load(tmp_path / name)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("time.gama=0.9", r"unknown key time.gama \(did you mean time.gamma\?\)"),
        ("num_envs=8", r"did you mean env.num_envs\?"),
        ("lerner.epochs=8", r"did you mean learner\?"),
        ("time.gamma=1.5", "time.gamma: should be less than or equal to 1, but is 1.5"),
        ("time.gamma=0,9", "decimal point"),
        ("time.lam=nan", "time.lam: should be a finite number"),
        ("env.num_envs=true", "env.num_envs: expected a number"),
        ("env.num_envs=2.5", "env.num_envs: should be a valid integer"),
        ("time.lam_per=step", "'time' or 'decision'"),
        ("network.hidden=64", "a list"),
        (
            "learner={minibatches=7, rollout_steps=16}",
            r"minibatches \(7\) must divide the 512 rows",
        ),
        ("time.gama=null", "unknown key time.gama"),
        ("env.hold.tick=null", "unknown key env.hold.tick"),
        ("env.hold.chosen_by=chance", "env.hold.ticks: Field required"),
        ("time.lam", "KEY=VALUE"),
        ("env={kwargs: {x: no}}", "env: should be"),
        ("env.id.name=1", "id is a value"),
        ("env.id=Cartpole", r"did you mean CartPole\?"),
        ("env.id=CartPole-v1", r"did you mean gymnasium:CartPole-v1\?"),
        ("env.id=gymnasium:CartPol-v1", "Did you mean: `CartPole`"),
        ("env.id=gymnax:CartPol-v1", r"did you mean CartPole-v1\?"),
        ("env.duration_key=dt", "is .dt., but the keys of info are"),
        ("env.id=null", "env.id is required"),
        ("env.id=python:absent_module:make", "cannot import absent_module"),
        ("env.id=python:tests.toys:Bandi", r"did you mean Bandit\?"),
        ("env.kwargs.speed=2", "env.kwargs: .*speed"),
    ],
)
def test_a_bad_setting_is_explained(override, message):
    with pytest.raises(ConfigError, match=message):
        jaxgae.make_algorithm(Config.load("cartpole", override))


def test_the_three_ways_to_give_a_discount_agree_and_an_override_replaces_the_others():
    base = {"time": {"half_life": 1}}
    ways = ("time.gamma=0.25", f"time.discount_rate={math.log(4)}", "time.half_life=0.5")
    assert [Config.load(base, way).time.beta for way in ways] == pytest.approx([math.log(4)] * 3)
    assert base == {"time": {"half_life": 1}}


def test_a_config_survives_loading_and_dumping():
    config = Config.load("cartpole", "time.half_life=3", "algorithm=a2c", "env.hold.ticks=[1,2]")
    assert Config.load(config) == Config.load(config.model_dump()) == config


def test_gamma_near_one_keeps_its_precision():
    algorithm = jaxgae.make_algorithm(Config.load("cartpole", "time.gamma=0.999999"))
    assert math.exp(-1e6 * algorithm.starts[0].hyperparameters.discount_rate) == pytest.approx(
        0.367879
    )


def test_objects_reach_a_factory_as_they_are():
    kwargs = {"toy": Bandit(), "space": Everything.observation_space}
    loaded = Config.load(Config.load({"env": {"kwargs": kwargs}}), "seed=1").env.kwargs
    assert all(loaded[name] is value for name, value in kwargs.items())


def test_the_defaults_of_a2c_do_not_outlive_it():
    a2c = Config(algorithm="a2c", learner={"learning_rate": 0.01})
    assert (a2c.learner.epochs, a2c.learner.rollout_steps) == (1, 16)
    assert Config.load(a2c) == Config.model_validate(a2c.model_dump()) == a2c
    assert Config.load(a2c, "algorithm=ppo") == Config(learner={"learning_rate": 0.01})


@pytest.mark.parametrize("algorithm", ["ppo", "a2c"])
def test_null_is_the_default_of_every_key_and_section(algorithm):
    plain = Config(algorithm=algorithm)
    keys = {*all_keys(Config)} - {"algorithm"}
    for key in keys | {key.rpartition(".")[0] for key in keys if "." in key}:
        assert Config.load(plain, f"{key}=null") == plain, key


def test_null_undoes_what_was_set():
    chosen = {
        "algorithm": "a2c",
        "env": {"hold": {"ticks": [2], "decision_cost": 1}, "kwargs": {"size": 3}},
        "learner": {"rollout_steps": 8},
    }
    assert Config.load(chosen, "learner.rollout_steps=null").learner.rollout_steps == 16
    assert Config.load(chosen, "algorithm=null").learner.epochs == Config().learner.epochs > 1
    assert Config.load(chosen, "env.hold.decision_cost=null").env.hold.ticks == (2,)
    assert Config.load(chosen, "env.hold.ticks=null").env.hold is None
    assert Config.load(chosen, "env.kwargs=null").env.kwargs == {}
    assert Config.load(chosen, "env.kwargs.size=null").env.kwargs == {"size": None}


def test_null_unsets_only_the_discount_that_it_names():
    base = {"time": {"discount_rate": 0.25}}
    assert Config.load(base, "time.gamma=null", "time.half_life=None").time.beta == 0.25
    assert Config.load(base, "time.discount_rate=null").time == Config().time


def typed(text):
    return Config.load({}, f"env.kwargs.x={text}").env.kwargs["x"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("TRUE", True),
        ("fAlse", False),
        ("NULL", None),
        ("+.5", 0.5),
        ("1.e-3", 0.001),
        ("\N{MINUS SIGN}2", -2),
        ("-Infinity", -math.inf),
        ("[.25, -.75, 1e3, -inf]", [0.25, -0.75, 1000.0, -math.inf]),
        ("[True, false, None, null]", [True, False, None, None]),
        ("((1, 2), [3.])", ((1, 2), [3.0])),
        ("[SF, 'HG']", ["SF", "HG"]),
        ("{'a': (1,), b: FALSE}", {"a": (1,), "b": False}),
        ("{a = 1}", {"a": 1}),
        (r"'it\'s'", "it's"),
        ('"FALSE"', "FALSE"),
        ("'0,5'", "0,5"),
        ("'no'", "no"),
        ("{on: ['off']}", {"on": ["off"]}),
        *[
            (text, text)
            for text in (
                *("4x4", "8m", "1-1", "1.2.3", "ALE/Pong-v5", "2024/01/02", "rgb_array", "a,b"),
                *("two words", "#ff0000", r"C:\maps\new", "[a-z]+", "{name}.xml", "1j", ""),
            )
        ],
    ],
)
def test_a_value_as_people_type_it(text, meant):
    assert repr(typed(text)) == repr(meant)


@pytest.mark.parametrize(
    "text",
    [
        *("0,5", "1,000,000", "1 000", ".5,.5", "1/3", "50%", "10**6", "[1, 2", "[1 2]", "[1;2]"),
        *("[64]*2", "[1],[2", "{1, 2}", "[1/3]", "[-a]", "'open", "\u201ca\u201d"),
        *("no", "OFF", "none", "007", "np.pi", "range(3)", "[yes, no]", "{a: [off]}"),
    ],
)
def test_a_mistyped_or_doubtful_value_is_not_passed_as_text(text):
    with pytest.raises(ConfigError, match=r"env\.kwargs\.x: cannot read"):
        typed(text)


@pytest.mark.filterwarnings("error")
def test_keys_with_a_type_take_the_same_spellings():
    config = Config.load(
        {},
        *("network.hidden=(1e2, 8)", "network.previous=[action,reward]", "network.shared=TRUE"),
        *("network.memory=none", "start_from=1/3", "learner.kwargs.betas=(.9, .99)"),
    )
    network = config.network
    assert (network.hidden, network.previous) == ((100, 8), ("action", "reward"))
    assert (network.shared, network.memory, config.start_from) == (True, "none", "1/3")
    assert config.learner.kwargs == {"betas": [0.9, 0.99]}


def test_a_sweep_keeps_tuples_whole():
    assert parse_axis("env.kwargs.x=(1,2),(3,4),FALSE")[1] == [(1, 2), (3, 4), False]


def test_any_key_may_be_dotted(tmp_path):
    nested = {"env": {"id": "CartPole", "kwargs": {"a.b": 1, "c": 2}}, "learner": {"clip": 0.1}}
    expected = Config.load(nested)
    (file := tmp_path / "a.toml").write_text(
        '"env.id" = "CartPole"\n[env.kwargs]\n"a.b" = 1\nc = 2'
    )
    assert expected.env.kwargs == {"a.b": 1, "c": 2}
    assert Config.load(file, {"learner.clip": 0.1}) == expected
    mixed = {"env.id": "CartPole", "env": {"kwargs": {"a.b": 1}, "kwargs.c": 2}}
    assert Config.load(mixed, "learner.clip=0.3", {"learner": {"clip": 0.1}}) == expected
    assert Config.load(expected, {"env": {"num_envs": 2}}).env.id == "CartPole"
    with pytest.raises(ConfigError, match=r"env\.id is given twice"):
        Config.load({**nested, "env.id": "Pendulum"})
    with pytest.raises(ConfigError, match=r"unknown key learner\.clp \(did you mean learner\.clip"):
        Config.load({"learner.clp": 0.1})
