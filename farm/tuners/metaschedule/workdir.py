"""Reads a stock MetaSchedule work directory. Nothing checked its outputs, so its records are only seeds."""

import base64
import json
import math
import re
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from farm.canonical import Json, digest
from farm.compiler.tir.toolchain import TUNER_NAME
from farm.errors import InputError
from farm.hardware.classes import HardwareClass, parse_class
from farm.records.types import Trial, Workload
from farm.tuners.metaschedule.export import RECORDS_FILE, WORKLOADS_FILE
from farm.tuners.protocol import Imported

T = TypeVar("T")

_FAILED_SECONDS = 1e9  # stock stores a failure as 1e10 seconds
_IMPORTED = "imported"


def is_workdir(path: Path) -> bool:
    return (path / WORKLOADS_FILE).is_file() or (path / RECORDS_FILE).is_file()


def read_workdir(path: Path) -> Imported:
    """Returns the folder's workloads and trials. A line that cannot be read is reported and left out."""
    for name in (WORKLOADS_FILE, RECORDS_FILE):
        if not (path / name).is_file():
            raise InputError(f"{path} is not a MetaSchedule work directory: it has no {name}")
    problems: list[str] = []
    workloads = dict(_rows(path / WORKLOADS_FILE, _workload, problems))
    trials = {
        trial["id"]: trial for _, trial in _rows(path / RECORDS_FILE, lambda row: _trial(row, workloads), problems)
    }
    return Imported(list({w["key"]: w for w in workloads.values()}.values()), list(trials.values()), problems)


def _rows(file: Path, parse: Callable[[Any], T], problems: list[str]) -> Iterator[tuple[int, T]]:
    """Yields each line's index and what `parse` makes of its JSON. Lines that fail are added to `problems`."""
    with file.open("rb") as lines:
        for index, line in enumerate(lines):
            if not line.strip():
                continue
            try:
                parsed = parse(json.loads(line))
            except Exception as error:  # anything can be wrong with a line, and TVM has many types for it
                cause = "it is not valid JSON" if isinstance(error, json.JSONDecodeError) else str(error).strip()
                problems.append(f"{file}:{index + 1}: {cause.splitlines()[0][:200] if cause else repr(error)}")
            else:
                yield index, parsed


def _workload(row: Any) -> Workload:
    from farm.compiler.tir.workloads import load_function, workload_of
    from farm.tuners.metaschedule.tasks import require_tunable

    match row:
        case [str(), str(encoded)]:
            func = load_function(base64.b64decode(encoded)[8:].decode())  # the first 8 bytes are its length
        case _:
            raise ValueError("it is not [hash, module]")
    require_tunable(func)
    shape = {param.name: [int(extent) for extent in param.shape] for param in func.params}
    return workload_of(func, str(func.attrs.get("global_symbol", "main")), shape)


def _trial(row: Any, workloads: dict[int, Workload]) -> Trial:
    """Converts a tuning record to an unchecked trial. Its id follows from its content, so a second merge adds none."""
    from farm.compiler.tir.traces import checked_trace

    match row:
        case [int(line), [trace, list() | None as seconds, dict(target), _]]:
            candidate = {"trace": checked_trace(trace)}
        case _:
            raise ValueError("it is not [workload, [trace, seconds, target, arguments]]")
    if line not in workloads:
        raise ValueError(f"its workload, line {line + 1} of {WORKLOADS_FILE}, is missing or unreadable")
    samples = [float(second) * 1e6 for second in seconds or () if 0 < second < _FAILED_SECONDS]
    workload, hardware = workloads[line], _target_class(target)
    return {
        "kind": "trial",
        "id": digest([workload["key"], hardware.name, candidate, samples])[:32],
        "time": 0.0,
        "workload": workload["key"],
        "tuner": TUNER_NAME,
        "name": workload["name"],
        "shape": workload["shape"],
        "hardware": hardware.name,
        "toolchain": {"tvm": _IMPORTED},
        "check": {"kind": "unchecked", "digest": "", "inputs": []},
        "cache": "warm",
        "node": _IMPORTED,
        "device": _IMPORTED,
        "campaign": _IMPORTED,
        "candidate": candidate,
        "outcome": "ok" if samples else "run_error",
        "samples": samples,
        "microseconds": statistics.fmean(samples) if samples else None,
    }


def _target_class(target: Json) -> HardwareClass:
    """Returns as much of a hardware class as a target tells. It names no GPU product, and may name no processor."""
    import tvm

    if target.get("kind") == "cuda":
        return parse_class(f"cuda-unknown-sm{re.sub(r'[^0-9]', '', str(target.get('arch', '')))}")
    if target.get("kind") != "llvm":
        raise ValueError(f"farm has no hardware class for its target, {target.get('kind')!r}")
    # Only these keys reach TVM: others can name files and LLVM options.
    llvm = tvm.target.Target({key: target[key] for key in ("kind", "mtriple", "mcpu", "mattr") if key in target})
    has = [name for name in ("avx512bw", "avx2", "neon") if tvm.target.codegen.target_has_features(name, llvm)]
    level = has[0].removesuffix("bw") if has else "base"
    product = re.sub(r"[^a-z0-9]+", "_", str(target.get("mcpu") or "unknown").lower())
    return HardwareClass("cpu", product, (level,), max(1, math.floor(target.get("num-cores", 1))))
