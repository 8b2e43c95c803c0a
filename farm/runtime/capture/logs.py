"""Merges the logs that the processes of a captured program wrote. The two recorders describe their format."""

import json
import math
import os
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from farm.canonical import Json
from farm.runtime.capture.graphs.merging import CapturedGraph, GraphLog
from farm.runtime.capture.session import MAX_SAMPLES


@dataclass
class SampledLaunch:
    """Holds one saved launch, and how many launches it represents."""

    launch: Json  # from `save_launch`
    hardware: str
    size: int  # bytes in its tensors
    count: int  # its own launches, and those of the unsaved ones that it stands for
    task: str = ""  # its key
    share: float | None = None  # of the program's steady time


@dataclass
class MergedLog:
    """Holds what all processes recorded: the saved launches and graphs, and what had to be left out."""

    samples: list[SampledLaunch] = field(default_factory=list)
    refused: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # reasons, by kernel or graph
    jit: Counter[str] = field(default_factory=Counter)  # launches of plain jit kernels that were only counted
    graphs: list[CapturedGraph] = field(default_factory=list)
    sizes_left_out: Counter[str] = field(default_factory=Counter)  # by the name of a graph that has no range
    operators: list[Json] = field(default_factory=list)  # an entry for each operator that `farm.load` missed
    running: int = 0  # processes that have logged something and have not ended

    @property
    def is_empty(self) -> bool:
        return not (self.samples or self.graphs or self.operators or self.refused or self.jit)


def read_logs(folder: Path) -> MergedLog:
    """Reads every log in the folder, and keeps each task's most frequent launches.

    A last line with no newline is skipped, since its process was killed while writing it.
    """
    launches, graphs = MergedLog(), GraphLog()
    counts: Counter[str] = Counter()
    tasks: dict[tuple[str, str], dict[str, Json]] = defaultdict(dict)
    saved: dict[str, Json] = {}
    for log in sorted(folder.glob("*.log")):
        launches.running += _is_running(int(log.stem))
        with log.open() as lines:
            for event in (json.loads(line) for line in lines if line.endswith("\n")):
                if isinstance(event, str):
                    counts[event] += 1
                elif "new" in event:
                    tasks[event["task"], event["hardware"]][event["new"]] = event
                elif "sample" in event:
                    saved.setdefault(event["sample"], event["launch"])
                elif "refused" in event:
                    launches.refused[event["refused"]].add(event["why"])
                elif "jit" in event:
                    launches.jit[event["jit"]] += 1
                elif "op" in event:
                    launches.operators += [event] * (event not in launches.operators)
                else:
                    graphs.add(event)
    launches.graphs, launches.sizes_left_out = graphs.graphs(), graphs.left_out
    for (task, hardware), seen in tasks.items():
        kept = sorted((identity for identity in seen if identity in saved), key=lambda identity: -counts[identity])
        samples = {x: SampledLaunch(saved[x], hardware, seen[x]["size"], 0, task) for x in kept[:MAX_SAMPLES]}
        # A launch that was not kept counts towards the sample that is nearest in size.
        for identity, event in seen.items():
            if samples:
                nearest = min(samples.values(), key=lambda s: abs(math.log((s.size + 1) / (event["size"] + 1))))
                samples.get(identity, nearest).count += counts[identity]
            elif event["name"] not in launches.refused:
                launches.refused[event["name"]].add("it ran only while a CUDA graph was being recorded")
        launches.samples += samples.values()
    return launches


def _is_running(process: int) -> bool:
    """Says whether another process is still alive. One that has ended and waits for its parent is not."""
    with suppress(OSError):
        return process != os.getpid() and Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False
