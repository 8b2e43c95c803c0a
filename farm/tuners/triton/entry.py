"""Defines and validates a campaign's `triton:` entry. The docstrings of its classes appear in `farm schema`."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from farm.canonical import Json
from farm.tuners.entry import Amount, Count, Entry, OneOrMore, Section, Shape
from farm.tuners.space import Constraint, Expression, Space

_SPACE_KEYS = ("auto", "configs", "constraints")


class SpaceSpec(Section):
    """Says which configs to search: a product of knobs, a list of configs, or neighbours of the kernel's own."""

    auto: bool = False
    knobs: dict[str, OneOrMore[Any]] = Field(default_factory=dict)
    configs: list[dict[str, Any]] = Field(default_factory=list)
    constraints: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _is_a_space(self) -> "SpaceSpec":
        if not (self.auto or self.knobs or self.configs):
            raise ValueError("names no knob; give values such as {BLOCK: [64, 128]}, or `auto`")
        Space(self.knobs, self.configs)
        for text in self.constraints:
            Constraint(text)
        return self


def _keyword(value: Any) -> Any:
    """Normalises a word such as `auto`, which may come in any letter case. Other values pass through."""
    return value.strip().lower() if isinstance(value, str) else value


def _auto_or_names(value: Any) -> Any:
    """Normalises `constants`, and refuses all but `auto` and names with one message."""
    names = value if isinstance(value, list) else [value]
    if not names or not all(isinstance(name, str) and name.strip().isidentifier() for name in names):
        raise ValueError("should be `auto` or a list of the names of constexprs")
    return "auto" if _keyword(value) == "auto" else [name.strip() for name in names]


def _as_integer(value: Any) -> Any:
    """Converts a string of digits. Other values pass through."""
    return int(value) if isinstance(value, str) and value.strip().removeprefix("-").isdecimal() else value


def _space_fields(value: Any) -> Any:
    """Converts each way of writing `space` into the fields of a SpaceSpec."""
    if _keyword(value) == "auto":
        return {"auto": True}
    if isinstance(value, list):
        return {"configs": value}
    if not isinstance(value, dict):
        raise ValueError("should be `auto`, knobs with their values, or a list of configs")
    fields = {name: value[name] for name in _SPACE_KEYS if name in value}
    if isinstance(fields.get("constraints"), str):
        fields["constraints"] = [fields["constraints"]]
    return fields | {"knobs": {name: values for name, values in value.items() if name not in _SPACE_KEYS}}


def _bounds(value: Any) -> Any:
    """Converts each way of writing a bucket's upper bounds into a list."""
    if _keyword(value) == "pow2":
        return [1 << bits for bits in range(41)]
    if type(_as_integer(value)) is int:
        return [value]
    if not isinstance(value, list):
        raise ValueError("should be `pow2` or a list of upper bounds")
    return value


def _comparison(value: Any) -> Any:
    """Validates one rule of `compare`, and returns "ignore", "sum" or {"sum": axes}."""
    axes = next(iter(value.values())) if isinstance(value, dict) and [*map(_keyword, value)] == ["sum"] else None
    axes = [_as_integer(axis) for axis in (axes if isinstance(axes, list) else [axes])]
    if _keyword(value) in ("ignore", "sum"):
        return _keyword(value)
    if not axes or any(type(axis) is not int for axis in axes):
        raise ValueError("should be `ignore`, `sum` or {sum: AXES}")
    return {"sum": axes}


Formula = Annotated[
    str,
    BeforeValidator(
        lambda value: str(value) if type(value) in (int, float) else value, json_schema_input_type=str | float
    ),
    AfterValidator(lambda text: Expression(text).text),
]


class WorkSpec(Section):
    """Gives formulas for the work of one launch, in terms of the shape's keys and the kernel's scalar arguments."""

    flops: Formula | None = None
    bytes: Formula | None = None


class CapturedLaunch(Section):
    """Names a launch that `farm capture` saved, and says how often it ran."""

    file: str
    count: Amount = 1
    shape: Shape = Field(default_factory=dict)


ExportFormat = Literal["vllm", "sglang", "torchao"]
ExportDtype = Literal["float16", "bfloat16", "float32", "fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16"]


def _long_dtype(value: Any) -> Any:
    """Spells out `fp16` and `bf16`. Other values pass through."""
    word = _keyword(value)
    return {"fp16": "float16", "bf16": "bfloat16"}.get(word, word) if isinstance(word, str) else word


def _export_fields(value: Any) -> Any:
    """Converts a format's bare name into the fields of an Export."""
    return {"format": value} if isinstance(value, str) else value


class Export(Section):
    """Says whose files to write the winners in. Sizes and dtype are read from the launch, and checked where given."""

    format: Annotated[ExportFormat, BeforeValidator(_keyword)]
    E: Count | str | None = None
    N: Count | str | None = None
    M: Count | str | None = None
    dtype: Annotated[ExportDtype, BeforeValidator(_long_dtype)] | None = None
    block_shape: tuple[Count, Count] | None = None
    device_name: str | None = Field(None, pattern=r"^[\w .-]+$")

    @model_validator(mode="after")
    def _keys_fit_the_format(self) -> "Export":
        if self.format == "torchao" and self.model_fields_set != {"format"}:
            raise ValueError("torchao takes no other key")
        return self


ExportOrFormat = Annotated[Export, BeforeValidator(_export_fields, json_schema_input_type=Export | ExportFormat)]
Bounds = Annotated[
    list[Count],
    BeforeValidator(_bounds, json_schema_input_type=Literal["pow2"] | list[int] | int),
    Field(min_length=1),
    AfterValidator(lambda v: sorted(set(v))),
]


class TritonEntry(Entry):
    """Tunes the Triton kernels that a function launches, or one kernel on its captured launches."""

    triton: str
    shapes: OneOrMore[Shape] | None = None
    launches: OneOrMore[CapturedLaunch] | None = None
    reference: str | None = None
    space: (
        Annotated[SpaceSpec, BeforeValidator(_space_fields, json_schema_input_type=Literal["auto"] | list[Json] | Json)]
        | None
    ) = None
    buckets: dict[str, Bounds] = Field(default_factory=dict)
    tie: OneOrMore[str] | None = None
    tolerance: Amount | None = Field(None, description="Relative error to allow, instead of the dtype's.")
    compare: dict[str, Annotated[Any, AfterValidator(_comparison)]] = Field(default_factory=dict)
    jit: bool = Field(False, description="Also tune num_warps and num_stages of plain @triton.jit launches.")
    constants: Annotated[Literal["auto"] | OneOrMore[str], BeforeValidator(_auto_or_names)] | None = Field(
        None, description="Also tune constexprs that the host code fixes: those that are tiles, or those named."
    )
    code: bool | None = Field(
        None, description="Also try maxnreg, num_ctas, loops and program order. By default, `constants: auto` does."
    )
    export: ExportOrFormat | None = None
    work: WorkSpec | None = Field(None, description="Formulas that give the winner a share of the roofline.")

    @model_validator(mode="after")
    def _keys_fit_the_kind(self) -> "TritonEntry":
        if self.launches and (misplaced := self.model_fields_set & {"shapes", "reference", "jit", "export"}):
            raise ValueError(f"captured launches take no `{min(misplaced)}`")
        if self.compare and not self.launches:
            raise ValueError("`compare` is for captured launches; a function is judged by what it returns")
        return self
