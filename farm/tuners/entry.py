"""Defines the keys that every entry of a campaign has. Tuners subclass `Entry` to add their own."""

from collections import Counter
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    GetJsonSchemaHandler,
    JsonValue,
    Tag,
    model_validator,
)

from farm.errors import InputError
from farm.hardware.classes import parse_selector

T = TypeVar("T")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _known_hardware(selector: str) -> str:
    try:
        return parse_selector(selector)
    except InputError as error:
        raise ValueError(str(error)) from None


class _OrOneItem:
    """Makes a list's JSON schema accept a single item too, as `OneOrMore` does."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        array = handler(schema)
        return {"anyOf": [array, array["items"]]}


OneOrMore = Annotated[list[T], Field(min_length=1), BeforeValidator(_listed), _OrOneItem()]
Count = Annotated[int, BeforeValidator(_not_boolean), Field(gt=0)]
Amount = Annotated[float, BeforeValidator(_not_boolean), Field(gt=0, allow_inf_nan=False)]
Selector = Annotated[str, AfterValidator(_known_hardware)]
Shape = dict[str, JsonValue]


class Section(BaseModel):
    """Checks one mapping of a campaign file. It refuses unknown keys, and takes known ones in any case."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _in_any_case(cls, value: Any) -> Any:
        """Normalises the case of this section's own keys. Those inside shapes and spaces are the user's."""
        if not isinstance(value, dict):
            return value
        ours = {(field.alias or name).lower(): field.alias or name for name, field in cls.model_fields.items()}
        keys = [ours.get(str(key).lower(), key) for key in value]
        if repeated := [key for key, count in Counter(keys).items() if count > 1]:
            raise ValueError(f"{repeated[0]!r} is repeated")
        return dict(zip(keys, value.values(), strict=True))


class Budget(Section):
    """Limits how much is tuned."""

    trials: Count | None = Field(default=None, description="Candidates per task, earlier runs included.")
    minutes: Amount | None = Field(default=None, description="Time for this run, waiting for devices excluded.")


class Timeouts(Section):
    """Limits how long one candidate may take."""

    build: Amount | None = Field(default=None, description="Seconds to build one candidate.")
    run: Amount | None = Field(default=None, description="Seconds to check one candidate, or to time it once.")


class Settings(Section):
    """Holds the keys that can be set for the whole campaign, or for one entry."""

    hardware: OneOrMore[Selector] | None = None
    threads: OneOrMore[Count] | None = None
    budget: Budget = Budget()
    timeouts: Timeouts = Timeouts()


class Range(Section):
    """Draws integers log-uniformly, with both ends included."""

    least: Count = Field(alias="from")
    most: Count = Field(alias="to", le=1 << 53)
    multiple_of: Count = 1

    @property
    def multiples(self) -> tuple[int, int]:
        """Returns the first and the last multiple in the range, each divided by `multiple_of`."""
        return -(-self.least // self.multiple_of), self.most // self.multiple_of

    @model_validator(mode="after")
    def _is_not_empty(self) -> "Range":
        if self.multiples[0] > self.multiples[1]:
            raise ValueError(f"there is no multiple of {self.multiple_of} from {self.least} to {self.most}")
        return self


Values = Annotated[
    Annotated[Range, Tag("range")] | Annotated[OneOrMore[JsonValue], Tag("values")],
    Discriminator(lambda value: "range" if isinstance(value, dict | Range) else "values"),
]


class Sample(Section):
    """Draws shapes at random, from a range or a list of values for each key."""

    count: Count = Field(le=10_000)
    ranges: dict[str, Values] = Field(min_length=1, description="For each key of a shape: a range, or values.")
    constraints: OneOrMore[str] | None = None
    seed: int = 0


def _shapes_may_be_sampled(schema: dict[str, Any]) -> None:
    """Changes the JSON schema of an entry that requires `shapes`, so that `sample` will do instead."""
    if "shapes" in schema.get("required", ()):
        schema["required"].remove("shapes")
        schema["anyOf"] = [{"required": ["shapes"]}, {"required": ["sample"]}]


class Entry(Settings):
    """Describes one item of a campaign's `workloads`."""

    model_config = ConfigDict(json_schema_extra=_shapes_may_be_sampled)

    name: str | None = Field(None, min_length=1)
    weight: Amount = 1.0
    share: Annotated[float, BeforeValidator(_not_boolean)] | None = Field(
        None, ge=0, le=1, description="Of a program's time, as a capture found it. A small one gets fewer trials."
    )
    sample: Sample | None = Field(None, description="Draws shapes, which follow those that are listed.")
    common: Count | None = Field(default=None, description="How many of the best candidates to measure on every shape.")
