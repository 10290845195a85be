"""The kinds of value that config keys take."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

DISCOUNT_KEYS = ("gamma", "discount_rate", "half_life", "horizon_decisions")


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
