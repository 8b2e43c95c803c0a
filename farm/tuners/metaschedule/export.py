"""Writes winners as a stock MetaSchedule JSONDatabase. Imports no framework, so that a pull is quick."""

import base64
import json
import struct
from collections.abc import Sequence
from pathlib import Path

from farm.canonical import Json
from farm.compiler.tir.toolchain import target_config
from farm.hardware.classes import HardwareClass
from farm.records.types import Candidate, Workload

WORKLOADS_FILE, RECORDS_FILE = "database_workload.json", "database_tuning_record.json"

_X86_INTRINSICS, _CUDA_INTRINSICS = "tvm.s_tir.tensor_intrin.x86", "tvm.s_tir.tensor_intrin.cuda"


def write_database(winners: Sequence[tuple[Workload, Candidate, float]], hardware: HardwareClass, to: Path) -> Json:
    """Writes the database's two files into `to`. Returns the manifest's list of modules that its traces need."""
    workloads, records = [], []
    intrinsics: set[str] = set()
    for line, (workload, candidate, microseconds) in enumerate(sorted(winners, key=lambda winner: winner[0]["key"])):
        module = workload["definition"]["module"].encode()
        # TVM computes the hash again on reading, since it depends on the platform.
        workloads.append(["0", base64.b64encode(struct.pack("<Q", len(module)) + module).decode()])
        records.append([line, [candidate["trace"], [microseconds / 1e6], target_config(hardware), None]])
        intrinsics.update(
            name for kind, _, names, _ in candidate["trace"][0] if kind == "Tensorize" for name in names[:1]
        )
    to.mkdir(parents=True, exist_ok=True)
    for name, rows in ((WORKLOADS_FILE, workloads), (RECORDS_FILE, records)):
        (to / name).write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))
    modules = [_CUDA_INTRINSICS if hardware.kind == "cuda" else _X86_INTRINSICS] if intrinsics else []
    if "dot_16x4_vnni" in intrinsics:
        modules.append(f"{__package__}.vnni")
    return {"intrinsic_modules": modules}
