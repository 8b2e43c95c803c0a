"""Workloads, tasks and candidates in words, the same in the terminal and in MLflow."""

import json
import pprint
import unicodedata
from collections.abc import Mapping
from typing import Any

from farm.canonical import Json
from farm.records.types import Candidate, Measured, Workload

_OPERATOR_OPTIONS = ("dtype", "bias", "activation")
_WIDTH, _LONGEST_ARGUMENT = 110, 60


def as_typed(name: str) -> str:
    """With composed accents and plain spaces, which is how it looks, and so how someone will ask for it."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def describe_size(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def describe_shape(shape: Json) -> str:
    return " ".join(f"{name}={describe_size(value)}" for name, value in sorted(shape.items()))


def operator_options(definition: Json) -> Json:
    """Of a built-in operator, from its workload's definition or its request's spec. Empty for anything else."""
    operator = definition.get("operator")
    return {name: operator.get(name) for name in _OPERATOR_OPTIONS} if isinstance(operator, dict) else {}


def options_of(workload: Mapping[str, Any] | None) -> Json:
    """What tells workloads of one name and shape apart, as far as it is known: `dtype`, `bias` and `activation`."""
    if workload is None:
        return {}
    if options := operator_options(workload["definition"]):
        return options
    if isinstance(work := workload.get("work"), dict) and "dtype" in work:
        return {"dtype": work["dtype"]}
    arguments = workload["definition"].get("arguments")  # of a launch, where a tensor stands as its dtype
    texts = map(str, arguments.values() if isinstance(arguments, dict) else ())
    dtypes = sorted({text.removeprefix("torch.") for text in texts if text.startswith("torch.")})
    floats = [dtype for dtype in dtypes if "float" in dtype]  # the others are usually indices
    return {"dtype": "/".join(floats or dtypes)} if dtypes else {}


def describe_options(options: Json) -> str:
    """As float16+bias+relu."""
    parts = [options.get("dtype"), options.get("bias") and "bias", options.get("activation")]
    return "+".join(str(part) for part in parts if part)


def label(name: str, shape: Json, options: Json | None = None) -> str:
    """The dtype comes before the shape, where a narrow column does not cut it off."""
    unsaid = {key: value for key, value in (options or {}).items() if shape.get(key) != value}
    return " ".join(filter(None, [name, describe_options(unsaid), describe_shape(shape)]))


def describe_workload(workload: Workload) -> str:
    return label(workload["name"], workload["shape"], options_of(workload))


def describe_task(record: Measured, workload: Workload | None = None) -> str:
    return f"{label(record['name'], record['shape'], options_of(workload))} on {record['hardware']}"


def describe_candidate(candidate: Candidate) -> str:
    """A schedule's trace as the calls that it stands for; anything else as it is."""
    match candidate:
        case {"trace": [[*instructions], [*decisions]]} if len(candidate) == 1:
            try:
                chosen = dict(decisions)
                return "\n".join(_call(*each, chosen.get(number)) for number, each in enumerate(instructions))
            except (TypeError, ValueError):
                pass  # another tool's idea of a trace
    return pprint.pformat(candidate, width=_WIDTH)


def _call(*parts: Any) -> str:
    kind, inputs, attributes, outputs, decision = parts
    arguments = [*map(describe_size, inputs), *map(json.dumps, attributes)]
    arguments = [each if len(each) <= _LONGEST_ARGUMENT else "..." for each in arguments]  # a serialised index map
    arguments += [] if decision is None else [f"decision={describe_size(decision)}"]
    return f"{', '.join(outputs)}{' = ' * bool(outputs)}{kind}({', '.join(arguments)})"
