"""The campaign file's keys. Each tuner brings those of its own entries."""

from functools import reduce
from operator import or_
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from farm.campaign.document import Document, Location
from farm.campaign.sampling import draw_shapes
from farm.canonical import Json
from farm.errors import InputError, suggestion
from farm.tuners.entry import Entry, OneOrMore, Sample, Settings
from farm.tuners.protocol import Tuner
from farm.tuners.registry import tuners

Model = TypeVar("Model", bound=BaseModel)


class Campaign(Settings):
    name: str | None = Field(None, min_length=1, description="Default: the file's name.")
    files: OneOrMore[str] | None = Field(None, description="Data files that the code reads, as glob patterns.")
    workloads: OneOrMore[Any]


def parse_campaign(document: Document) -> Campaign:
    if not isinstance(document.value, dict):
        raise InputError(f"{document.place(())}: a campaign is a mapping with `workloads`")
    # Keys that start with x- hold YAML anchors.
    keys = {key: value for key, value in document.value.items() if not str(key).startswith("x-")}
    return _validated(Campaign, keys, document, ())


def parse_entry(value: Any, document: Document, location: Location) -> tuple[Tuner, Entry]:
    kinds = {key: tuner for tuner in tuners().values() for key in tuner.entries}
    keys = [str(key).lower() for key in value] if isinstance(value, dict) else []
    marks = [key for key in keys if key in kinds]
    if len(marks) != 1:
        guesses = [] if marks else [f"; it has {key!r}{guess}" for key in keys if (guess := suggestion(key, kinds))]
        raise InputError(f"{document.place(location)}: needs exactly one of {', '.join(kinds)}{''.join(guesses[:1])}")
    tuner = kinds[marks[0]]
    model = tuner.entries[marks[0]]
    return tuner, _validated(model, _with_sampled_shapes(model, value, document, location), document, location)


class _Lenient(GenerateJsonSchema):
    def tagged_union_schema(self, schema: Any) -> Json:
        """Our choices overlap in a schema's eyes, where the tag is told by code."""
        return {"anyOf": super().tagged_union_schema(schema)["oneOf"]}


def json_schema() -> Json:
    entry = reduce(or_, (model for tuner in tuners().values() for model in tuner.entries.values()))
    whole = create_model("Campaign", __base__=Campaign, workloads=(list[entry], ...))  # type: ignore[valid-type]
    return whole.model_json_schema(schema_generator=_Lenient) | {"patternProperties": {"^x-": {}}}


def _with_sampled_shapes(model: type[Entry], value: Json, document: Document, location: Location) -> Json:
    spelled = {str(key).lower(): key for key in value}
    if value.get(spelled.get("sample", "")) is None:
        return value
    location = (*location, spelled["sample"])
    sample = _validated(Sample, value[spelled["sample"]], document, location)
    try:
        if "shapes" not in model.model_fields:
            raise InputError("this kind of entry has no shapes")
        drawn = draw_shapes(sample)
    except InputError as error:
        raise InputError(f"{document.place(location)}: {error}") from None
    listed = value.get(key := spelled.get("shapes", "shapes")) or []
    listed = listed if isinstance(listed, list) else [listed]
    return value | {key: listed + [shape for shape in drawn if shape not in listed]}


def _validated(model: type[Model], value: Any, document: Document, location: Location) -> Model:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        # A mistyped key explains a missing one, so it comes first.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        lines = (f"{document.place((*location, *each['loc']))}: {_explained(model, each)}" for each in problems[:10])
        raise InputError("\n".join(dict.fromkeys(lines))) from None


def _explained(model: type[BaseModel], problem: Any) -> str:
    if problem["type"] == "extra_forbidden":
        known = _keys_at(model, problem["loc"][:-1])
        return "unknown key" + (suggestion(str(problem["loc"][-1]), known) or f"; the keys are {', '.join(known)}")
    if problem["type"] == "missing":
        return "is missing"
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    return f"{problem['msg'].removeprefix('Input ')}, not {repr(problem['input'])[:80]}"


def _keys_at(model: type[BaseModel], location: Location) -> list[str]:
    for step in location:
        if step in model.model_fields:
            model = _model_within(model.model_fields[str(step)].annotation) or model
    return [field.alias or name for name, field in model.model_fields.items()]


def _model_within(annotation: Any) -> type[BaseModel] | None:
    if arguments := get_args(annotation):
        return next(filter(None, map(_model_within, arguments)), None)
    return annotation if isinstance(annotation, type) and issubclass(annotation, BaseModel) else None
