"""The kinds of value that config keys take."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

DISCOUNT_KEYS = ("gamma", "discount_rate", "half_life")


def _import_path(text: str) -> str:
    match text.split(":"):
        case ["python", module, name] if module and name:
            return text
    raise ValueError("should have the form python:MODULE:NAME")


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
Schedule = Literal["constant", "linear", "cosine"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
