"""The kinds of value that config keys take, and saying what is wrong with one."""

import re
import typing
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from jaxgae.core.errors import nearest
from jaxgae.core.types import MeasureKind

DISCOUNT_KEYS = ("gamma", "discount_rate", "half_life", "horizon_decisions")
# What other libraries call our keys.
_OTHER_NAMES = {
    "lr": "learning_rate",
    "gae_lambda": "lam",
    "lambda": "lam",
    "n_steps": "rollout_steps",
    "num_steps": "rollout_steps",
    "ent_coef": "entropy_weight",
    "vf_coef": "value_weight",
}


def _import_path(text: str) -> str:
    match text.split(":"):
        case ["python", module, name] if module and name:
            return text
    raise ValueError("should have the form python:MODULE:NAME")


def terms_of(ratio: str) -> list[str]:
    """Spaces around the slash tell it from one within a key, as in "cost/fuel / trips"."""
    return [term.strip() for term in ratio.split(" / " if " / " in ratio else "/")]


def _figure(text: str) -> str:
    terms = terms_of(text)
    is_ratio = len(terms) == 2 and all(terms) and not re.search(r"[+*]| - ", text)
    if not (text in typing.get_args(MeasureKind) or is_ratio):
        kinds = ", ".join(map(repr, typing.get_args(MeasureKind)))
        raise ValueError(f"should be {kinds}, or one key of info over another, as 'late / calls'")
    return text


def _number(value: object) -> object:
    if isinstance(value, bool | str):
        comma = isinstance(value, str) and "," in value
        raise ValueError(
            "expected a number"
            + (" without commas: use a decimal point (0.99) or underscores (500_000)" * comma)
        )
    return value


Whole = Annotated[int, BeforeValidator(_number)]
Count = Annotated[Whole, Field(ge=1)]
Real = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]
Positive = Annotated[Real, Field(gt=0)]
NonNegative = Annotated[Real, Field(ge=0)]
Fraction = Annotated[Real, Field(ge=0, le=1)]
ImportPath = Annotated[str, AfterValidator(_import_path)]
Figure = Annotated[str, AfterValidator(_figure)]
# An entry that is None is left out, so that an override can remove one.
WithoutNone = BeforeValidator(
    lambda table: (
        {k: x for k, x in table.items() if x is not None} if isinstance(table, dict) else table
    )
)
Schedule = Literal["constant", "linear", "cosine"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _none_is_the_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        # An unknown key stays, to be reported.
        return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}


def explain(error: ValidationError, model: type[BaseModel]) -> str:
    return "\n".join(_explain(each, list(all_keys(model))) for each in error.errors())


def all_keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of every key."""
    for name, field in model.model_fields.items():
        kind = next(iter(typing.get_args(field.annotation)), field.annotation)
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            yield from all_keys(kind, f"{prefix}{name}.")
        else:
            yield prefix + name


def _explain(error: ErrorDetails, keys: list[str]) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        if error["loc"][0] == "constraints":
            return f"unknown key {key}: a constraint has at_most, at_least and per"
        name = _OTHER_NAMES.get(last := str(error["loc"][-1]), last)
        moved = [known for known in keys if known.split(".")[-1] == name]
        sections = {known.rpartition(".")[0] for known in keys}
        hint = f" (did you mean {moved[0]}?)" if moved else nearest(key, [*keys, *sections])
        return f"unknown key {key}{hint}"
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    message = message.replace("a valid tuple", "a list in square brackets")
    if error["type"] == "model_type" and error["loc"][0] == "constraints":
        message = "should be a table such as { at_most = 0.05 }"
    if not isinstance(error["input"], dict):
        message += f", but is {error['input']!r}"
    return f"{key}: {message}" if key else message
