"""Validates a campaign's keys, and describes them as a JSON Schema. Each tuner defines its own entries' keys."""

from functools import reduce
from operator import or_
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from farm.campaign.document import Document, Location
from farm.campaign.sampling import DrawLimit, draw_shapes
from farm.canonical import Json
from farm.errors import InputError, suggestion
from farm.tuners.entry import Entry, OneOrMore, Sample, Settings
from farm.tuners.protocol import Tuner
from farm.tuners.registry import tuners

ModelT = TypeVar("ModelT", bound=BaseModel)


class Campaign(Settings):
    """Lists the workloads to tune. Settings at this level apply to every entry that does not give its own."""

    name: str | None = Field(None, min_length=1, description="Default: the file's name.")
    files: OneOrMore[str] | None = Field(None, description="Data files that the code reads, as glob patterns.")
    max_slots: int | None = Field(
        None, ge=1, strict=True, description="The most slots of each hardware class that it holds. Default: no limit."
    )
    workloads: OneOrMore[Any]


def parse_campaign(document: Document) -> Campaign:
    """Validates the top-level keys. The entries of `workloads` are left for `parse_entry`."""
    if not isinstance(document.value, dict):
        raise InputError(f"{document.place(())}: a campaign is a mapping with `workloads`")
    # Keys that start with x- hold YAML anchors.
    keys = {key: value for key, value in document.value.items() if not str(key).startswith("x-")}
    return _validate(Campaign, keys, document, ())


def parse_entry(value: Any, document: Document, location: Location, limit: DrawLimit) -> tuple[Tuner, Entry]:
    """Validates one entry of `workloads`, and returns it with the tuner that a key such as `op` selects."""
    tuner_by_key = {key: tuner for tuner in tuners().values() for key in tuner.entries}
    keys = [str(key).lower() for key in value] if isinstance(value, dict) else []
    kind_keys = [key for key in keys if key in tuner_by_key]
    if len(kind_keys) != 1:
        hints = (f"; it has {key!r}{guess}" for key in keys if (guess := suggestion(key, tuner_by_key)))
        hint = "" if kind_keys else next(hints, "")
        raise InputError(f"{document.place(location)}: needs exactly one of {', '.join(tuner_by_key)}{hint}")
    tuner = tuner_by_key[kind_keys[0]]
    model = tuner.entries[kind_keys[0]]
    value = _with_sampled_shapes(model, value, document, location, limit)
    return tuner, _validate(model, value, document, location)


class _AnyOfSchemaGenerator(GenerateJsonSchema):
    """Writes tagged unions as `anyOf`, not `oneOf`.

    A function chooses their member, which a JSON Schema cannot express, so a valid value may fit several members.
    """

    def tagged_union_schema(self, schema: Any) -> Json:
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}


def json_schema() -> Json:
    """Returns the JSON Schema of a campaign file, with the entries of every installed tuner."""
    entry = reduce(or_, (model for tuner in tuners().values() for model in tuner.entries.values()))
    workloads: Any = (list[entry], ...)  # type: ignore[valid-type]
    whole = create_model("Campaign", __base__=Campaign, __doc__=Campaign.__doc__, workloads=workloads)
    return whole.model_json_schema(schema_generator=_AnyOfSchemaGenerator) | {"patternProperties": {"^x-": {}}}


def _with_sampled_shapes(
    model: type[Entry], value: Json, document: Document, location: Location, limit: DrawLimit
) -> Json:
    """Returns an entry with the shapes that its `sample` draws added after those that it lists."""
    as_written = {str(key).lower(): key for key in value}
    if value.get(as_written.get("sample", "")) is None:
        return value
    location = (*location, as_written["sample"])
    sample = _validate(Sample, value[as_written["sample"]], document, location)
    try:
        if "shapes" not in model.model_fields:
            raise InputError("this kind of entry has no shapes")
        drawn = draw_shapes(sample, limit)
    except InputError as error:
        raise InputError(f"{document.place(location)}: {error}") from None
    listed = value.get(key := as_written.get("shapes", "shapes")) or []
    listed = listed if isinstance(listed, list) else [listed]
    return value | {key: listed + [shape for shape in drawn if shape not in listed]}


def _validate(model: type[ModelT], value: Any, document: Document, location: Location) -> ModelT:
    """Validates a value. Raises InputError with the file and line of each of the first ten problems."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        # A mistyped key explains a missing one, so it comes first.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        lines = (
            f"{document.place((*location, *each['loc']))}: {_describe_problem(model, each)}" for each in problems[:10]
        )
        raise InputError("\n".join(dict.fromkeys(lines))) from None


def _describe_problem(model: type[BaseModel], problem: Any) -> str:
    if problem["type"] == "extra_forbidden":
        known = _keys_at(model, problem["loc"][:-1])
        return "unknown key" + (suggestion(str(problem["loc"][-1]), known) or f"; the keys are {', '.join(known)}")
    if problem["type"] == "missing":
        return "is missing"
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    return f"{problem['msg'].removeprefix('Input ')}, not {repr(problem['input'])[:80]}"


def _keys_at(model: type[BaseModel], location: Location) -> list[str]:
    """Returns the keys that are allowed at a location inside a model."""
    for step in location:
        if step in model.model_fields:
            model = _model_within(model.model_fields[str(step)].annotation) or model
    return [field.alias or name for name, field in model.model_fields.items()]


def _model_within(annotation: Any) -> type[BaseModel] | None:
    """Returns the first pydantic model inside an annotation such as `list[Budget] | None`."""
    if arguments := get_args(annotation):
        return next(filter(None, map(_model_within, arguments)), None)
    return annotation if isinstance(annotation, type) and issubclass(annotation, BaseModel) else None
