"""Every config key, with its type, range and default. docs/config.md explains them.

Some defaults here are only those of the usual case: api/defaults.py fits them to the environment.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, StrictBool, ValidationError, field_validator, model_validator

from jaxgae.config.fields import (
    DISCOUNT_KEYS,
    Count,
    Figure,
    Fraction,
    ImportPath,
    NonNegative,
    Positive,
    Real,
    Schedule,
    Section,
    Whole,
    WithoutNone,
    explain,
    terms_of,
)
from jaxgae.config.sources import ConfigSource, Override, read_settings
from jaxgae.core.errors import ConfigError
from jaxgae.core.types import Tree

Layout = Literal["channels_last", "channels_first", "flat"]

_A2C_DEFAULTS = {"epochs": 1, "minibatches": 1, "rollout_steps": 16}


class Hold(Section):
    ticks: Annotated[tuple[Count, ...], Field(min_length=1)]
    chosen_by: Literal["agent", "chance"] = "agent"
    decision_cost: NonNegative = 0.0


class EnvSection(Section):
    id: str | None = None
    num_envs: Count = 32
    kwargs: dict[str, Any] = Field(default={})
    max_episode_steps: Annotated[Count, Field(lt=2**31)] | None = None
    reward_at: Literal["start", "end", "spread"] | None = None
    hold: Hold | None = None
    duration: Positive | None = None
    duration_key: str | None = None
    clock_key: str | None = None
    group_reward_key: str | None = None
    deciding_key: str | None = None
    max_items: Count | dict[str, Count] | None = None
    max_edges: Annotated[Whole, Field(ge=0)] | dict[str, Annotated[Whole, Field(ge=0)]] | None = (
        None
    )
    reset_pool: Annotated[Whole, Field(ge=0)] | None = None
    workers: Annotated[Whole, Field(ge=0)] = 0
    # These two are checked against the spaces, where an error can say more.
    observation_names: Any = None
    action_names: Any = None
    report: Annotated[dict[str, Figure], WithoutNone] = Field(default={})

    @property
    def ratios(self) -> dict[str, list[str]]:
        """The numerator's key and the denominator's, for each figure of `report` that has them."""
        return {name: terms_of(text) for name, text in self.report.items() if "/" in text}

    @field_validator("hold", mode="before")
    @classmethod
    def _no_ticks_no_hold(cls, hold: Any) -> Any:
        if not (isinstance(hold, dict) and hold and hold.keys() <= Hold.model_fields.keys()):
            return hold
        deciding = [hold["ticks"]] if "ticks" in hold else hold.values()
        return None if all(value is None for value in deciding) else hold

    @model_validator(mode="after")
    def _one_source_of_time(self) -> Self:
        given = [key for key in ("duration", "duration_key", "clock_key") if getattr(self, key)]
        if len(given) > 1:
            raise ValueError(f"{given[0]} and {given[1]} both give the durations: keep one")
        return self


class Time(Section):
    gamma: Fraction | None = None
    discount_rate: NonNegative | None = None
    half_life: Positive | None = None
    horizon_decisions: Positive | None = None
    lam: Fraction = 0.85
    lam_per: Literal["time", "decision"] = "decision"
    objective: Literal["discounted", "average"] = "discounted"
    use_durations: StrictBool = True
    center_rewards: StrictBool = True

    @model_validator(mode="before")
    @classmethod
    def _one_discount(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = [key for key in DISCOUNT_KEYS if data.get(key) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} both set the discount: keep one")
        return data

    @property
    def has_discount(self) -> bool:
        return any(getattr(self, key) is not None for key in DISCOUNT_KEYS)

    @property
    def beta(self) -> float:
        """The discount rate that the learner uses, -ln(gamma). A horizon must be measured first."""
        if self.objective == "average":
            return 0.0
        if self.gamma is not None:
            return abs(math.log(self.gamma)) if self.gamma else math.inf
        return math.log(2) / self.half_life if self.half_life else self.discount_rate or 0.0


class Learner(Section):
    id: ImportPath | None = None
    kwargs: dict[str, JsonValue] = Field(default={})
    optimizer: str = "adam"
    loss: ImportPath | None = None
    transform: ImportPath | None = None
    rollout_steps: Count = 256
    epochs: Count = 2
    minibatches: Count = 8
    sequence_length: Count | None = None
    learning_rate: NonNegative = 3e-3
    learning_rate_schedule: Schedule = "linear"
    clip: Positive = 0.2
    clip_schedule: Schedule = "constant"
    value_clip: Positive | None = None
    value_weight: NonNegative = 0.5
    baseline_weight: NonNegative = 0.25
    entropy_weight: NonNegative = 0.1
    entropy_schedule: Schedule = "cosine"
    max_gradient_norm: Positive = 0.5
    target_kl: Positive | None = None
    critic_target: Literal["lambda", "return"] = "lambda"
    normalize_advantages: StrictBool = True
    normalize_observations: StrictBool = True
    scale_rewards: StrictBool = True
    warmup_steps: Annotated[Whole, Field(ge=0)] = 0
    restarts: StrictBool | Annotated[Count, Field(ge=2)] = True
    common_noise: StrictBool = False
    imitation_steps: Count | None = None


class Network(Section):
    id: ImportPath | None = None
    model: ImportPath | None = None
    hidden: tuple[Count, ...] = (64, 64)
    activation: Literal["tanh", "relu", "silu"] = "relu"
    compress: StrictBool = True
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    shared: StrictBool = False
    critic_only: tuple[str, ...] | None = None
    channels: tuple[Count, ...] = (16, 32, 32)
    images: Layout | dict[str, Layout] | None = None
    counts: StrictBool | tuple[str, ...] = False
    sets: tuple[str | tuple[str, ...], ...] = ()
    choose_from: str | None = None
    set_hidden: Annotated[tuple[Count, ...], Field(min_length=1)] = (32, 32)
    set_attention: Annotated[Whole, Field(ge=0)] = 0
    message_steps: Annotated[Whole, Field(ge=0)] = 2
    memory: Literal["none", "gru", "lstm"] = "none"
    memory_size: Count = 64
    previous: tuple[Literal["action", "reward", "duration"], ...] = ()
    squash: StrictBool = False
    initial_std: Positive = 1.0
    member_roles: dict[str, str] | tuple[str, ...] | None = None
    attention_size: Count = 64
    attention_heads: Count = 4

    @model_validator(mode="after")
    def _heads_divide(self) -> Self:
        if self.attention_size % self.attention_heads:
            raise ValueError("attention_heads must divide attention_size")
        if self.set_attention and self.set_hidden[-1] % self.attention_heads:
            raise ValueError("attention_heads must divide the last of set_hidden")
        return self


class Eval(Section):
    episodes: Annotated[Whole, Field(ge=0)] | None = None
    max_steps: Count | None = None
    warmup_steps: Annotated[Whole, Field(ge=0)] = 0
    every: Count | None = None

    @model_validator(mode="after")
    def _something_to_repeat(self) -> Self:
        if self.every and self.episodes == 0:
            raise ValueError("episodes = 0 skips evaluation, so it cannot go with every")
        return self


class Limit(Section):
    at_most: Real | None = None
    at_least: Real | None = None
    per: Literal["time", "episode", "decision"] | None = None

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.at_most is None and self.at_least is None:
            raise ValueError("needs at_most or at_least")
        if self.at_most is not None and self.at_least is not None and self.at_least > self.at_most:
            raise ValueError("at_least is above at_most")
        return self


class Config(Section):
    """The settings of a run. Build one from nested dicts, or read a file with `Config.load`.

    A key that was left out may be chosen anew for the environment; config.json has the outcome.

    >>> import jaxgae
    >>> jaxgae.Config(env={"id": "CartPole"}).env.id
    'CartPole'
    >>> jaxgae.Config.load("cartpole", "seed=3", {"learner.clip": 0.1}).learner.clip
    0.1
    """

    algorithm: Literal["ppo", "a2c", "mappo", "poca"] = "ppo"
    total_steps: Count = 2**22
    seed: Annotated[Whole, Field(ge=0, lt=2**31)] = 0
    num_seeds: Count = 1
    log_every: Count | None = None
    checkpoint_every: Count | None = None
    keep_checkpoints: Count | None = None
    loggers: tuple[Literal["tensorboard", "wandb"], ...] = ()
    max_devices: Count | None = None
    start_from: str | None = None
    env: EnvSection = EnvSection()
    time: Time = Time()
    learner: Learner = Learner()
    network: Network = Network()
    eval: Eval = Eval()
    constraints: Annotated[dict[str, Limit], WithoutNone] = Field(default={})

    @classmethod
    def load(cls, source: ConfigSource, *overrides: Override) -> "Config":
        """Read a TOML path, a shipped config's name, a dict or a Config, and then the overrides.

        Each of those is `"key=value"` or a dict. Any key may be dotted, as "learner.clip" is.
        """
        return cls.checked(read_settings(source, overrides))

    @classmethod
    def checked(cls, settings: Mapping[str, Any]) -> "Config":
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise ConfigError(explain(error, cls)) from None

    @model_validator(mode="wrap")
    @classmethod
    def _a2c_defaults(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        is_a2c = isinstance(data, dict) and data.get("algorithm") == "a2c"
        if not (is_a2c and isinstance(learner := data.get("learner"), dict | None)):
            return validate(data)
        learner = learner or {}
        defaults = {key: value for key, value in _A2C_DEFAULTS.items() if learner.get(key) is None}
        config = validate({**data, "learner": {**learner, **defaults}})
        # They are not the user's choices, so an override of `algorithm` must drop them.
        config.learner.model_fields_set.difference_update(defaults)
        return config

    @model_validator(mode="after")
    def _possible(self) -> Self:
        learner = self.learner
        if self.algorithm == "a2c" and (learner.epochs, learner.minibatches) != (1, 1):
            raise ValueError(
                "a2c takes one step a rollout: learner.epochs and minibatches must be 1"
            )
        for key in self.env.ratios.keys() & self.constraints.keys():
            if self.constraints[key].per:
                raise ValueError(f"constraints.{key} limits a ratio, which takes no per")
        if self.iterations >= 2**31:
            raise ValueError("total_steps needs 2**31 iterations or more: raise env.num_envs")
        return self

    def as_record(self, record: type[Tree], **derived: object) -> Tree:
        """Give each field of a dataclass the key of that name, unless it is `derived`."""
        time = self.time
        values = {
            **dict(self.learner),
            **dict(self.network),
            **dict(time),
            "algorithm": self.algorithm,
            "center_rewards": time.center_rewards or time.objective == "average",
            **derived,
        }
        fields = dataclasses.fields(record)  # type: ignore[arg-type]
        return record(**{field.name: values[field.name] for field in fields})

    @property
    def iterations(self) -> int:
        return -(-self.total_steps // (self.env.num_envs * self.learner.rollout_steps))
