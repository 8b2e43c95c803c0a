"""Describes workloads, tasks and candidates in words, so that the terminal and MLflow show them alike."""

import json
import pprint
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from farm.canonical import Json
from farm.records.types import Candidate, Measured, Workload

_OPERATOR_OPTIONS = ("dtype", "bias", "activation")
_DTYPE_SPELLINGS = {
    "float64": ("fp64", "f64", "double"),
    "float32": ("fp32", "f32", "float"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "int8": ("i8", "s8"),
    "uint8": ("u8",),
}
_WIDTH, _LONGEST_ARGUMENT = 110, 60
_SHAPE_IN_TABLE, _SHAPE_IN_SENTENCE, _LONGEST_SIZE = 64, 120, 40  # characters


def normalize_name(name: str) -> str:
    """Returns the name as someone who saw it would type it, with composed accents and single plain spaces."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def normalize_dtype(spelling: Any) -> str:
    """Returns PyTorch's name for a spelling such as "fp16" or torch.half. Another word is only put in lower case."""
    name = str(spelling).strip().lower().removeprefix("torch.")
    return next((dtype for dtype, others in _DTYPE_SPELLINGS.items() if name in others), name)


def describe_size(value: Any) -> str:
    """Returns a string as it is, and any other value as compact JSON."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def describe_shape(shape: Json) -> str:
    return " ".join(f"{name}={describe_size(value)}" for name, value in sorted(shape.items()))


def short_shapes(named: Sequence[tuple[str, Json]], width: int = _SHAPE_IN_TABLE) -> list[str]:
    """Describes shapes, each given with its workload's name, in about `width` characters.

    A Triton kernel may have dozens of constants. Of a long shape it keeps what tells the shapes of that name apart,
    then as many numbers as fit, and marks the omission with "...".
    """
    texts = [describe_shape(shape) for _, shape in named]
    too_long = {name for (name, _), text in zip(named, texts, strict=True) if len(text) > width}
    groups = defaultdict(list)
    for name, shape in named:
        if name in too_long:
            groups[name].append(shape)
    kept = {name: _sizes_to_show(shapes, width) for name, shapes in groups.items()}
    return [
        _describe_some(shape, kept[name]) if name in kept else text
        for (name, shape), text in zip(named, texts, strict=True)
    ]


def _sizes_to_show(shapes: Sequence[Json], width: int) -> set[str]:
    names = sorted({name for shape in shapes for name in shape})
    columns = {name: [describe_size(shape.get(name)) for shape in shapes] for name in names}
    varying = [name for name in names if len(set(columns[name])) > 1]
    numbers = {name for shape in shapes for name, value in shape.items() if type(value) is int}

    def distinct(chosen: Sequence[str]) -> int:
        return len(set(zip(*(columns[name] for name in chosen), strict=True)))

    kept: list[str] = []
    while distinct(kept) < distinct(varying):
        kept.append(max(varying, key=lambda name: (distinct([*kept, name]), name in numbers)))
    lengths = {name: len(name) + 2 + min(_LONGEST_SIZE, max(map(len, columns[name]))) for name in names}
    for name in sorted(names, key=lambda name: (name not in varying, name not in numbers, len(name))):
        if name not in kept and sum(lengths[each] for each in (*kept, name)) <= width:
            kept.append(name)
    return set(kept)


def _describe_some(shape: Json, names: set[str]) -> str:
    texts = {name: describe_size(value) for name, value in shape.items() if name in names}
    cut = {name: text if len(text) <= _LONGEST_SIZE else f"{text[:_LONGEST_SIZE]}..." for name, text in texts.items()}
    return f"{describe_shape(cut)}{' ...' * (len(cut) < len(shape))}".lstrip()


def operator_options(definition: Json) -> Json:
    """Returns a built-in operator's options, given its workload's definition or its request's spec.

    The result is empty for anything that is not a built-in operator.
    """
    operator = definition.get("operator")
    return {name: operator.get(name) for name in _OPERATOR_OPTIONS} if isinstance(operator, dict) else {}


def options_of(workload: Mapping[str, Any] | None) -> Json:
    """Returns whichever of `dtype`, `bias` and `activation` are known for the workload.

    They tell apart workloads that have the same name and shape.
    """
    if workload is None:
        return {}
    if options := operator_options(workload["definition"]):
        return options
    if isinstance(work := workload.get("work"), dict) and "dtype" in work:
        return {"dtype": work["dtype"]}
    arguments = workload["definition"].get("arguments")  # of a kernel launch, with each tensor given as its dtype
    texts = map(str, arguments.values() if isinstance(arguments, dict) else ())
    dtypes = sorted({text.removeprefix("torch.") for text in texts if text.startswith("torch.")})
    floats = [dtype for dtype in dtypes if "float" in dtype]  # the others are usually indices
    return {"dtype": "/".join(floats or dtypes)} if dtypes else {}


def describe_options(options: Json) -> str:
    """Returns the options in a form such as "float16+bias+relu"."""
    parts = [options.get("dtype"), options.get("bias") and "bias", options.get("activation")]
    return "+".join(str(part) for part in parts if part)


def label(name: str, shape: Json, options: Json | None = None) -> str:
    """Returns a label such as "dense float16 m=128".

    The options come before the shape, so that a narrow column does not cut them off.
    """
    return _label(name, shape, options or {}, *short_shapes([(name, shape)], _SHAPE_IN_SENTENCE))


def _label(name: str, shape: Json, options: Json, sizes: str) -> str:
    not_in_shape = {key: value for key, value in options.items() if shape.get(key) != value}
    return " ".join(filter(None, [name, describe_options(not_in_shape), sizes]))


def describe_workloads(workloads: Sequence[Workload]) -> list[str]:
    """Returns labels for the rows of a table, which are short and still tell the workloads apart."""
    sizes = short_shapes([(each["name"], each["shape"]) for each in workloads])
    return [
        _label(each["name"], each["shape"], options_of(each), text) for each, text in zip(workloads, sizes, strict=True)
    ]


def describe_workload(workload: Workload) -> str:
    return label(workload["name"], workload["shape"], options_of(workload))


def describe_task(record: Measured, workload: Workload | None = None) -> str:
    return f"{label(record['name'], record['shape'], options_of(workload))} on {record['hardware']}"


def describe_candidate(candidate: Candidate) -> str:
    """Returns a MetaSchedule trace as one call on each line, and any other candidate pretty-printed."""
    match candidate:
        case {"trace": [[*instructions], [*decisions]]} if len(candidate) == 1:
            try:
                chosen = dict(decisions)
                return "\n".join(
                    _describe_instruction(*each, chosen.get(number)) for number, each in enumerate(instructions)
                )
            except (TypeError, ValueError):
                pass  # it is called a trace, but is not in MetaSchedule's form
    return pprint.pformat(candidate, width=_WIDTH)


def _describe_instruction(*parts: Any) -> str:
    kind, inputs, attributes, outputs, decision = parts
    arguments = [*map(describe_size, inputs), *map(json.dumps, attributes)]
    arguments = [each if len(each) <= _LONGEST_ARGUMENT else "..." for each in arguments]  # such as an index map
    if decision is not None:
        arguments.append(f"decision={describe_size(decision)}")
    assignment = ", ".join(outputs) + (" = " if outputs else "")
    return f"{assignment}{kind}({', '.join(arguments)})"
