"""The keys that every entry of a campaign has. Tuners subclass `Entry` with their own."""

from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from farm.errors import InputError
from farm.hardware.classes import selector_kind

T = TypeVar("T")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _known_hardware(selector: str) -> str:
    selector = selector.strip().lower().replace("avx-", "avx")
    try:
        selector_kind(selector)
    except InputError as error:
        raise ValueError(str(error)) from None
    return selector


OneOrMore = Annotated[list[T], BeforeValidator(_listed), Field(min_length=1)]
Count = Annotated[int, BeforeValidator(_not_boolean), Field(gt=0)]
Amount = Annotated[float, BeforeValidator(_not_boolean), Field(gt=0, allow_inf_nan=False)]
Selector = Annotated[str, AfterValidator(_known_hardware)]
Shape = dict[str, JsonValue]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Budget(Section):
    trials: Count | None = Field(None, description="Candidates per task, earlier runs included.")
    minutes: Amount | None = Field(None, description="Time for this run, waiting for devices excluded.")


class Timeouts(Section):
    build: Amount | None = Field(None, description="Seconds to build one candidate.")
    run: Amount | None = Field(None, description="Seconds to check one candidate, or to time it once.")


class Settings(Section):
    """Set for the whole campaign, or for one entry."""

    hardware: OneOrMore[Selector] | None = None
    threads: OneOrMore[Count] | None = None
    budget: Budget = Budget()
    timeouts: Timeouts = Timeouts()


class Entry(Settings):
    name: str | None = Field(None, min_length=1)
    weight: Amount = 1.0
